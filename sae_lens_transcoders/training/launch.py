"""Find this process's place in a job that `torchrun` started, and stop all its ranks together."""

import atexit
import copy
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.ops.ranks import ALONE, Ranks


def n_ranks() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    # A cluster may set WORLD_SIZE for processes that have nothing to do with each other.
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def join_job(cfg: Any) -> tuple[Any, Ranks]:
    """The settings with this rank's own devices and the job's one checkpoint path."""
    if n_ranks() == 1:
        return cfg, ALONE
    cfg, local_rank = copy.copy(cfg), int(os.environ.get("LOCAL_RANK", 0))
    for name in ("device", "llm_device", "act_store_device"):
        setattr(cfg, name, usable_device(device_of_rank(getattr(cfg, name), local_rank)))
    on_gpu = torch.device(cfg.device).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(cfg.device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    ranks = Ranks(dist.new_group(backend="gloo"), cfg.device)
    cfg.checkpoint_path = ranks.from_first(lambda: cfg.checkpoint_path)
    return cfg, ranks


def device_of_rank(name: str, local_rank: int) -> str:
    """A GPU's number is that of the node's first rank, and the others count on from it."""
    kind, _, index = str(name).partition(":")
    return f"cuda:{int(index or 0) + local_rank}" if kind == "cuda" else name


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """SIGINT or SIGTERM asks for a stop after the step. A second one stops at once."""
    requested = threading.Event()

    def request(*_: Any) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, request) for number in signals}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
