"""Complete a layer's settings from the model, and from the transcoder that it starts as."""

from dataclasses import replace
from typing import Any

import sae_lens
from sae_lens import Transcoder

from sae_lens_transcoders.ops.ranks import rows_each
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.training.config import TrainingTranscoderConfig, require
from sae_lens_transcoders.transcoders.classes import activation_of

DEFAULT_K = 100
DEFAULT_FEATURES_PER_CHANNEL = 16


def completed(
    cfg: Any, d_model: int, start: Transcoder | None, n_ranks: int
) -> TrainingTranscoderConfig:
    """`cfg.sae` with the true widths and the defaults filled in."""
    sae = cfg.sae
    require(
        sae.d_in in (0, d_model),
        f"d_in is {sae.d_in}, but the model has width {d_model}; leave it out",
    )
    defaults = {
        "k": DEFAULT_K,
        "signed": False,
        "skip_connection": False,
        "revive_dead_features": start is None,
        "l1_warm_up_steps": cfg.total_training_steps // 20,
    }
    d_sae = sae.d_sae or DEFAULT_FEATURES_PER_CHANNEL * d_model
    if start is not None:
        defaults |= _inherited(sae, d_model, start)
        d_sae = start.cfg.d_sae
    unset = {name: value for name, value in defaults.items() if getattr(sae, name, 0) is None}
    dtype = cfg.dtype if sae.dtype == "float32" else sae.dtype
    sae = replace(sae, d_in=d_model, d_sae=d_sae, dtype=dtype, **unset)
    for name in ("k", "target_l0"):
        if (value := getattr(sae, name, None)) is not None:
            require(0 < value <= d_sae, f"{name} must be from 1 to d_sae ({d_sae}), not {value}")
    for name, n in {"d_sae": d_sae, "train_batch_size_tokens": cfg.train_batch_size_tokens}.items():
        require(
            n > (n_ranks - 1) * rows_each(n, n_ranks),
            f"{name} ({n}) leaves nothing for the last of {n_ranks} ranks: round it up",
        )
    return sae


def _inherited(sae: Any, d_model: int, start: Transcoder) -> dict[str, Any]:
    activation, metadata = activation_of(start), start.cfg.metadata
    require(
        activation is not None, f"This {type(start).__name__} has a formula that we do not train"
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
    has_skip = isinstance(start, sae_lens.SkipTranscoder)
    require(not has_skip or sae.skip_connection is not False, "Fine-tuning cannot drop W_skip")
    inherited: dict[str, Any] = {"skip_connection": has_skip, "l1_warm_up_steps": 0}
    if isinstance(activation, TopK):
        architecture = "topk_transcoder"
        inherited |= {"k": activation.k, "signed": activation.signed}
    elif isinstance(start, sae_lens.JumpReLUTranscoder):
        require(
            (start.threshold == start.threshold[0]).all(),
            "Of JumpReLU transcoders, only those with one threshold (BatchTopK) can be fine-tuned",
        )
        architecture = "batchtopk_transcoder"
        inherited["k"] = trained_with.get("k", DEFAULT_K)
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
