"""Load a transcoder from whatever names it: a file, a folder or a released id."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from sae_lens import SAE, Transcoder
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from sae_lens.registry import SAE_CLASS_REGISTRY
from sae_lens.util import dtype_to_str, extract_layer_from_tlens_hook_name, str_to_dtype
from safetensors import SafetensorError

from sae_lens_transcoders import autoload
from sae_lens_transcoders.formats.catalog import catalog, nearest_release, released_as
from sae_lens_transcoders.formats.metadata import FORMAT_KEY, FORMAT_VERSION
from sae_lens_transcoders.formats.release import ReleaseFile, layer_in_name
from sae_lens_transcoders.models.architectures import layer_named


def load_transcoder(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    *,
    layer: int | None = None,
    k: int | None = None,
) -> Transcoder:
    """Load a transcoder.

    Args:
        source: A release `.pt` file, an SAELens folder (a training run's output or a checkpoint),
            a folder of either, or a released id such as "mi4toolcalling-qwen35-9b/blocks.26.mlp".
        device: Where the weights go.
        dtype: By default float32 for a release file, as in `SAE.from_pretrained`, and the saved
            dtype for an SAELens folder.
        layer: Picks one of several, or names the layer of a file that does not say.
        k: The activation of a release file that does not say: TopK's k, or 0 for ReLU.
    """
    path = locate(source, layer)
    dtype = None if dtype is None else dtype_to_str(str_to_dtype(dtype))
    if path.is_dir():
        return _load_folder(path, str(device), dtype, layer)
    file = ReleaseFile(path, layer, k)
    config = file.config({"device": str(device), "dtype": dtype or "float32"})
    return assemble(config, file.weights(config["device"], config["dtype"]))


def load_transcoders(source: str | Path, device: str | torch.device = "cpu") -> list[Transcoder]:
    """All that a folder or a release holds, by layer, or else the one that `source` names."""
    path = Path(source).expanduser()
    several = list(transcoders_in(path).values()) if path.is_dir() else []
    ids = [f"{entry.release}/{entry.id}" for entry in catalog() if entry.release == str(source)]
    sources: Sequence[str | Path] = several or ids or [source]
    return [load_transcoder(one, device) for one in sources]


def assemble(config: dict[str, Any], weights: dict[str, torch.Tensor]) -> Transcoder:
    """A transcoder that owns these very tensors, put together as SAELens's loaders do it."""
    if config["architecture"] not in SAE_CLASS_REGISTRY:
        raise ValueError(f"This transcoder needs the plugin. Is {autoload.DISABLE} set?")
    return SAE.load_from_disk("", converter=lambda *_, **__: (config, weights))


def locate(source: str | Path, layer: int | None = None) -> Path:
    """The one release file or SAELens folder that `source` means, downloaded if need be."""
    path = Path(source).expanduser()
    if not path.exists():
        if entry := released_as(str(source), layer):
            try:
                return Path(hf_hub_download(entry.repo_id, entry.path))
            except OSError as error:
                raise OSError(f"Cannot get {entry.path} from {entry.repo_id}: {error}") from error
        hint = f" Did you mean {near}?" if (near := nearest_release(str(source))) else ""
        raise FileNotFoundError(f"{source} is not a file, a folder or a released id.{hint}")
    if path.is_file():
        return path.parent if path.name in (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME) else path
    if (path / SAE_CFG_FILENAME).exists():
        return path
    found = transcoders_in(path)
    if not found:
        raise ValueError(f"{path} holds no {SAE_CFG_FILENAME} and no transcoder_layer<N>.pt.")
    if layer is None and len(found) == 1:
        return next(iter(found.values()))
    if layer not in found:
        wanted = "pass `layer` to pick one" if layer is None else f"it has no layer {layer}"
        raise ValueError(f"{path} holds layers {sorted(found)}: {wanted}.")
    return found[layer]


def transcoders_in(folder: Path) -> dict[int, Path]:
    """The release files and the `blocks.N.mlp` folders in a folder, by layer."""
    layers = {e: layer_named(e.name) if e.is_dir() else layer_in_name(e) for e in folder.iterdir()}
    return dict(sorted((layer, entry) for entry, layer in layers.items() if layer is not None))


def layer_of(transcoder: Transcoder) -> int | None:
    return extract_layer_from_tlens_hook_name(transcoder.cfg.metadata.hook_name or "")


def _load_folder(path: Path, device: str, dtype: str | None, layer: int | None) -> Transcoder:
    try:
        sae = SAE.load_from_disk(path, device, dtype)
    except (KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot load {path}: {type(error).__name__}: {error}") from error
    if not isinstance(sae, Transcoder):
        raise ValueError(f"{path} holds a {type(sae).__name__}, which is not a transcoder.")
    if (version := sae.cfg.metadata.get(FORMAT_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}: upgrade sae_lens_transcoders to read it.")
    if layer is not None and layer_of(sae) != layer:
        raise ValueError(f"{path} is for layer {layer_of(sae)}, but the call asks for {layer}.")
    return sae
