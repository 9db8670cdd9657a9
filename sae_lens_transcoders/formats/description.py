"""Say what a file or folder holds, without reading its weights."""

from pathlib import Path
from typing import Any

from sae_lens import Transcoder
from sae_lens.util import dtype_to_str

from sae_lens_transcoders.formats.loading import (
    layer_of,
    load_transcoder,
    locate,
    transcoders_in,
)
from sae_lens_transcoders.formats.release import ReleaseFile


def describe(source: str, layer: int | None = None, k: int | None = None) -> list[dict[str, Any]]:
    """One description for each transcoder that `source` holds."""
    several = transcoders_in(Path(source)) if layer is None and Path(source).is_dir() else {}
    return [
        _of_folder(path, load_transcoder(path, layer=layer))
        if path.is_dir()
        else _of_file(ReleaseFile(path, layer, k))
        for path in list(several.values()) or [locate(source, layer)]
    ]


def _of_file(file: ReleaseFile) -> dict[str, Any]:
    top_k = f"{'signed ' if file.signed else ''}TopK-{file.k}"
    return {
        "path": str(file.path),
        "format": "release",
        "model": file.released and file.released.model,
        "layer": file.layer,
        "activation": top_k if file.k else "ReLU",
        "d_in": file.d_model,
        "d_sae": file.d_sae,
        "tensors": {n: f"{t.shape} {dtype_to_str(t.dtype)}" for n, t in file.tensors.items()},
        "top_level_keys": file.keys,
    }


def _of_folder(path: Path, transcoder: Transcoder) -> dict[str, Any]:
    cfg, weights = transcoder.cfg, transcoder.state_dict().items()
    return {
        "path": str(path),
        "format": "sae_lens",
        "model": cfg.metadata.model_name,
        "layer": layer_of(transcoder),
        "architecture": cfg.architecture(),
        "k": getattr(cfg, "k", None),
        "d_in": cfg.d_in,
        "d_sae": cfg.d_sae,
        "tensors": {name: f"{tuple(t.shape)} {dtype_to_str(t.dtype)}" for name, t in weights},
        "hooks": {"x": cfg.metadata.hook_name, "y": cfg.metadata.hook_name_out},
    }
