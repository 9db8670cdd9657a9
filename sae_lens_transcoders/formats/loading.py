"""Load a transcoder in any format, from whatever names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE, Transcoder
from sae_lens.util import dtype_to_str, str_to_dtype
from torch import Tensor

from sae_lens_transcoders.formats import circuit_tracer, release, sae_lens_folder, sparsify
from sae_lens_transcoders.formats.catalog import catalog
from sae_lens_transcoders.formats.hub import HubPath, is_in_cache
from sae_lens_transcoders.formats.locating import Listed, OnDisk, Place, locate
from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.models.sites import layer_of
from sae_lens_transcoders.privacy import public_settings


def load_transcoder(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    *,
    layer: int | None = None,
    k: int | None = None,
    mmap: bool = False,
) -> Transcoder:
    """Load a transcoder, which maps (..., d_in) to (..., d_out) through (..., d_sae) features.

    Args:
        source: An SAELens folder (such as a run's output or a checkpoint), a release `.pt` file,
            a sparsify checkpoint, a circuit-tracer set or a folder of several, on disk or on the
            hub as "ORG/REPO[/PATH][@REVISION]"; or a released id, SAELens's own included, such as
            "mi4toolcalling-qwen35-9b/blocks.26.mlp".
        device: Where the weights go.
        dtype: By default the saved one for an SAELens folder, and otherwise float32.
        layer: Picks one of several, or names the layer of a file that does not say.
        k: The activation of a release file that does not say: TopK's k, or 0 for ReLU.
        mmap: Map a local file instead of reading it, as is always done in the hub's cache. That
            is faster, but writing to the file then kills the process.
    """
    dtype = None if dtype is None else dtype_to_str(str_to_dtype(dtype))
    device = usable_device(device)
    (place,) = locate(source, layer)
    return _load(place, device, dtype, layer, k, mmap)


def load_transcoders(
    source: str | Path,
    device: str | torch.device = "cpu",
    *,
    k: int | None = None,
    mmap: bool = False,
) -> list[Transcoder]:
    """All that a source holds, by layer. The arguments are as for `load_transcoder`."""
    device = usable_device(device)
    return [_load(place, device, k=k, mmap=mmap) for place in locate(source, several=True)]


def _load(
    place: Place,
    device: str,
    dtype: str | None = None,
    layer: int | None = None,
    k: int | None = None,
    mmap: bool = False,
) -> Transcoder:
    copy = isinstance(place, OnDisk) and not (mmap or is_in_cache(place.path))
    if isinstance(place, OnDisk) and place.format != "sae_lens":
        return assemble(*read(place, layer, k).for_loading(device, dtype, copy))
    with _naming(place):
        if isinstance(place, Listed):
            transcoder = SAE.from_pretrained(*place, device, dtype or "float32")
            if not isinstance(transcoder, Transcoder):
                raise ValueError(f"it is a {type(transcoder).__name__}, which is not a transcoder")
        else:
            transcoder = sae_lens_folder.load(place.path, device, dtype, copy)
        _require_as_asked(layer_of(transcoder), layer, getattr(transcoder.cfg, "k", 0), k)
    return transcoder


def read(place: Place, layer: int | None = None, k: int | None = None) -> StoredTranscoder:
    """Checked and described, with none of its weights read yet unless only SAELens can."""
    if isinstance(place, Listed):
        return StoredTranscoder.of(_load(place, "cpu", None, layer, k))
    entry = place.entry
    layer = entry.layer if entry is not None and layer is None else layer
    with _naming(place):
        match place.format:
            case "release":
                stored = release.read(place.path, entry, layer, k)
            case "sparsify":
                stored = sparsify.read(place.path, layer)
            case "circuit_tracer":
                stored = circuit_tracer.read(place.path)
            case _:
                stored = sae_lens_folder.read(place.path)
        _require_as_asked(stored.layer, layer, stored.k, k)
    listed = {} if entry is None else entry.metadata
    return replace(stored, metadata=public_settings(stored.metadata) | listed)


def load_from_hub(
    repo_id: str,
    folder_name: str,
    device: str = "cpu",
    force_download: bool = False,
    cfg_overrides: dict[str, Any] | None = None,
) -> tuple[dict[str, Any], dict[str, Tensor], None]:
    """SAELens's `PretrainedSaeHuggingfaceLoader`, for the catalogue's entries in any format."""
    overrides = {"device": device, **(cfg_overrides or {})}
    key = overrides.get("release"), folder_name
    entry = next((entry for entry in catalog() if (entry.release, entry.path) == key), None)
    path = HubPath(repo_id, folder_name).download(force=force_download)
    stored = read(OnDisk(path, entry))
    placing = overrides.pop("device") or "cpu", overrides.pop("dtype", None), not is_in_cache(path)
    return *replace(stored, metadata=stored.metadata | overrides).for_loading(*placing), None


def config_from_hub(
    repo_id: str,
    folder_name: str,
    device: str | None = None,
    force_download: bool = False,
    cfg_overrides: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """SAELens's config getter. Only the file itself knows its width."""
    overrides = (cfg_overrides or {}) | {"device": "meta"}
    config, *_ = load_from_hub(
        repo_id, folder_name, force_download=force_download, cfg_overrides=overrides
    )
    return config | {"device": (cfg_overrides or {}).get("device", device) or "cpu"}


def _require_as_asked(
    layer: int | None, asked_layer: int | None, k: int, asked_k: int | None
) -> None:
    if asked_layer not in (None, layer):
        raise ValueError(f"it is for layer {layer}, but the call asks for {asked_layer}")
    if asked_k not in (None, k):
        raise ValueError(f"it has k = {k}, but the call asks for {asked_k}")


@contextmanager
def _naming(place: Place) -> Iterator[None]:
    try:
        yield
    except (RecursionError, ValueError) as error:
        raise ValueError(f"Cannot load {place}: {str(error).rstrip('.'):.1000}.") from None
