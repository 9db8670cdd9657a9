"""Read Gemma Scope 2's cross-layer transcoders: `config.json` and `params_layer_<i>.safetensors`.

Each file has `w_enc` (d, F), `w_dec` (F, all layers, d) and an optional skip (d_in, d_out). They
read an MLP's input, and write its output after the norm that follows it.
"""

import re
from pathlib import Path

from sae_lens.saes.sae import SAEMetadata
from torch import Tensor

from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.formats.stored import StoredTranscoder, map_safetensors, split_decoder
from sae_lens_transcoders.models.hook_names import bridge_hooks, residual_write_hook
from sae_lens_transcoders.transcoders.metadata import cross_layer_metadata

CONFIG = "config.json"
_TRANSPOSED = {"w_enc": "W_enc", "affine_skip_connection": "W_skip"}
_SAMPLED_FEATURES = 64


def file_name(layer: int | str) -> str:
    return f"params_layer_{layer}.safetensors"


def layer_in_name(file: Path) -> int | None:
    match = re.fullmatch(r"params_layer_(\d+)\.safetensors", file.name.lower())
    return int(match[1]) if match else None


def read(file: Path) -> StoredTranscoder:
    layer, tensors = layer_in_name(file), map_safetensors(file)[0]
    assert layer is not None
    model_name = _model_name(file.parent)
    decoder = tensors.pop("w_dec", None)
    if decoder is None or decoder.ndim != 3 or layer >= decoder.shape[1]:
        raise ValueError(f"it has no w_dec (features, layers, d) that reaches layer {layer}")
    _require_causal(decoder, layer)
    for theirs, ours in _TRANSPOSED.items():
        if theirs in tensors and tensors[theirs].ndim == 2:
            tensors[ours] = tensors.pop(theirs).T
    metadata = SAEMetadata(
        model_name=model_name,
        hook_name=bridge_hooks(layer)[0],
        hook_name_out=residual_write_hook(layer),
        prepend_bos=True,
        **cross_layer_metadata(range(decoder.shape[1])),
    )
    return StoredTranscoder(tensors | split_decoder(decoder[:, layer:]), metadata.to_dict())


def _model_name(folder: Path) -> str | None:
    """Also refuses a crosscoder, whose files are named alike. Some folders have no config."""
    config = read_config(folder / CONFIG) if (folder / CONFIG).exists() else {}
    hook, path = config.get("hf_hook_point_in"), folder.absolute()
    if not ("pre_feedforward_layernorm" in str(hook) if hook else path.parent.name == "clt"):
        raise ValueError(
            f"it is not known to read an MLP's input: no {CONFIG} beside it says so, and it is "
            "not in Gemma Scope 2's folder `clt`"
        )
    name = str(config.get("model_name") or path)
    if not (found := re.findall(r"gemma-(?:v?3|scope-2)-(\d+[mb])-(pt|it)", name)):
        return config.get("model_name")
    # The smallest base model alone has no suffix on the hub.
    return "google/gemma-3-{}-{}".format(*found[-1]).replace("270m-pt", "270m")


def _require_causal(decoder: Tensor, layer: int) -> None:
    sample = decoder[:: max(1, len(decoder) // _SAMPLED_FEATURES)].float()
    if sample[:, :layer].norm() > 0.1 * sample[:, layer:].norm():
        raise ValueError("its features write to earlier layers, which no transcoder can")
