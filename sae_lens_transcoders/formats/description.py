"""Describe the transcoders in a file or folder, without reading their weights."""

from pathlib import Path
from typing import Any

from sae_lens.util import dtype_to_str

from sae_lens_transcoders.formats.loading import read
from sae_lens_transcoders.formats.locating import OnDisk, Place, locate
from sae_lens_transcoders.formats.release import top_level_keys
from sae_lens_transcoders.formats.stored import StoredTranscoder
from sae_lens_transcoders.transcoders.metadata import cross_layers


def describe(
    source: str | Path, layer: int | None = None, k: int | None = None
) -> list[dict[str, Any]]:
    """One description for each transcoder in a local folder, or a single one for other sources."""
    return [
        _description(place, read(place, layer, k))
        for place in locate(source, layer, several=Path(source).expanduser().exists())
    ]


def _description(place: Place, stored: StoredTranscoder) -> dict[str, Any]:
    kind, metadata = place.format if isinstance(place, OnDisk) else "sae_lens", stored.metadata
    tensors = stored.tensors | ({"W_enc": stored.tensors["W_enc"].T} if kind == "sae_lens" else {})
    description = {
        "path": str(place),
        "format": kind,
        "model": metadata.get("model_name"),
        "layer": stored.layer,
        "architecture": stored.config()["architecture"],
        "activation": stored.activation,
        "k": stored.k or None,
        "d_in": stored.d_model,
        "d_sae": stored.d_sae,
        "tensors": {
            name: f"{tuple(t.shape)} {dtype_to_str(t.dtype)}" for name, t in tensors.items()
        },
        "hooks": {"x": metadata.get("hook_name"), "y": metadata.get("hook_name_out")},
    }
    if layers := cross_layers(metadata):
        description["writes_to_layers"] = layers[layers.index(stored.layer or 0) :]
    if isinstance(place, OnDisk) and kind == "release":
        description["top_level_keys"] = top_level_keys(place.path)
    return description
