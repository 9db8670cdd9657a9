"""A run's settings for one rank of a job that `torchrun` started."""

import os
from dataclasses import replace
from typing import Any

import torch

from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.ops.job import device_of_rank, join_ranks, local_rank, n_ranks
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.settings import RunSettings

DEVICE_SETTINGS = ("device", "llm_device", "act_store_device")
_FIRST_RANKS_SETTINGS = ("logger", "checkpoint_path", "n_checkpoints", "save_final_checkpoint")
"""Scripts often set these on rank 0 alone, but all ranks must agree: they decide on collectives."""


def join_job(cfg: RunSettings) -> tuple[RunSettings, Ranks]:
    """The settings with this rank's own devices, and the first rank's logging and checkpoints."""
    if n_ranks() == 1:
        return cfg, ALONE
    own: dict[str, Any] = {
        name: usable_device(device_of_rank(getattr(cfg, name), local_rank()))
        for name in DEVICE_SETTINGS
    }
    options = _own_placement(cfg.model_from_pretrained_kwargs, local_rank())
    ranks = join_ranks(own["device"])
    shared = ranks.from_first(lambda: {name: getattr(cfg, name) for name in _FIRST_RANKS_SETTINGS})
    return replace(cfg, model_from_pretrained_kwargs=options, **own, **shared), ranks


def _own_placement(options: dict[str, Any], local_rank: int) -> dict[str, Any]:
    options, placement = dict(options), options.get("device_map")
    if limits := options.get("max_memory"):
        options["max_memory"] = {device_of_rank(d, local_rank): size for d, size in limits.items()}
    if isinstance(placement, dict):
        options["device_map"] = {k: device_of_rank(d, local_rank) for k, d in placement.items()}
    elif placement in ("auto", "balanced", "balanced_low_0", "sequential"):
        require(
            limits or os.environ.get("LOCAL_WORLD_SIZE") == "1" or not torch.cuda.is_available(),
            f"With device_map {placement!r}, every rank would take all of its node's GPUs: name "
            "the first rank's in max_memory",
        )
    elif placement is not None:
        options["device_map"] = device_of_rank(placement, local_rank)
    return options
