"""What sets the architectures apart in training: activation, penalty and saved form."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.ranks import Ranks
from sae_lens_transcoders.ops.screening import ScreenedTopK
from sae_lens_transcoders.ops.select import Activation, BatchTopK, Threshold, TopK
from sae_lens_transcoders.training.config import (
    ReLUTrainingTranscoderConfig,
)

DEFAULT_L1_COEFFICIENT = 0.1


def bias_lift(code: Code, l0: Tensor, wanted: float, ranks: Ranks) -> Tensor:
    """What to add to all encoder biases, to bring too low an L0 up to `wanted`."""
    # Pre-activations have a roughly exponential tail, whose scale is the mean activation.
    l0 = l0.clamp_min(1 / code.n_tokens)
    mean = ranks.all_reduce(code.values.sum(dtype=torch.float32), "SUM") / (l0 * code.n_tokens)
    return mean * (wanted / l0).log().clamp(0, 1)


class Sparsity(nn.Module):
    """How an architecture keeps its code sparse. Its buffers are part of a checkpoint."""

    starting_l0: int
    keeps_largest = False
    """Whether features compete for a place in the code, instead of each passing a threshold."""
    rectified_k: int | None = None
    """k, if the code is the top k after ReLU, and so may fall short of it."""

    def activation(self) -> Activation:
        """In training, it may keep more than `activate` then does."""
        raise NotImplementedError

    def activate(self, candidates: Code) -> Code:
        return candidates

    def observe(self, code: Code, l0: Tensor, step: int) -> Tensor | None:
        """After each step, update what gradients do not train. May give a shift for b_enc."""
        return None

    def restart(self, features: Tensor) -> None:
        """These features of this rank have been revived."""

    def saved_threshold(self, n_own_features: int) -> Tensor | None:
        return None

    def tuned_settings(self) -> dict[str, float]:
        """Saved in place of the configured ones, for fine-tuning to start from."""
        return {}

    def complaint(self, l0: float) -> str | None:
        """What the user should know about a run that ends at this L0."""
        return None if l0 else "has no feature that still fires. Try a lower lr."


class TopKSparsity(Sparsity):
    keeps_largest = True

    def __init__(self, k: int, signed: bool, ranks: Ranks, screens: bool) -> None:
        super().__init__()
        self._rule = ScreenedTopK if screens else TopK
        self.k = self.starting_l0 = k
        self.signed, self._ranks = signed, ranks
        self.rectified_k = None if signed else k

    def activation(self) -> Activation:
        return self._rule(self.k, self.signed, self._ranks)


class BatchTopKSparsity(Sparsity):
    """Outside training, a running mean of each batch's smallest kept value is the threshold."""

    keeps_largest = True
    threshold: Tensor

    def __init__(self, k: int, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self.k = self.starting_l0 = self.rectified_k = k
        self.register_buffer("threshold", torch.zeros(()))

    def activation(self) -> Activation:
        return BatchTopK(self.k, self._ranks) if self.training else Threshold(self.threshold)

    def observe(self, code: Code, l0: Tensor, step: int) -> None:
        least = self._ranks.all_reduce(F.pad(code.values, (0, 1), value=torch.inf).min(), "MIN")
        if least < torch.inf:
            # The threshold drifts fast early on, so the mean looks back over 2% of the steps.
            self.threshold.lerp_(least, max(0.01, 1 / (1 + step / 50)))

    def saved_threshold(self, n_own_features: int) -> Tensor:
        return self.threshold.expand(n_own_features)


class PenalisedSparsity(Sparsity):
    """ReLU. With a target L0, a proportional-integral controller scales the penalty's weight.

    Large steps alone can hold L0 below the target. If easing the penalty fails, biases are lifted.
    """

    TANH_STEEPNESS = 8.0
    LIFT_BELOW_LOG_WEIGHT = -3.0
    """A twentieth of the weight. Lifting biases against a larger penalty would cost accuracy."""
    error: Tensor
    """The controller's: the log of L0 over its target."""
    summed_error: Tensor

    def __init__(self, cfg: ReLUTrainingTranscoderConfig, ranks: Ranks) -> None:
        super().__init__()
        self.cfg, self._ranks = cfg, ranks
        self._weight = cfg.l1_coefficient or DEFAULT_L1_COEFFICIENT
        self.starting_l0 = math.ceil(cfg.target_l0 or min(64, cfg.d_sae / 4))
        self.register_buffer("error", torch.zeros(()))
        self.register_buffer("summed_error", torch.zeros(()))

    def activation(self) -> Activation:
        return Threshold()

    def coefficient(self, step: int) -> Tensor:
        warmed_up = min(1.0, (step + 1) / max(1, self.cfg.l1_warm_up_steps or 0))
        return self._weight * warmed_up * (self.error + self.summed_error).exp()

    def tuned_settings(self) -> dict[str, float]:
        return {"l1_coefficient": self._weight * math.exp(self.summed_error)}

    def complaint(self, l0: float) -> str | None:
        if l0 and self._is_lifting:
            return "needed its biases lifted for so high a target_l0. A lower one may fit better."
        return super().complaint(l0)

    @property
    def _is_lifting(self) -> Tensor:
        return self.summed_error < self.LIFT_BELOW_LOG_WEIGHT

    def penalty(self, code: Code, write_norms: Tensor, step: int) -> Tensor:
        """Summed over tokens, and over this rank's features."""
        strengths = code.values * code.per_entry(write_norms)
        if self.cfg.penalty == "tanh":
            strengths = (self.TANH_STEEPNESS * strengths).tanh() / self.TANH_STEEPNESS
        return self.coefficient(step) * strengths.sum()

    def observe(self, code: Code, l0: Tensor, step: int) -> Tensor | None:
        if (target := self.cfg.target_l0) is None:
            return None
        if step >= (self.cfg.l1_warm_up_steps or 0):
            self.error.copy_((l0 / target).log().clamp(-1, 1))
            self.summed_error.add_(self.error, alpha=0.05).clamp_(-10, 10)
        lift = bias_lift(code, l0, target, self._ranks) / 2  # half way, so as not to overshoot
        return lift * self._is_lifting
