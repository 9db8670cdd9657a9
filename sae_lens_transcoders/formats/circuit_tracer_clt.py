"""Read and write circuit-tracer's cross-layer layout: `config.yaml`, and two files for each layer.

`W_enc_<i>.safetensors` has the encoder, both biases and any threshold, each named with `_<i>`.
`W_dec_<i>.safetensors` has the decoder (F, layers - i, d), whose slot j writes to layer i + j.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor

from sae_lens_transcoders.formats import circuit_tracer
from sae_lens_transcoders.formats.stored import (
    NOTE,
    StoredTranscoder,
    compact,
    map_safetensors,
    split_decoder,
)
from sae_lens_transcoders.transcoders.metadata import (
    CROSS_LAYER,
    cross_layer_metadata,
    cross_layers,
)

KIND = "cross_layer_transcoder"


def file_names(layer: int | str | None) -> tuple[str, str]:
    return f"W_enc_{layer}.safetensors", f"W_dec_{layer}.safetensors"


def layer_in_name(file: Path) -> int | None:
    match = re.fullmatch(r"w_enc_(\d+)\.safetensors", file.name.lower())
    return int(match[1]) if match else None


def decoder_file(file: Path) -> Path:
    return file.with_name(file_names(layer_in_name(file))[1])


def read(file: Path) -> StoredTranscoder:
    layer, config = layer_in_name(file), circuit_tracer.read_set_config(file.parent, KIND)
    assert layer is not None
    if (activation := config.get("activation")) not in (None, "relu", "jumprelu", "jump_relu"):
        raise ValueError(
            f"its activation is {activation}, and this layout has only ReLU and JumpReLU"
        )
    if not (other := decoder_file(file)).exists():
        raise ValueError(f"there is no {other.name} beside it")
    named, noted = map_safetensors(file)
    named |= map_safetensors(other)[0]
    tensors = {name.removesuffix(f"_{layer}"): tensor for name, tensor in named.items()}
    if (decoder := tensors.pop("W_dec", None)) is None or decoder.ndim != 3 or not decoder.numel():
        raise ValueError(f"{other.name} has no W_dec_{layer} of shape (features, layers, d)")
    if "threshold" in tensors:
        circuit_tracer.require_usable_threshold(tensors["threshold"])
    run_id = noted.pop(CROSS_LAYER, {}).get("run_id")
    metadata = circuit_tracer.metadata_of(config, layer, noted)
    metadata |= cross_layer_metadata(range(layer + decoder.shape[1]), run_id)
    return StoredTranscoder(tensors | split_decoder(decoder), metadata)


def write(folder: Path, transcoders: Sequence[StoredTranscoder]) -> None:
    first, config = transcoders[0], circuit_tracer.set_config(transcoders)
    is_one = all(
        one.metadata.get(CROSS_LAYER) == first.metadata.get(CROSS_LAYER) for one in transcoders
    )
    if not is_one or cross_layers(first.metadata) != list(range(len(transcoders))):
        raise ValueError("it takes all layers of one cross-layer transcoder, and no others")
    if first.k or "W_skip" in first.tensors:
        raise ValueError(
            "its cross-layer layout has neither TopK nor a skip connection. BatchTopK, JumpReLU "
            "and ReLU without a skip all convert"
        )
    if len({"threshold" in stored.tensors for stored in transcoders}) > 1:
        raise ValueError("all of its layers must share their activation")
    (folder / circuit_tracer.CONFIG).write_text(yaml.safe_dump(config | {"model_kind": KIND}))
    for layer, stored in enumerate(transcoders):
        own = {name: stored.tensors[name] for name in ("W_enc", "b_enc", "b_dec")}
        if "threshold" in stored.tensors:  # SAELens applies ReLU too, and circuit-tracer does not
            own["threshold"] = stored.tensors["threshold"].clamp_min(0)
        for name, tensors in zip(
            file_names(layer), (own, {"W_dec": _decoder(stored)}), strict=True
        ):
            named = {f"{key}_{layer}": tensor for key, tensor in tensors.items()}
            save_file(compact(named), folder / name, {NOTE: stored.note()})


def _decoder(stored: StoredTranscoder) -> Tensor:
    """(F, layers, d). The layout cannot tie decoders, so those are written out."""
    own = stored.tensors["W_dec"][:, None]
    later, gains = (
        stored.tensors.get("W_dec_later", own[:, :0]),
        stored.tensors.get("decoder_gains"),
    )
    return torch.cat([own, later if gains is None else gains[:, :, None] * later], dim=1)
