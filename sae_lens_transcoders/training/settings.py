"""What follows from a run's settings alone, without its data or its model."""

import math
import re
from typing import Any

from sae_lens import LanguageModelSAERunnerConfig, Transcoder
from sae_lens.util import str_to_dtype

from sae_lens_transcoders.formats.loading import load_transcoder
from sae_lens_transcoders.models.architectures import layer_named, site_id
from sae_lens_transcoders.models.loading import (
    WEIGHT_PROCESSING,
    hub_name,
    load_config,
    working_dtype,
)
from sae_lens_transcoders.models.parts import Model, architecture_of, name_of, require_layer
from sae_lens_transcoders.models.sites import layer_of
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.trainer import LearningRate

_UNSET = LanguageModelSAERunnerConfig  # its class attributes are SAELens's defaults
_POSITIVE = (
    "training_tokens",
    "store_batch_size_prompts",
    "n_sequences_in_buffer",
    "dead_feature_window",
    "feature_sampling_window",
    "n_eval_batches",
    "lr",
)


def check_settings(cfg: Any) -> None:
    for name in _POSITIVE:
        require(0 < getattr(cfg, name) < math.inf, f"{name} must be positive")
    require(cfg.train_batch_size_tokens >= 2, "train_batch_size_tokens must be at least 2")
    require(cfg.n_checkpoints >= 0, "n_checkpoints must not be negative")
    require(0 <= cfg.activations_mixing_fraction <= 1, "activations_mixing_fraction must be 0 to 1")
    require(0 <= cfg.adam_beta1 < 1 and 0 <= cfg.adam_beta2 < 1, "Adam's betas must be 0 to 1")
    require(
        all(isinstance(n, int | None) for n in cfg.seqpos_slice), "seqpos_slice takes whole numbers"
    )
    require(cfg.hook_head_index is None, "hook_head_index does not fit an MLP")
    require(not cfg.model_kwargs, "model_kwargs is not used in training a transcoder")
    require(
        cfg.checkpoint_path is not None or not (cfg.n_checkpoints or cfg.save_final_checkpoint),
        "Checkpoints need a checkpoint_path",
    )
    require(
        cfg.use_cached_activations or cfg.cached_activations_path is None,
        "cached_activations_path is read only with use_cached_activations",
    )
    require(
        not (cfg.logger.log_activations_store_to_wandb or cfg.logger.log_optimizer_state_to_wandb),
        "A transcoder run logs neither its store nor its optimizer; checkpoints hold both",
    )
    for dtype in (cfg.dtype, cfg.sae.dtype):
        str_to_dtype(dtype)
    LearningRate(cfg.to_sae_trainer_config())


def loading_options(cfg: Any) -> dict[str, Any]:
    options = dict(cfg.model_from_pretrained_kwargs)
    for name in WEIGHT_PROCESSING:
        require(not options.pop(name, False), f"{name} would change the MLP's input or output")
    return {"dtype": options.pop("torch_dtype", working_dtype(cfg.llm_device))} | options


def starts_by_layer(cfg: Any, start: Transcoder | None) -> dict[int, Transcoder | None]:
    """For each layer, the transcoder to fine-tune, if any."""
    layers: list[Any] = cfg.sae.layers
    fine_tunes = start is not None or cfg.from_pretrained_path is not None
    require(
        not layers or cfg.hook_name == _UNSET.hook_name or layer_named(cfg.hook_name) in layers,
        f"hook_name is {cfg.hook_name}, but layers are {layers}: give one or the other",
    )
    if not layers and (cfg.hook_name != _UNSET.hook_name or not fine_tunes):
        layers = [layer_named(cfg.hook_name)]
        nearest = site_id(int(n[0]) if (n := re.search(r"\d+", cfg.hook_name)) else 8)
        require(
            layers[0] is not None,
            f"hook_name must name an MLP, as in {nearest}, not {cfg.hook_name}",
        )
    if not fine_tunes:
        return dict.fromkeys(layers)
    if start is not None:
        require(not cfg.from_pretrained_path, "Give override_sae or from_pretrained_path, not both")
        require(isinstance(start, Transcoder), "override_sae must be a sae_lens.Transcoder")
        require(layers in ([], [layer_of(start)]), f"override_sae is for layer {layer_of(start)}")
        starts = [start]
    else:
        starts = [load_transcoder(cfg.from_pretrained_path, layer=n) for n in layers or [None]]
    require(None not in map(layer_of, starts), "The transcoder to fine-tune names no layer")
    return {layer_of(one): one for one in starts}  # type: ignore[misc]


def model_name_for(cfg: Any, model: Model | None, start: Transcoder | None) -> str:
    if cfg.model_name != _UNSET.model_name:
        return hub_name(str(cfg.model_name))
    if model is not None:
        return name_of(model)
    name = None if start is None else start.cfg.metadata.model_name
    require(name, "Give a model_name")
    return hub_name(str(name))


def model_config(name: str, layers: list[int], options: dict[str, Any]) -> Any:
    """Checked to be of a mapped architecture that has these layers."""
    config = load_config(name, **options)
    architecture_of(config)
    for layer in layers:
        require_layer(layer, config.get_text_config().num_hidden_layers, name)
    return config


def evaluates(cfg: Any) -> bool:
    """Whether the run will need the whole model."""
    interval = cfg.to_sae_trainer_config().n_steps_between_evals
    is_logged = cfg.logger.log_to_wandb and interval <= n_steps_of(cfg)
    return bool(is_logged or cfg.sae.eval_dataset_paths)


def n_steps_of(cfg: Any) -> int:
    return math.ceil(cfg.training_tokens / cfg.train_batch_size_tokens)
