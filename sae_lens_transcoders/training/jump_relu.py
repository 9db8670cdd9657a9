"""JumpReLU: each feature learns its own threshold, while their common level holds the L0.

A threshold has no true gradient, so it gets a straight-through one from the pre-activations near it
(arXiv 2407.14435). That of the usual penalty on L0 charges a price for each active feature. Here
the price is not a setting: it is what a feature at its threshold is worth on average, which is the
Lagrange multiplier of a constraint on L0. So a threshold falls if its feature is worth more there
than others are, and rises if it is worth less.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.ranks import Ranks
from sae_lens_transcoders.ops.select import Activation, Threshold
from sae_lens_transcoders.training.sparsity import Sparsity

HALF_WINDOW = 0.1
"""Pre-activations within this share of a threshold train it."""
MAX_LEVEL_GAIN = 0.1
"""After each step, all thresholds are multiplied by (L0 / target) to at most this power."""
BIAS_GAIN = 0.3
"""Where thresholds are too low to hold the L0, the encoder's biases move, by this much of z."""
LEAST_THRESHOLD = 1e-3
"""As a share of a typical pre-activation. Near zero, a threshold could not come back."""


class JumpReLUSparsity(Sparsity):
    target_l0: Tensor
    z_size: Tensor
    """A typical pre-activation."""

    def __init__(self, target_l0: float | None, n_own_features: int, ranks: Ranks) -> None:
        """Without a target, calibration measures one."""
        super().__init__()
        self._ranks, self.starting_l0 = ranks, max(1, round(target_l0 or 1))
        self.log_threshold = nn.Parameter(torch.zeros(n_own_features))
        self.register_buffer("target_l0", torch.tensor(float(target_l0 or 0)))
        self.register_buffer("z_size", torch.zeros(()))

    @property
    def threshold(self) -> Tensor:
        return self.log_threshold.detach().exp()

    def activation(self) -> Activation:
        return Threshold(self.threshold * (1 - HALF_WINDOW * self.training))

    def activate(self, candidates: Code) -> Code:
        z, log_thresholds = candidates.values.float(), candidates.per_entry(self.log_threshold)
        is_near = (z.detach() / log_thresholds.detach().exp() - 1).abs() < HALF_WINDOW
        self._n_near_a_token = is_near.sum() / candidates.n_tokens
        return replace(candidates, values=_Jump.apply(z, log_thresholds, is_near, self._ranks))

    def observe(self, code: Code, l0: Tensor, step: int) -> Tensor:
        # Where L0 is very sensitive to the level, a step goes only half way, or it would overshoot.
        n_near = self._ranks.all_reduce(self._n_near_a_token, "SUM")
        elasticity = n_near / (2 * HALF_WINDOW) / l0.clamp_min(1e-3)
        gain = (0.5 / elasticity).clamp_max(MAX_LEVEL_GAIN)
        excess = (l0 / self.target_l0).log().clamp(-1, 1)
        self._set(self.log_threshold + gain * excess)
        return -BIAS_GAIN * self.z_size * (1 - elasticity).clamp_min(0) * excess

    def _set(self, log_threshold: Tensor) -> None:
        self.log_threshold.copy_(log_threshold).clamp_(min=(LEAST_THRESHOLD * self.z_size).log())

    def restart(self, features: Tensor) -> None:
        self.log_threshold[features] = self._ranks.all_gather(self.log_threshold).median()

    def start_at(self, threshold: Tensor, z_size: float) -> None:
        """One for all features, or one for each of this rank's."""
        self.z_size.fill_(z_size)
        self._set(threshold.clamp_min(0).log())

    def saved_threshold(self, n_own_features: int) -> Tensor:
        return self.threshold


class _Jump(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, log_threshold: Tensor, is_near: Tensor, ranks: Ranks
    ) -> Tensor:
        ctx.save_for_backward(z, threshold := log_threshold.exp(), is_near)
        ctx.ranks = ranks
        return z * Threshold(threshold).keeps(z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, threshold, is_near = ctx.saved_tensors
        worth = -threshold * grad * is_near
        total, count = ctx.ranks.all_reduce(torch.stack([worth.sum(), is_near.sum()]), "SUM")
        surplus = (worth - total / count.clamp_min(1)) * is_near / (2 * HALF_WINDOW)
        return grad * (z > threshold), surplus, None, None
