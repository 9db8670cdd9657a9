"""How large a step is: SAELens's learning rate, times a shape that suits runs of any length."""

import math
from dataclasses import dataclass

import torch
from sae_lens.training.optim import get_lr_scheduler

from sae_lens_transcoders.training.settings import RunSettings

SETTLING_STEPS = 32
RATE_LIMIT = 1e-4
FULL_STEP_BATCH = 1024


class LearningRate:
    """SAELens's schedule as a function of the step, so that a checkpoint need not hold it."""

    def __init__(self, cfg: RunSettings) -> None:
        self._stand_in = torch.optim.SGD([torch.zeros(1)], lr=cfg.lr)
        self._schedule = get_lr_scheduler(
            cfg.lr_scheduler_name,
            self._stand_in,
            training_steps=max(1, cfg.n_scheduled_steps),
            lr=cfg.lr,
            warm_up_steps=cfg.lr_warm_up_steps,
            decay_steps=cfg.lr_decay_steps,
            lr_end=cfg.lr / 10 if cfg.lr_end is None else cfg.lr_end,
            num_cycles=cfg.n_restart_cycles,
        )

    def at(self, step: int) -> float:
        """`step` must never decrease from one call to the next."""
        while self._schedule.last_epoch < step:
            self._stand_in.step()
            self._schedule.step()
        return self._stand_in.param_groups[0]["lr"]


@dataclass(frozen=True)
class StepShape:
    """Steps grow over a warm-up, shrink as 1 / sqrt(step), and fall linearly to zero at the end.

    Large steps move features to better places, and leave noise in the weights. The square root
    makes one rate suit short and long runs, and the linear fall takes the noise out again. Past a
    limit, steps wreck more than the rest of a run can mend, so they only approach it.
    """

    warm_up_steps: int = 12
    anneals: bool = True
    gain: float = 1.0
    limit: float | None = None
    """On `lr` once it has shrunk. A higher `lr` thus keeps steps near the limit for longer."""

    @classmethod
    def for_batch(cls, batch_size: int, limit: float = RATE_LIMIT) -> StepShape:
        """A small batch has more noise, and so takes smaller steps."""
        share = min(1.0, batch_size / FULL_STEP_BATCH)
        return cls(gain=math.cbrt(share), limit=limit * math.sqrt(share))

    def at(self, step: int, cfg: RunSettings) -> float:
        warmed_up = min(1.0, (step + 1) / self.warm_up_steps)
        has_own_decay = cfg.lr_scheduler_name.lower() != "constant" or cfg.lr_decay_steps > 0
        left = 1 - step / cfg.n_steps if self.anneals and not has_own_decay else 1.0
        excess = self.gain * max(cfg.lr, cfg.lr_end or 0) / self.limit if self.limit else 0.0
        return self.gain * warmed_up * left / math.sqrt(1 + step / SETTLING_STEPS + excess**2)
