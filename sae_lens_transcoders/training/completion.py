"""Check a run's settings, and fill in those that come from the model or a fine-tuning start."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sae_lens import Transcoder
from torch import Tensor
from transformers import PreTrainedConfig

from sae_lens_transcoders.formats.loading import load_transcoder
from sae_lens_transcoders.models.adapter import ModelAdapter, require_layer
from sae_lens_transcoders.models.hook_names import layer_named, site_id
from sae_lens_transcoders.models.loading import (
    WEIGHT_PROCESSING,
    hub_name,
    load_config,
    working_dtype,
)
from sae_lens_transcoders.ops.ranks import rows_each
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.training.config import (
    JumpReLUTrainingTranscoderConfig,
    TrainingTranscoderConfig,
    require,
)
from sae_lens_transcoders.training.schedule import LearningRate
from sae_lens_transcoders.training.settings import RunSettings
from sae_lens_transcoders.transcoders.classes import CrossLayer
from sae_lens_transcoders.transcoders.metadata import cross_layers, layer_of, require_own_decoder
from sae_lens_transcoders.transcoders.sae_lens_formula import ModuleFormula, formula_of
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet

DEFAULT_K = 100
DEFAULT_FEATURES_PER_CHANNEL = 16
_POSITIVE = (
    *("training_tokens", "store_batch_size_prompts", "n_sequences_in_buffer", "lr"),
    *("dead_feature_window", "feature_sampling_window", "n_eval_batches"),
)


def check_settings(cfg: RunSettings) -> None:
    for name in _POSITIVE:
        require(0 < getattr(cfg, name) < math.inf, f"{name} must be positive")
    require(cfg.train_batch_size_tokens >= 2, "train_batch_size_tokens must be at least 2")
    for name in ("n_checkpoints", "lr_warm_up_steps", "lr_decay_steps"):
        require(getattr(cfg, name) >= 0, f"{name} must not be negative")
    require(0 <= cfg.activations_mixing_fraction <= 1, "activations_mixing_fraction must be 0 to 1")
    require(0 <= cfg.adam_beta1 < 1 and 0 <= cfg.adam_beta2 < 1, "Adam's betas must be 0 to 1")
    require(
        all(isinstance(n, int | None) for n in cfg.seqpos_slice), "seqpos_slice takes whole numbers"
    )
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
    LearningRate(cfg)


def loading_options(cfg: RunSettings) -> dict[str, Any]:
    options = dict(cfg.model_from_pretrained_kwargs)
    for name in WEIGHT_PROCESSING:
        require(not options.pop(name, False), f"{name} would change the MLP's input or output")
    return {"dtype": options.pop("torch_dtype", working_dtype(cfg.llm_device))} | options


def starts_by_layer(cfg: RunSettings, start: Transcoders | None) -> dict[int, Transcoder | None]:
    """For each layer, the transcoder to fine-tune, if any."""
    layers, hook_name = cfg.sae.layers, cfg.hook_name
    if hook_name is not None:
        if (layer := layer_named(hook_name)) is None:
            nearest = site_id(int(n[0]) if (n := re.search(r"\d+", hook_name)) else 8)
            raise ValueError(f"hook_name must name an MLP, as in {nearest}, not {hook_name}.")
        require(
            not layers or layer in layers,
            f"hook_name is {hook_name}, but layers are {layers}: give one or the other",
        )
        layers = layers or [layer]
    if start is not None:
        require(not cfg.from_pretrained_path, "Give override_sae or from_pretrained_path, not both")
        require(
            isinstance(start, Transcoder | Collection), "override_sae must be a sae_lens.Transcoder"
        )
        starts = [start] if isinstance(start, Transcoder) else list(TranscoderSet.of(start))
        own = [layer_of(one) for one in starts]
        is_asked = layers == own or (not layers and len(own) == 1)
        require(is_asked, f"override_sae is for layer{'s' * (len(own) > 1)} {str(own)[1:-1]}")
    elif (path := cfg.from_pretrained_path) is not None:
        starts = [load_transcoder(path, layer=n) for n in layers] or [load_transcoder(path)]
    else:
        require(layers, f"Give layers, or a hook_name, which must name an MLP, as in {site_id(8)}")
        return dict.fromkeys(layers)
    require(None not in map(layer_of, starts), "The transcoder to fine-tune names no layer")
    for one in starts:
        require_own_decoder(one.cfg.metadata)
        linked = cross_layers(one.cfg.metadata)
        require(
            linked in ([], cfg.sae.layers),
            f"The transcoder to fine-tune is cross-layer, so layers must be all of its {linked}",
        )
    (together := TranscoderSet.of(starts)).require_whole(together.layers[0])
    return dict(zip(together.layers, together, strict=True))


def model_name_for(cfg: RunSettings, model: ModelAdapter | None, start: Transcoder | None) -> str:
    if cfg.model_name is not None:
        return hub_name(str(cfg.model_name))
    if model is not None:
        return model.name
    name = None if start is None else start.cfg.metadata.model_name
    require(name, "Give a model_name")
    return hub_name(str(name))


def model_config(name: str, layers: list[int], options: dict[str, Any]) -> PreTrainedConfig:
    """The model's config, checked to have these layers."""
    config = load_config(name, **options)
    for layer in layers:
        require_layer(layer, config.get_text_config().num_hidden_layers, name)
    return config


def completed_by_layer(
    cfg: RunSettings, d_model: int, starts: dict[int, Transcoder | None], n_ranks: int
) -> dict[int, TrainingTranscoderConfig]:
    """The first layer decides how layers are linked: the last has no later decoders to tell by."""
    first = _completed(cfg, d_model, starts[min(starts)], n_ranks)
    sae = replace(cfg.sae, cross_layer=first.cross_layer, tied_decoders=first.tied_decoders)
    cfg = replace(cfg, sae=sae)
    return {layer: _completed(cfg, d_model, starts[layer], n_ranks) for layer in sorted(starts)}


def linked_layers(configs: dict[int, TrainingTranscoderConfig]) -> list[list[int]]:
    """The layers of each transcoder: all of them for a cross-layer one, and otherwise one each."""
    return [list(configs)] if configs[min(configs)].cross_layer else [[n] for n in configs]


def n_weights_per_feature(sae: TrainingTranscoderConfig, n_later: int) -> int:
    later = sae.d_in + n_later if sae.tied_decoders and n_later else n_later * sae.d_in
    return 2 * sae.d_in + 1 + later


def _completed(
    cfg: RunSettings, d_model: int, start: Transcoder | None, n_ranks: int
) -> TrainingTranscoderConfig:
    """`cfg.sae` with the model's width and all defaults filled in."""
    sae = cfg.sae
    require(
        sae.d_in in (0, d_model),
        f"d_in is {sae.d_in}, but the model has width {d_model}; leave it out",
    )
    defaults: dict[str, Any] = {
        "k": DEFAULT_K,
        "signed": False,
        "cross_layer": False,
        "tied_decoders": False,
        "skip_connection": False,
        "revive_dead_features": start is None,
        "l1_warm_up_steps": cfg.n_scheduled_steps // 20,
    }
    d_sae = sae.d_sae or DEFAULT_FEATURES_PER_CHANNEL * d_model
    if start is None and isinstance(sae, JumpReLUTrainingTranscoderConfig):
        defaults["target_l0"] = DEFAULT_K
    if start is not None:
        defaults |= _inherited(sae, d_model, start)
        d_sae = start.cfg.d_sae
    unset = {name: value for name, value in defaults.items() if getattr(sae, name, 0) is None}
    sae = replace(sae, d_in=d_model, d_sae=d_sae, **unset)
    require(not sae.cross_layer or len(sae.layers) > 1, "cross_layer needs at least two `layers`")
    require(sae.cross_layer or not sae.tied_decoders, "tied_decoders needs cross_layer")
    for name in ("k", "target_l0"):
        if (value := getattr(sae, name, None)) is not None:
            require(0 < value <= d_sae, f"{name} must be in (0, d_sae = {d_sae}], not {value}")
    for name, n in {"d_sae": d_sae, "train_batch_size_tokens": cfg.train_batch_size_tokens}.items():
        require(
            n > (n_ranks - 1) * rows_each(n, n_ranks),
            f"{name} ({n}) leaves nothing for the last of {n_ranks} ranks: round it up",
        )
    return sae


def _inherited(sae: TrainingTranscoderConfig, d_model: int, start: Transcoder) -> dict[str, Any]:
    formula = formula_of(start, hooks=False)
    activation, metadata = formula.activation, start.cfg.metadata
    require(
        not isinstance(formula, ModuleFormula),
        f"This {type(start).__name__} has a formula that we do not train",
    )
    require(
        start.cfg.d_in == start.cfg.d_out == d_model,
        f"The transcoder to fine-tune has width {start.cfg.d_in}, and the model {d_model}",
    )
    require(
        sae.d_sae in (0, start.cfg.d_sae),
        f"d_sae is {sae.d_sae}, but the transcoder to fine-tune has {start.cfg.d_sae} features; "
        "leave it out",
    )
    require(sae.init == "data", "init has no part in fine-tuning; leave it out")
    trained_with = metadata.training_architecture_details or {}
    has_skip = formula.W_skip is not None
    require(not has_skip or sae.skip_connection is not False, "Fine-tuning cannot drop W_skip")
    inherited: dict[str, Any] = {"skip_connection": has_skip, "l1_warm_up_steps": 0}
    if isinstance(start, CrossLayer):
        require(sae.cross_layer is not False, "Fine-tuning cannot drop the later decoders")
        require(
            start.W_dec_later is None or start.decoder_gains is not None or not sae.tied_decoders,
            "Fine-tuning cannot tie decoders",
        )
        inherited |= {"cross_layer": True, "tied_decoders": start.decoder_gains is not None}
    if isinstance(activation, TopK):
        architecture = "topk_transcoder"
        inherited |= {"k": activation.k, "signed": activation.signed}
    elif isinstance(floor := getattr(activation, "floor", 0), Tensor):
        # BatchTopK, too, is saved as JumpReLU, with one threshold for all features.
        is_batch = sae.architecture() == "batchtopk_transcoder" and (floor == floor[0]).all()
        architecture = "batchtopk_transcoder" if is_batch else "jumprelu_transcoder"
        inherited |= {"k": trained_with.get("k", DEFAULT_K)}
        inherited |= {"target_l0": trained_with.get("target_l0")}
    else:
        architecture = "transcoder"
        inherited |= {name: trained_with.get(name) for name in ("penalty", "l1_coefficient")}
        if getattr(sae, "l1_coefficient", None) is None:
            inherited["target_l0"] = trained_with.get("target_l0")
    require(
        sae.architecture() == architecture,
        f"Fine-tuning this transcoder takes the architecture {architecture}, "
        f"not {sae.architecture()}",
    )
    return inherited
