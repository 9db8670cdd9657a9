"""Load a model only as far up as a training run reads it."""

import copy
import logging
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from sae_lens_transcoders.models.loading import load_config, load_model


def cut_config(config: PreTrainedConfig, n_layers: int) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if kinds := getattr(text, "layer_types", None):
        # Hugging Face's cache does not work with recurrent layers alone.
        attention = (
            n for n, kind in enumerate(kinds, 1) if kind not in ("linear_attention", "mamba")
        )
        n_layers = max(n_layers, next(attention, 0))
        if "layer_types" in vars(text):  # in some configs it follows from the number of layers
            text.layer_types = kinds[:n_layers]
    text.num_hidden_layers = n_layers
    return config


def load_lower_layers(name: str, n_layers: int, device: str, **options: Any) -> nn.Module:
    """The plain model's first layers. The others are never read, and it gives no logits."""
    config = cut_config(load_config(name, **options), n_layers)
    log = logging.getLogger("transformers.modeling_utils")
    log.addFilter(_is_not_just_unused_weights)
    try:
        model = load_model(
            name, device, model_class_name="AutoModelForCausalLM", config=config, **options
        )
    finally:
        log.removeFilter(_is_not_just_unused_weights)
    model.set_output_embeddings(_NoLogits())
    return model


def _is_not_just_unused_weights(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return "UNEXPECTED" not in message or "MISSING" in message or "MISMATCH" in message


class _NoLogits(nn.Module):
    def forward(self, _: Tensor) -> Tensor:
        raise ValueError(
            "This model has only the layers that training needed. Use `load_model` for a whole one."
        )
