"""The same parts and facts of a model, whichever of the three kinds it is."""

from typing import Any

import torch
import transformers
from sae_lens.load_model import HookedProxyLM
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import PreTrainedConfig, PreTrainedModel

from sae_lens_transcoders.models.architectures import (
    ARCHITECTURES,
    Architecture,
)

Model = Any
"""A TransformerBridge, a HookedTransformer, or a Hugging Face language model."""


def hugging_face_model(model: Model) -> PreTrainedModel | None:
    """The model itself, if it has no TransformerLens structure."""
    model = model.model if isinstance(model, HookedProxyLM) else model
    return model if isinstance(model, PreTrainedModel) else None


def underlying_model(model: Model) -> PreTrainedModel | None:
    """The Hugging Face model that does the work, which all but a HookedTransformer have."""
    is_bridge = isinstance(model, TransformerBridge)
    return hugging_face_model(model.original_model if is_bridge else model)


def config_of(model: Model) -> PreTrainedConfig | None:
    return None if (plain := underlying_model(model)) is None else plain.config


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    return list(model.get_submodule(architecture_of(model.config).blocks).children())


def block_input_hook(model: Model, layer: int) -> str:
    """The residual stream as it enters a block, from the second block on."""
    plain = hugging_face_model(model)
    n_layers = model.cfg.n_layers if plain is None else len(blocks_of(plain))
    if not 1 <= layer < n_layers:
        raise ValueError(f"The layer must be from 1 to {n_layers - 1}, not {layer}.")
    if plain is not None:
        return f"{architecture_of(plain.config).blocks}.{layer - 1}"
    return (
        f"blocks.{layer}.{'hook_in' if isinstance(model, TransformerBridge) else 'hook_resid_pre'}"
    )


def readout_of(model: Model) -> tuple[nn.Module, nn.Module]:
    """The final norm and the unembedding."""
    if (plain := hugging_face_model(model)) is None:
        return model.ln_final, model.unembed
    names = architecture_of(plain.config)
    norm = f"{names.blocks.rpartition('.')[0]}.{names.final_norm}"
    return plain.get_submodule(norm), plain.get_submodule("lm_head")


def device_of(module: nn.Module) -> torch.device:
    """Where its first weights compute. Those that `device_map` offloads are on the meta device."""
    if not (weight := next(module.parameters())).is_meta:
        return weight.device
    hooks: list[Any] = [getattr(part, "_hf_hook", None) for part in module.modules()]
    return next(torch.device(h.execution_device) for h in hooks if getattr(h, "offload", False))


def name_of(model: Model) -> str:
    config = config_of(model)
    return model.cfg.model_name if config is None else config.name_or_path or ""


def model_type_of(model: Model) -> str | None:
    config = config_of(model)
    return None if config is None else config.get_text_config().model_type


def family_of(model: Model) -> str | None:
    """`model_type_of`, for a HookedTransformer too."""
    return model_type_of(model) or family_of_class(model.cfg.original_architecture)


def family_of_class(class_name: str | None) -> str | None:
    config_class = getattr(getattr(transformers, class_name or "", None), "config_class", None)
    return config_class and config_class().get_text_config().model_type


def revision_of(model: Model) -> str | None:
    """The commit that `load_model` took from the hub."""
    return getattr(underlying_model(model) or model, "hub_options", {}).get("revision")


def architecture_of(config: PreTrainedConfig) -> Architecture:
    if config.model_type not in ARCHITECTURES:
        raise ValueError(
            f"The MLPs of {config.model_type!r} models are not mapped. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    if getattr(config, "num_local_experts", 0):
        raise ValueError(f"{config.name_or_path} is a mixture of experts: a layer has no one MLP.")
    return ARCHITECTURES[config.model_type]


def writes_raw_output(config: PreTrainedConfig) -> bool:
    """Whether an MLP's output is known to join the residual stream as it is."""
    names = ARCHITECTURES.get(config.model_type)
    return bool(names and not names.output_norm) and getattr(config, "residual_multiplier", 1) == 1


def adds_raw_output(model: Model) -> bool:
    if (config := config_of(model)) is None:
        return not model.cfg.use_normalization_before_and_after
    return writes_raw_output(config)


def require_layer(layer: int, n_layers: int, model_name: str) -> None:
    if not 0 <= layer < n_layers:
        raise ValueError(f"{model_name} has layers 0 to {n_layers - 1}, and no layer {layer}.")
