"""Load a transcoder in any format, from whatever names it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE, Transcoder
from sae_lens.util import dtype_to_str, str_to_dtype
from torch import Tensor

from sae_lens_transcoders.formats import (
    circuit_tracer,
    circuit_tracer_clt,
    gemma_scope,
    release,
    sae_lens_folder,
    sparsify,
)
from sae_lens_transcoders.formats.catalog import catalog
from sae_lens_transcoders.formats.hub import HubPath, is_in_cache
from sae_lens_transcoders.formats.locating import Listed, OnDisk, Place, locate
from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble, placed
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.privacy import public_settings
from sae_lens_transcoders.transcoders.classes import CrossLayer
from sae_lens_transcoders.transcoders.metadata import layer_of
from sae_lens_transcoders.transcoders.sae_lens_formula import is_known_class
from sae_lens_transcoders.transcoders.sets import TranscoderSet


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
            a sparsify checkpoint, a circuit-tracer set, Gemma Scope 2's cross-layer files or a
            folder of several, on disk or on the hub as "ORG/REPO[/PATH][@REVISION]"; or a released
            id, SAELens's own included, such as "mi4toolcalling-qwen35-9b/blocks.26.mlp".
        device: Where the weights go.
        dtype: By default the saved one for an SAELens folder, and otherwise float32.
        layer: Picks one of several, or names the layer of a file that does not say.
        k: The activation of a release file that does not say: TopK's k, or 0 for ReLU.
        mmap: Map a local file instead of reading it, as is always done in the hub's cache. That
            is faster, but writing to the file then kills the process.
    """
    (place,) = locate(source, layer)
    return _opened(place, usable_device(device), dtype, layer, k, mmap)[1]()


def load_transcoders(
    source: str | Path,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    *,
    layers: Iterable[int] | None = None,
    k: int | None = None,
    mmap: bool = False,
) -> TranscoderSet:
    """All that a source holds, or some `layers`. The other arguments are `load_transcoder`'s.

    The files are checked now, but a layer's weights are read only when it is first used. A
    cross-layer transcoder's later decoders stay in their files, and only used rows are read.
    """
    device, loaders = usable_device(device), {}
    for asked in [None] if layers is None else layers:
        for place in locate(source, asked, several=True):
            layer, load = _opened(place, device, dtype, asked, k, mmap)
            if layer is None or layer in loaders:
                raise ValueError(f"{place} names no layer of its own. Use `load_transcoder`.")
            loaders[layer] = load
    return TranscoderSet(loaders)


def _opened(
    place: Place,
    device: str,
    dtype: str | torch.dtype | None,
    layer: int | None,
    k: int | None,
    mmap: bool,
) -> tuple[int | None, Callable[[], Transcoder]]:
    """Check a file and map it. Gives its layer, and the function that reads its weights."""
    dtype = None if dtype is None else dtype_to_str(str_to_dtype(dtype))
    if isinstance(place, Listed):
        return place.layer, partial(_load_listed, place, device, dtype, layer, k)
    files = [file.absolute() for file in place.weight_files]
    copy, versions = not (mmap or is_in_cache(place.path)), _file_versions(files)
    if place.format == "sae_lens":
        with _naming(place):
            skeleton, config, tensors = sae_lens_folder.open_folder(place.path)
            _require_as_asked(layer_of(skeleton), layer, getattr(skeleton.cfg, "k", 0), k)
        config |= {"device": device, "dtype": dtype or config["dtype"]}
        layer, parts = layer_of(skeleton), lambda: (config, placed(tensors, config, copy))
    else:
        stored = read(place, layer, k)
        layer, parts = stored.layer, partial(stored.for_loading, device, dtype, copy)

    def load() -> Transcoder:
        (require_unchanged := partial(_require_unchanged, place, files, versions))()
        transcoder = assemble(*parts())
        if isinstance(transcoder, CrossLayer):
            transcoder.guard_mapping(require_unchanged)
        return transcoder

    return layer, load


def _file_versions(files: list[Path]) -> dict[int, tuple[int, int]]:
    stats = (file.stat() for file in files if file.is_file())
    return {stat.st_ino: (stat.st_mtime_ns, stat.st_size) for stat in stats}


def _require_unchanged(
    place: OnDisk, files: list[Path], versions: dict[int, tuple[int, int]]
) -> None:
    """A mapping outlives a file that is deleted or replaced, but not one that is written over."""
    if any(versions.get(file, now) != now for file, now in _file_versions(files).items()):
        raise ValueError(
            f"The weights of {place} have been written over since it was opened. Load it again."
        )


def _load_listed(
    place: Listed, device: str, dtype: str | None, layer: int | None, k: int | None
) -> Transcoder:
    with _naming(place):
        stock = SAE.from_pretrained(place.release, place.id, device, dtype or "float32")
        if not isinstance(stock, Transcoder):
            raise ValueError(f"it is a {type(stock).__name__}, which is not a transcoder")
        _require_as_asked(layer_of(stock), layer, getattr(stock.cfg, "k", 0), k)
    return assemble(stock.cfg.to_dict(), stock.state_dict()) if is_known_class(stock) else stock


def read(place: Place, layer: int | None = None, k: int | None = None) -> StoredTranscoder:
    """Check and map a file. Only for SAELens's own releases does this read the weights."""
    if isinstance(place, Listed):
        return StoredTranscoder.of(_load_listed(place, "cpu", None, layer, k))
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
            case "circuit_tracer_clt":
                stored = circuit_tracer_clt.read(place.path)
            case "gemma_scope":
                stored = gemma_scope.read(place.path)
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
