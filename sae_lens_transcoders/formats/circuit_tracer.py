"""Read and write circuit-tracer's sets: `config.yaml`, and `layer_<i>.safetensors` from 0 up."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file
from torch import Tensor

from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.formats.stored import NOTE, StoredTranscoder, compact, map_safetensors
from sae_lens_transcoders.models.hook_names import bridge_hooks, layer_named, names_mlp_site

CONFIG, KIND = "config.yaml", "transcoder_set"
_HOOK_KEYS = "feature_input_hook", "feature_output_hook"
_BY_FEATURE = "W_enc", "b_enc", "W_dec"
_THRESHOLD = "activation_function.threshold"


def file_name(layer: int | str | None) -> str:
    return f"layer_{layer}.safetensors"


def layer_in_name(file: Path) -> int | None:
    match = re.fullmatch(r"layer_(\d+)\.safetensors", file.name.lower())
    return int(match[1]) if match else None


def read(file: Path) -> StoredTranscoder:
    if (layer := layer_in_name(file)) is None:
        raise ValueError("only circuit-tracer's layer_<i>.safetensors is read without its folder")
    config = read_set_config(file.parent, KIND)
    tensors, noted = map_safetensors(file)
    k = _top_k(config, tensors)
    if (threshold := tensors.pop(_THRESHOLD, None)) is not None:
        if k or config.get("activation") == "relu":
            raise ValueError("it has a threshold, but its activation is not JumpReLU")
        require_usable_threshold(threshold)
        is_shared = not threshold.ndim and "b_enc" in tensors
        tensors["threshold"] = threshold.expand_as(tensors["b_enc"]) if is_shared else threshold
    elif str(config.get("activation")).startswith("jump"):
        raise ValueError(f"its activation is {config['activation']}, but it has no threshold")
    if is_padded := bool(noted) and _has_blanks(tensors, k):
        tensors |= {name: tensors[name][:-k] for name in _BY_FEATURE}
    metadata = metadata_of(config, layer, noted)
    return StoredTranscoder(tensors, metadata, k, signed=k > 0 and not is_padded)


def metadata_of(config: dict[str, Any], layer: int, noted: dict[str, Any]) -> dict[str, Any]:
    facts = noted | {"model_name": config.get("model_name")}
    x_name, y_name = (f"blocks.{layer}.{config[key]}" for key in _HOOK_KEYS)
    if (x_name, y_name) == bridge_hooks(layer):
        return site_metadata(layer, **facts)
    return SAEMetadata(hook_name=x_name, hook_name_out=y_name, **facts).to_dict()


def require_usable_threshold(threshold: Tensor) -> None:
    if not threshold.is_floating_point() or (threshold < 0).any():
        raise ValueError("its threshold is negative, and SAELens's JumpReLU keeps no such values")


def read_set_config(folder: Path, *kinds: str) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        raise ValueError(f"there is no {CONFIG} beside it, to give its hooks and its activation")
    config = read_config(folder / CONFIG)
    if (kind := config.get("model_kind")) not in kinds:
        raise ValueError(f"its model_kind is {kind}, not {' or '.join(kinds)}")
    if "transcoders" in config:
        raise ValueError(
            f"its {CONFIG} points to files elsewhere. SAELens's own releases have Gemma Scope's; "
            "for a cross-layer one, name its folder in Google's repository, which starts with clt/"
        )
    for key in _HOOK_KEYS:
        if not isinstance(config.get(key), str):
            raise ValueError(f"its {CONFIG} has no {key}")
    return config


def _top_k(config: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    """Return k, or 0 if it is not TopK. Pops the `k` tensor that circuit-tracer's cache adds."""
    activation, own = config.get("activation"), tensors.pop("k", None)
    if activation not in (None, "relu", "topk", "jumprelu", "jump_relu"):
        raise ValueError(f"its activation is {activation}, not relu, jumprelu or topk")
    k = own.tolist() if own is not None else config.get("k") if activation == "topk" else 0
    if type(k) is not int or (activation == "topk" and k < 1):
        raise ValueError(f"its activation is topk, but k is {k}")
    return k


def set_config(transcoders: Sequence[StoredTranscoder]) -> dict[str, Any]:
    """The one config of all layers. Refuses a set that circuit-tracer would not take."""
    configs = [_config(stored) for stored in transcoders]
    if (layers := [stored.layer for stored in transcoders]) != list(range(len(layers))):
        raise ValueError(
            f"a set must have every layer from 0 up, and this has {layers}. Train the others too, "
            "with `--layers`; or use our `graph`, which takes any layers"
        )
    forms = [
        (c, s.d_sae, s.signed, "W_skip" in s.tensors)
        for c, s in zip(configs, transcoders, strict=True)
    ]
    if any(form != forms[0] for form in forms):
        raise ValueError("all of a set must share their model, site, width, k and skip connection")
    return configs[0]


def write(folder: Path, transcoders: Sequence[StoredTranscoder]) -> None:
    config = set_config(transcoders)
    if transcoders[0].k:
        warnings.warn(
            "circuit-tracer reads TopK as ReLU from its cache folder. Load this set from a hub "
            "repository, or with its `load_transcoder_set`, giving `activation` and `k`.",
            stacklevel=1,
        )
    (folder / CONFIG).write_text(yaml.safe_dump(config))
    for stored in transcoders:
        tensors = dict(stored.tensors)
        if stored.k and not stored.signed:
            tensors |= {name: _with_blanks(tensors[name], stored.k) for name in _BY_FEATURE}
        if "threshold" in tensors:  # SAELens applies ReLU too, and circuit-tracer does not
            tensors[_THRESHOLD] = tensors.pop("threshold").clamp_min(0)
        save_file(compact(tensors), folder / file_name(stored.layer), {NOTE: stored.note()})


def _with_blanks(rows: Tensor, k: int) -> Tensor:
    """circuit-tracer's TopK keeps negative values. k features that are always 0 outrank those."""
    return torch.cat([rows, rows.new_zeros(k, *rows.shape[1:])])


def _has_blanks(tensors: dict[str, Tensor], k: int) -> bool:
    rows = [tensors.get(name, torch.zeros(())) for name in _BY_FEATURE]
    return k > 0 and all(one.ndim and len(one) >= 2 * k and not one[-k:].any() for one in rows)


def _config(stored: StoredTranscoder) -> dict[str, Any]:
    stored.require_usual_formula()
    metadata = stored.metadata
    if not metadata.get("model_name"):
        raise ValueError("a set names its model; pass `model`")
    names = metadata.get("hook_name"), metadata.get("hook_name_out")
    start = f"blocks.{stored.layer}."
    if layer_named(names[0]) is not None:
        x_name, y_name = bridge_hooks(stored.layer or 0)
        names = x_name, y_name if names_mlp_site(*names, lambda: False) else names[1]
    if not all(name and name.startswith(start) for name in names):
        raise ValueError(f"it maps {names[0]} to {names[1]}, which are not hooks of one layer")
    return {
        "model_name": str(metadata["model_name"]),
        "model_kind": KIND,
        **{key: str(name).removeprefix(start) for key, name in zip(_HOOK_KEYS, names, strict=True)},
        **({"activation": "topk", "k": stored.k} if stored.k else {}),
    }
