"""How files name an MLP: by TransformerLens's hooks, or by a Hugging Face module's path."""

import re
from collections.abc import Callable

lazy from transformers import PreTrainedConfig  # `list` should not wait for torch

_MLP_INPUT = re.compile(r"blocks\.(\d+)\.(?:(?:shared_)?mlp(?:\.hook_in)?|ln2\.hook_out)")
MLP_RESIDUAL_HOOKS = "hook_resid_mid", "hook_mlp_in", "ln2.hook_in"
"""The residual stream from which an MLP's input is made."""
_SHARED_MLP = "granitemoehybrid"
_BLOCK_LISTS = (
    *("layers", "model.layers", "gpt_neox.layers", "h", "transformer.h"),
    *("language_model.layers", "model.language_model.layers"),
)
_WRITE_RAW_OUTPUT = {
    *("gpt2", "gpt_neox", "granite", _SHARED_MLP, "llama", "mistral", "olmo", "phi", "phi3"),
    *("qwen2", "qwen3", "qwen3_5_text"),
}


def site_id(layer: int | str) -> str:
    return f"blocks.{layer}.mlp"


def layer_named(hook_name: str | None) -> int | None:
    """N, if the name is `blocks.N.mlp` or a hook at that MLP's exact input."""
    match = _MLP_INPUT.fullmatch(hook_name or "")
    return int(match[1]) if match else None


def bridge_hooks(layer: int | str, model_type: str | None = None) -> tuple[str, str]:
    """The names of x and y on a TransformerBridge, which are also the names in our metadata."""
    mlp = "shared_mlp" if model_type == _SHARED_MLP else "mlp"
    return f"blocks.{layer}.{mlp}.hook_in", f"blocks.{layer}.{mlp}.hook_out"


def residual_write_hook(layer: int) -> str:
    """What the MLP adds to the residual stream: y, unless the architecture scales or norms it."""
    return f"blocks.{layer}.hook_mlp_out"


def names_raw_output(name: str | None, layer: int) -> bool:
    return name in (None, bridge_hooks(layer)[1], bridge_hooks(layer, _SHARED_MLP)[1])


def names_mlp_site(x_name: str | None, y_name: str | None, writes_raw: Callable[[], bool]) -> bool:
    """Whether two hooks are one MLP's input and raw output, which may depend on the model."""
    if (layer := layer_named(x_name)) is None:
        return False
    return writes_raw() if y_name == residual_write_hook(layer) else names_raw_output(y_name, layer)


def names_trainable_site(x_name: str | None, y_name: str | None, layer: int) -> bool:
    """Whether the MLP and its norms alone lead from the one hook to the other."""
    hooks = *MLP_RESIDUAL_HOOKS, "ln2.hook_normalized"
    before_gain = [f"blocks.{layer}.{hook}" for hook in hooks]
    reads_input = layer_named(x_name) == layer or x_name in before_gain
    return reads_input and (names_raw_output(y_name, layer) or y_name == residual_write_hook(layer))


def writes_raw_output(config: PreTrainedConfig) -> bool:
    """Whether the config alone shows that MLP outputs join the residual stream unchanged."""
    text = config.get_text_config()
    return text.model_type in _WRITE_RAW_OUTPUT and getattr(text, "residual_multiplier", 1) == 1


def mlp_modules(layer: int | str) -> dict[str, str | None]:
    """The paths that an MLP may have, each with the `model_type` that it implies, if any."""
    paths: dict[str, str | None] = {f"{blocks}.{layer}.mlp": None for blocks in _BLOCK_LISTS}
    return paths | {f"{blocks}.{layer}.shared_mlp": _SHARED_MLP for blocks in _BLOCK_LISTS[:2]}


def layer_of_module(name: str) -> int | None:
    number = re.search(r"\d+", name)
    return int(number[0]) if number and name in mlp_modules(number[0]) else None
