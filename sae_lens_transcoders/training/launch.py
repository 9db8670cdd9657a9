"""Find this process's place in a job that `torchrun` started."""

import atexit
import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.settings import RunSettings

DEVICE_SETTINGS = ("device", "llm_device", "act_store_device")
_FIRST_RANKS_SETTINGS = ("logger", "checkpoint_path", "n_checkpoints", "save_final_checkpoint")
"""Scripts often set these on rank 0 alone, but all ranks must agree: they decide on collectives."""


def n_ranks() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # A cluster may set WORLD_SIZE for processes that have nothing to do with each other.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def join_job(cfg: RunSettings) -> tuple[RunSettings, Ranks]:
    """The settings with this rank's own devices, and the first rank's logging and checkpoints."""
    if n_ranks() == 1:
        return cfg, ALONE
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    own: dict[str, Any] = {
        name: usable_device(device_of_rank(getattr(cfg, name), local_rank))
        for name in DEVICE_SETTINGS
    }
    options = _own_placement(cfg.model_from_pretrained_kwargs, local_rank)
    if on_gpu := torch.device(own["device"]).type == "cuda":
        torch.cuda.set_device(own["device"])
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
        if not on_gpu:
            leave_job_at_exit()
    ranks = Ranks(dist.new_group(backend="gloo"), own["device"])
    shared = ranks.from_first(lambda: {name: getattr(cfg, name) for name in _FIRST_RANKS_SETTINGS})
    return replace(cfg, model_from_pretrained_kwargs=options, **own, **shared), ranks


def leave_job_at_exit() -> None:
    """Destroy the process group at exit.

    With NCCL, call this only after a successful run, because it waits for pending collectives.
    """
    if n_ranks() > 1:
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def device_of_rank(device: Any, local_rank: int) -> Any:
    """The settings name the GPU of a node's first rank. Other ranks add their local rank to it."""
    kind, _, index = str(device).partition(":")
    if kind.isdigit():  # as in a device_map, whose keys are text in JSON
        return int(kind) + local_rank
    return f"cuda:{int(index or 0) + local_rank}" if kind == "cuda" else device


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
