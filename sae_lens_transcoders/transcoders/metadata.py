"""What a transcoder's SAELens metadata says about where it belongs."""

from collections.abc import Iterable
from typing import Any

from sae_lens import Transcoder
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.util import extract_layer_from_tlens_hook_name

CROSS_LAYER, CROSS_LAYER_VERSION = "cross_layer", 1


def layer_of(transcoder: Transcoder) -> int | None:
    """The layer that a transcoder's metadata names."""
    return layer_in(transcoder.cfg.metadata)


def layer_in(metadata: Any) -> int | None:
    return extract_layer_from_tlens_hook_name(metadata.get("hook_name") or "")


def cross_layers(metadata: Any) -> list[int]:
    """All layers of the cross-layer transcoder that this is one layer of; otherwise none."""
    return (metadata.get(CROSS_LAYER) or {}).get("layers", [])


def cross_layer_metadata(layers: Iterable[int], run_id: str | None = None) -> dict[str, Any]:
    """What all of a transcoder's layers have in common, and by which they know each other."""
    linking = {"format_version": CROSS_LAYER_VERSION, "layers": list(layers), "run_id": run_id}
    return {CROSS_LAYER: linking}


def require_own_decoder(metadata: Any) -> None:
    """Refuse a layer of a cross-layer transcoder that SAELens lists with its decoders summed."""
    # Nothing but the Neuronpedia id tells such a layer from an ordinary transcoder.
    if (own := metadata.get("neuronpedia_id")) and any(
        release.conversion_func == "mntss_clt_layer_transcoder"
        and own in release.neuronpedia_id.values()
        for release in get_pretrained_saes_directory().values()
    ):
        raise ValueError(
            "This is one layer of a cross-layer transcoder whose decoders SAELens has summed, so "
            "its output stands for no one MLP. Only `read_features` and `profile_features` take "
            "it. For the whole transcoder, give its hub repository to `load_transcoders`."
        )
