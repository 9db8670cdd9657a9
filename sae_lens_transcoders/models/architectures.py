"""The table of sites: where each architecture keeps its MLPs, and how their hooks are spelled."""

import re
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


_MULTIMODAL = Architecture(blocks="model.language_model.layers")
_GEMMA = Architecture(norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm")

ARCHITECTURES = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA._replace(blocks=_MULTIMODAL.blocks),
    "gemma3_text": _GEMMA,
    "gpt2": Architecture(blocks="transformer.h", norm="ln_2", final_norm="ln_f"),
    "granite": Architecture(),
    "granitemoehybrid": Architecture(mlp="shared_mlp"),
    "llama": Architecture(),
    "mistral": Architecture(),
    "mistral3": _MULTIMODAL,
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen3_5": _MULTIMODAL,
    "qwen3_5_text": Architecture(),
}
"""By the `model_type` of a Hugging Face config."""

_MLP_NAME = re.compile(r"blocks\.(\d+)\.(?:(?:shared_)?mlp(?:\.hook_in)?|ln2\.hook_out)")


def site_id(layer: int) -> str:
    return f"blocks.{layer}.mlp"


def layer_named(hook_name: str | None) -> int | None:
    """N, if the name is `blocks.N.mlp` or a hook at that MLP's exact input."""
    match = _MLP_NAME.fullmatch(hook_name or "")
    return int(match[1]) if match else None


def bridge_hooks(layer: int, model_type: str | None = None) -> tuple[str, str]:
    """The names of x and y on a TransformerBridge, which are also the names in our metadata."""
    mlp = ARCHITECTURES.get(model_type or "", Architecture()).mlp
    return f"blocks.{layer}.{mlp}.hook_in", f"blocks.{layer}.{mlp}.hook_out"


def residual_write_hook(layer: int) -> str:
    """What the MLP adds to the residual stream: y, unless the architecture scales or norms it."""
    return f"blocks.{layer}.hook_mlp_out"
