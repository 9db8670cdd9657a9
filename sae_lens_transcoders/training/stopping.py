"""When a run saves a checkpoint, and when it stops early."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from sae_lens.training._interruption import InterruptedException

from sae_lens_transcoders.training import checkpoints, results
from sae_lens_transcoders.training.plan import Plan

logger = logging.getLogger(__name__)


class CheckpointSchedule:
    """Decides after each step whether to save.

    The checkpoints of `n_checkpoints` are kept. The rolling one, which is saved every
    `checkpoint_every_minutes`, is deleted once a later checkpoint or the result is saved.
    """

    def __init__(self, plan: Plan, save: Callable[..., Path]) -> None:
        self._plan, self._save = plan, save
        self._rolling: Path | None = None
        self._last_saved = time.monotonic()

    def after_step(self, step: int, stop: threading.Event) -> None:
        # Clocks and signals differ between ranks, but all must take the same decision.
        wishes = torch.tensor([self._wants_rolling(step), stop.is_set()])
        wants_rolling, wants_stop = self._plan.ranks.all_reduce(wishes, "MAX")
        parts, total = self._plan.cfg.n_checkpoints + 1, self._plan.n_steps
        if wants_stop and self._plan.checkpoint_path is None:
            raise InterruptedException("Stopped. There is no checkpoint_path to save to.")
        if wants_stop:
            raise InterruptedException(f"Stopped. {self._save_for_good()}")
        if step * parts // total > (step - 1) * parts // total:
            self.save_if_possible()
        elif wants_rolling:
            self._rolling = self.save_if_possible() or self._rolling

    def save_if_possible(self, prefix: str = "") -> Path | None:
        """A checkpoint is a precaution, and a failure to write one must not cost the run."""
        try:
            self._plan.ranks.from_first(lambda: results.require_room_beside_result(self._plan))
            return self._save(prefix)
        except (MemoryError, OSError, torch.OutOfMemoryError) as error:
            if not self._plan.ranks.all_raised(error):  # the others are waiting, or lost
                raise
            logger.warning("Training goes on without this checkpoint: %s", error)
            self._last_saved = time.monotonic()
            return None

    def rescue(self, error: Exception) -> None:
        """Save a checkpoint after an error, and add a note to the error on how to resume."""
        is_dealt_with = isinstance(error, InterruptedException | FloatingPointError)
        plan = self._plan
        if is_dealt_with or plan.checkpoint_path is None or not plan.ranks.all_raised(error):
            return
        self._rolling = None  # keep it on disk, since the error may have corrupted an update
        try:
            error.add_note(f"The run is saved. {self._save_for_good()}")
        except Exception as second:  # which must not hide the first
            error.add_note(f"No checkpoint could be saved: {second}")

    def _save_for_good(self) -> str:
        """Save a stopping run, beside its output if need be. Returns how to resume."""
        try:
            path = self._save()
        except OSError as error:
            if self._plan.output_path is None or not self._plan.ranks.all_raised(error):
                raise
            path = self._save(folder=Path(f"{self._plan.output_path.absolute()}-checkpoints"))
        return f"To go on, add --resume_from_checkpoint {path}"

    def note_saved(self) -> None:
        """Delete the rolling checkpoint and restart its timer, at the start or after a save."""
        if self._rolling is not None and self._plan.ranks.is_first:
            checkpoints.discard(self._rolling)
        self._rolling, self._last_saved = None, time.monotonic()

    def _wants_rolling(self, step: int) -> bool:
        """Ranks cannot save once one of them is lost, so a job of several saves at its start."""
        minutes = self._plan.cfg.sae.checkpoint_every_minutes
        if self._plan.checkpoint_path is None or not minutes:
            return False
        is_start = self._plan.ranks.size > 1 and step == 1
        return is_start or time.monotonic() - self._last_saved > 60 * minutes


@contextmanager
def stop_requests(is_alone: bool) -> Iterator[threading.Event]:
    """SIGINT or SIGTERM asks for a stop after the step. A second one stops a lone process at once.

    A rank may get one signal twice: from its sender, and passed on by torchrun.
    """
    requested = threading.Event()

    def request(*_: Any) -> None:
        if requested.is_set() and is_alone:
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
