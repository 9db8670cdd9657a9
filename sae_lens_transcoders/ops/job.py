"""Find this process's place in a job that `torchrun` started."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist

from sae_lens_transcoders.ops.ranks import ALONE, Ranks


def n_ranks() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # A cluster may set WORLD_SIZE for processes that have nothing to do with each other.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if n_ranks() > 1 else 0


def join_ranks(device: str) -> Ranks:
    """`device` is this rank's own, through which tensors that are not on the CPU will travel."""
    if n_ranks() == 1:
        return ALONE
    if on_gpu := torch.device(device).type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
        if not on_gpu:
            leave_job_at_exit()
    return Ranks(dist.new_group(backend="gloo"), device)


def leave_job_at_exit() -> None:
    """Destroy the process group at exit.

    With NCCL, call this only after a successful run, because it waits for pending collectives.
    """
    if n_ranks() > 1:
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def device_of_rank(device: Any, local_rank: int) -> Any:
    """The settings name the GPU of a node's first rank. Other ranks add their local rank to it."""
    kind, _, index = str(device).partition(":")
    if kind.isdigit():  # as in a device_map, whose keys are text in JSON
        return int(kind) + local_rank
    return f"cuda:{int(index or 0) + local_rank}" if kind == "cuda" else device
