"""The table of sites: where each architecture keeps its MLPs, and how their hooks are spelled."""

import re
from collections.abc import Callable
from typing import NamedTuple


class Architecture(NamedTuple):
    """Module names in the Hugging Face model. TransformerBridge keeps the MLP's name."""

    blocks: str = "model.layers"
    norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    final_norm: str = "norm"
    """Beside the blocks."""
    output_norm: str | None = None
    """A norm between the MLP and the residual stream."""
    wraps_text_model: bool = False
    """Whether `AutoModelForCausalLM` cannot pick the text model out of a multimodal checkpoint."""


_MULTIMODAL = Architecture(blocks="model.language_model.layers")
_GEMMA = Architecture(norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm")

ARCHITECTURES = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA._replace(blocks=_MULTIMODAL.blocks, wraps_text_model=True),
    "gemma3_text": _GEMMA,
    "gpt2": Architecture(blocks="transformer.h", norm="ln_2", final_norm="ln_f"),
    "granite": Architecture(),
    "granitemoehybrid": Architecture(mlp="shared_mlp"),
    "llama": Architecture(),
    "mistral": Architecture(),
    "mistral3": _MULTIMODAL._replace(wraps_text_model=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen3_5": _MULTIMODAL,
    "qwen3_5_text": Architecture(),
}
"""By the `model_type` of a Hugging Face config."""

_MLP_NAME = re.compile(r"blocks\.(\d+)\.(?:(?:shared_)?mlp(?:\.hook_in)?|ln2\.hook_out)")


def names_in(model_type: str | None) -> Architecture:
    """The usual ones, for an architecture that is unknown or not mapped."""
    return ARCHITECTURES.get(model_type or "", Architecture())


def site_id(layer: int | str) -> str:
    return f"blocks.{layer}.mlp"


def layer_named(hook_name: str | None) -> int | None:
    """N, if the name is `blocks.N.mlp` or a hook at that MLP's exact input."""
    match = _MLP_NAME.fullmatch(hook_name or "")
    return int(match[1]) if match else None


def bridge_hooks(layer: int | str, model_type: str | None = None) -> tuple[str, str]:
    """The names of x and y on a TransformerBridge, which are also the names in our metadata."""
    mlp = names_in(model_type).mlp
    return f"blocks.{layer}.{mlp}.hook_in", f"blocks.{layer}.{mlp}.hook_out"


def residual_write_hook(layer: int) -> str:
    """What the MLP adds to the residual stream: y, unless the architecture scales or norms it."""
    return f"blocks.{layer}.hook_mlp_out"


def names_mlp_site(x_name: str | None, y_name: str | None, writes_raw: Callable[[], bool]) -> bool:
    """Whether two hooks are one MLP's input and raw output, which may depend on the model."""
    if (layer := layer_named(x_name)) is None:
        return False
    if y_name == residual_write_hook(layer):
        return writes_raw()
    return y_name is None or any(y_name == bridge_hooks(layer, kind)[1] for kind in ARCHITECTURES)


def mlp_module(layer: int | str, model_type: str | None) -> str:
    """Its name in the Hugging Face base model, which has no unembedding."""
    names = names_in(model_type)
    return f"{names.blocks.partition('.')[2]}.{layer}.{names.mlp}"


def mlp_modules(layer: int | str) -> dict[str, str]:
    """Every name that an MLP may have, each with an architecture in which it does."""
    whole = {f"{names.blocks}.{layer}.{names.mlp}": kind for kind, names in ARCHITECTURES.items()}
    return whole | {mlp_module(layer, kind): kind for kind in ARCHITECTURES}


def layer_of_module(name: str) -> int | None:
    number = re.search(r"\d+", name)
    return int(number[0]) if number and name in mlp_modules(number[0]) else None
