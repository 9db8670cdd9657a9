"""Write transcoders in another format, so that their outputs stay equal, or refuse."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from sae_lens import Transcoder

from sae_lens_transcoders.files import require_empty, staged
from sae_lens_transcoders.formats import (
    circuit_tracer,
    circuit_tracer_clt,
    release,
    sae_lens_folder,
    sparsify,
)
from sae_lens_transcoders.formats.loading import read
from sae_lens_transcoders.formats.locating import Listed, locate
from sae_lens_transcoders.formats.metadata import FORMAT_KEY, site_metadata
from sae_lens_transcoders.formats.stored import StoredTranscoder
from sae_lens_transcoders.models.identity import ModelIdentity
from sae_lens_transcoders.privacy import public_settings
from sae_lens_transcoders.transcoders.metadata import cross_layers, layer_of, require_own_decoder
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet

Format = Literal["sae_lens", "release", "sparsify", "circuit_tracer"]
_WRITERS = {
    "sae_lens": sae_lens_folder.write,
    "release": release.write,
    "sparsify": sparsify.write,
    "circuit_tracer": circuit_tracer.write,
}
_CROSS_LAYER_WRITERS = {
    "sae_lens": sae_lens_folder.write,
    "circuit_tracer": circuit_tracer_clt.write,
}


def convert(
    source: str | Path | Transcoders,
    destination: str | Path,
    to: Format,
    *,
    layer: int | None = None,
    k: int | None = None,
    model: str | None = None,
) -> Path:
    """Write all that `source` holds into a new folder, and return its path.

    Every weight keeps its value, and memory holds only a matrix (d_sae, d_in) that has to be
    transposed or widened.

    Args:
        source: Anything that `load_transcoder` takes, as are `layer` and `k`; or loaded ones.
        destination: A folder that is missing or empty. For "release" it may be a `.pt` file.
        to: The format.
        model: The model's name, for a source that does not say.
    """
    if to not in _WRITERS:
        raise ValueError(f"The formats are {', '.join(_WRITERS)}, not {to!r}.")
    destination = require_empty(destination)
    is_file = to == "release" and destination.suffix.lower() == ".pt"
    if not is_file and destination.suffix.lower() in (".pt", ".pth", ".safetensors"):
        raise ValueError(f"{destination} would be a folder. Only release is a file, ending in .pt.")
    found = _read_all(source, layer, k)
    try:
        transcoders = [_of_model(stored, model, to) for stored in found]
        is_cross_layer = any(cross_layers(stored.metadata) for stored in transcoders)
        if is_cross_layer and to not in _CROSS_LAYER_WRITERS:
            raise ValueError("it is cross-layer, which only sae_lens and circuit_tracer can hold")
        if isinstance(source, str | Path) and len(transcoders) > 1:
            _require_all_layers(transcoders)
        if is_file:
            release.write_file(destination, transcoders)
        else:
            with staged(destination) as stage:
                (_CROSS_LAYER_WRITERS if is_cross_layer else _WRITERS)[to](stage, transcoders)
    except ValueError as error:
        name = source if isinstance(source, str | Path) else "this transcoder"
        raise ValueError(f"Cannot write {name} as {to}: {str(error).rstrip('.')}.") from None
    return destination


def save_release(transcoder: Transcoders, folder: str | Path) -> Path:
    """Write `transcoder_layer<N>.pt` into a folder, as in the release, and return its path.

    It holds `W_enc` (d_sae, d_in), `b_enc` (d_sae,), `W_dec` (d_sae, d_out) and `b_dec` (d_out,).
    A set needs an empty folder, whose path is returned.
    """
    if not isinstance(transcoder, Transcoder):
        return convert(transcoder, folder, "release")
    return convert(transcoder, Path(folder, release.file_name(layer_of(transcoder))), "release")


def _read_all(
    source: str | Path | Transcoders, layer: int | None, k: int | None
) -> list[StoredTranscoder]:
    if not isinstance(source, str | Path):
        loaded = [source] if isinstance(source, Transcoder) else TranscoderSet.of(source)
        return [
            replace(one, metadata=public_settings(one.metadata))
            for one in map(StoredTranscoder.of, loaded)
        ]
    places = locate(source, layer, several=True)
    if len(places) > 1 and isinstance(places[0], Listed):
        raise ValueError(f"SAELens reads each of {source} into memory whole: pass `layer` for one.")
    found = [read(place, layer, k) for place in places]
    layers = [stored.layer for stored in found]
    if len(found) > 1 and len(set(layers) - {None}) < len(found):
        raise ValueError(f"The metadata in {source} gives the layers {layers}, not one each.")
    return found


def _require_all_layers(transcoders: list[StoredTranscoder]) -> None:
    linked = {layer for stored in transcoders for layer in cross_layers(stored.metadata)}
    if missing := sorted(linked - {stored.layer for stored in transcoders}):
        raise ValueError(f"it is cross-layer, and lacks its layers {missing}")


def _of_model(stored: StoredTranscoder, model: str | None, to: Format) -> StoredTranscoder:
    if to != "sae_lens":  # the only format that keeps what marks it
        require_own_decoder(stored.metadata)
    if model is None:
        return stored
    # A fingerprint stays, and goes on checking the weights under their new name.
    revision = ModelIdentity.from_metadata(stored.metadata).revision_for(model)
    named = {"model_name": model, "model_revision": revision}
    stored = replace(stored, metadata=stored.metadata | named)
    is_mlp_site = FORMAT_KEY in stored.metadata
    if not is_mlp_site or stored.layer is None or to in ("release", "circuit_tracer"):
        return stored
    # The hooks' names, and sparsify's folders', depend on the architecture.
    site: dict[str, Any] = site_metadata(
        stored.layer, stored.model_config().get_text_config().model_type
    )
    hooks = {key: site[key] for key in ("hook_name", "hook_name_out", "model_type")}
    return replace(stored, metadata=stored.metadata | hooks)
