"""One layer in training: its optimizer, its learning rate and what is counted along the way."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from sae_lens_transcoders.ops.adam import Adam
from sae_lens_transcoders.ops.ranks import ShardedTensor
from sae_lens_transcoders.ops.statistics import Reconstruction
from sae_lens_transcoders.training.calibration import FINE_TUNING_GAIN
from sae_lens_transcoders.training.constraints import Constraints
from sae_lens_transcoders.training.gradients import gradients_of
from sae_lens_transcoders.training.module import SHARDED, Encoded, TrainingTranscoder
from sae_lens_transcoders.training.revival import revive
from sae_lens_transcoders.training.schedule import RATE_LIMIT, LearningRate, StepShape
from sae_lens_transcoders.training.settings import RunSettings
from sae_lens_transcoders.training.sparsity import PenalisedSparsity

REVIVAL_INTERVAL = 50
_UP_TO_VERSION_4 = {
    "step_shape": {"warm_up_steps": 1, "anneals": False},
    "constraints": {},
}
"""How the runs went whose checkpoints do not say. Their step sizes suit nothing else."""


class Trainer:
    """Adam on the fraction of variance unexplained (FVU) of y, plus any sparsity penalty."""

    def __init__(self, module: TrainingTranscoder, cfg: RunSettings) -> None:
        self.module, self.cfg = module, cfg
        self.n_steps = self.n_revived = 0
        self._weights: dict[str, Tensor] = dict(module.named_parameters())
        self.optimizer = Adam(self._weights.values(), (cfg.adam_beta1, cfg.adam_beta2))
        self._learning_rate = LearningRate(cfg)
        self.step_shape, self.constraints = StepShape(), Constraints()
        counter = torch.zeros(module.cfg.d_sae, dtype=torch.long, device=module.W_enc.device)
        self._idle_steps = counter
        # Counts and tokens of the current sampling window and the one before it.
        self._firing_counts = counter.repeat(2, 1)
        self._window_tokens = [0, 0]
        self._summed_loss = torch.zeros((), device=counter.device)
        self._last: dict[str, Tensor] = {}

    def constrain(self, is_fine_tuning: bool = False) -> None:
        """After calibration. Fine-tuning's features stay what they are, and so are not held."""
        limit = RATE_LIMIT / FINE_TUNING_GAIN if is_fine_tuning else RATE_LIMIT
        self.step_shape = StepShape.for_batch(self.cfg.train_batch_size_tokens, limit)
        self.constraints = Constraints() if is_fine_tuning else Constraints.of(self.module)

    def learn(self, encoded: Encoded, errors: Tensor, y: Tensor) -> None:
        """One update, from the errors (tokens, layers, d) of its own layer and of later ones."""
        module, error = self.module, errors[:, 0]
        gradients, penalty = gradients_of(module, encoded, errors, self.n_steps)
        rate = self._learning_rate.at(self.n_steps) * self.step_shape.at(self.n_steps, self.cfg)
        rates = {weight: rate * module.step_sizes[name] for name, weight in self._weights.items()}
        self.optimizer.step(gradients, rates, self.n_steps)
        step, self.n_steps = self.n_steps, self.n_steps + 1  # at once, in case of an error below
        with torch.no_grad():
            counts = module.ranks.all_gather(encoded.code.firing_counts(), module.cfg.d_sae)
            l0, loss = counts.sum() / len(y), error.square().sum() / len(y)
            if (shift := module.sparsity.observe(encoded.code, l0, step)) is not None:
                module.b_enc.add_(shift)
            self.constraints.restore(module, encoded.code, l0, self.n_steps)
            self._count(counts, len(y), step)
            self._last, self._last_batch = {"losses/mse_loss": loss}, (y, error)
            if penalty is not None:
                self._last["losses/l1_loss"] = module.ranks.all_reduce(penalty.detach(), "SUM")
                loss = loss + self._last["losses/l1_loss"]
            self._last |= {"losses/overall_loss": loss, "metrics/l0": l0}
            self._summed_loss += loss
            if module.cfg.revive_dead_features and self._is_time_to_revive():
                self._revive(encoded, -module.y_spread * error)

    def _is_time_to_revive(self) -> bool:
        """Not in the last tenth of the run, where a new feature has no time to become useful."""
        interval = min(REVIVAL_INTERVAL, self.cfg.dead_feature_window)
        return self.n_steps % interval == 0 and self.n_steps < 0.9 * self.cfg.n_scheduled_steps

    def _count(self, counts: Tensor, n_tokens: int, step: int) -> None:
        if step % self.cfg.feature_sampling_window == 0:
            self._firing_counts[1] = self._firing_counts[0]
            self._firing_counts[0] = 0
            self._window_tokens = [0, self._window_tokens[0]]
        self._firing_counts[0] += counts
        self._window_tokens[0] += n_tokens
        self._idle_steps.add_(1).masked_fill_(counts > 0, 0)

    def _revive(self, encoded: Encoded, missing: Tensor) -> None:
        module, own = self.module, self.module.features
        revived = revive(module, self.dead_features, encoded.u, encoded.code, missing)
        rows = revived[(revived >= own.start) & (revived < own.stop)] - own.start
        for name in self._sharded_names() if len(revived) else ():
            state = self.optimizer.state[self._weights[name]]
            state["exp_avg"][rows] = 0
            # Not zero, with which Adam's first steps would be many times the usual size.
            total = module.ranks.all_reduce(state["exp_avg_sq"].sum(0), "SUM")
            state["exp_avg_sq"][rows] = total / module.cfg.d_sae
        self._idle_steps[revived] = 0
        self.n_revived += len(revived)

    @property
    def dead_features(self) -> Tensor:
        """(d_sae,): silent for `dead_feature_window` steps, or a quarter of the run so far."""
        recent = max(self.n_steps // 4, min(self.n_steps, REVIVAL_INTERVAL), 1)
        return self._idle_steps >= min(self.cfg.dead_feature_window, recent)

    @property
    def firing_rates(self) -> Tensor:
        """(d_sae,): over the last one to two `feature_sampling_window`s."""
        return self._firing_counts.sum(0).cpu() / max(1, sum(self._window_tokens))

    def require_finite(self, weights_too: bool = False) -> None:
        """Waits for the device, so it is not called in every step."""
        weights = self.module.parameters() if weights_too else ()
        if not all(value.detach().sum().isfinite() for value in (self._summed_loss, *weights)):
            raise FloatingPointError(
                f"The loss or a weight is not finite by step {self.n_steps}. Either the learning "
                "rate is too high, or the model's activations overflow."
            )

    def metrics(self) -> dict[str, float]:
        """The last step's metrics, from before its update, under the names that SAELens logs."""
        metrics = {name: float(value) for name, value in self._last.items()}
        if self._last:
            fit, (y, error) = Reconstruction(), self._last_batch
            fit.add(y, y.to(error) + self.module.y_spread * error)
            metrics["metrics/explained_variance"] = fit.variance_explained
            metrics["metrics/explained_variance_release"] = fit.variance_explained_release
            metrics["details/current_learning_rate"] = self._learning_rate.at(self.n_steps - 1)
            metrics["details/step_shape"] = self.step_shape.at(self.n_steps - 1, self.cfg)
        if isinstance(sparsity := self.module.sparsity, PenalisedSparsity):
            metrics["details/l1_coefficient"] = float(sparsity.coefficient(self.n_steps))
        return metrics | {
            "sparsity/dead_features": int(self.dead_features.sum()),
            "sparsity/revived_features": self.n_revived,
            "sparsity/mean_passes_since_fired": float(self._idle_steps.float().mean()),
        }

    def state_dict(self) -> dict[str, Any]:
        weights: dict[str, Any] = self.module.state_dict()
        adam = {name: dict(self.optimizer.state[w]) for name, w in self.module.named_parameters()}
        for holder, key in self._sharded_places(weights, adam):
            holder[key] = ShardedTensor(holder[key], self.module.cfg.d_sae)
        return {
            "weights": weights,
            "step_sizes": self.module.step_sizes,
            "step_shape": asdict(self.step_shape),
            "constraints": asdict(self.constraints),
            "adam": adam,
            "n_steps": self.n_steps,
            "n_revived": self.n_revived,
            "idle_steps": self._idle_steps,
            "firing_counts": self._firing_counts,
            "window_tokens": self._window_tokens,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = _UP_TO_VERSION_4 | state
        for holder, key in self._sharded_places(state["weights"], state["adam"]):
            stored = holder[key]
            holder[key] = (
                stored.local if isinstance(stored, ShardedTensor) else stored[self.module.features]
            )
        self.module.load_state_dict(state["weights"])
        self.module.step_sizes = state["step_sizes"]
        self.step_shape = StepShape(**state["step_shape"])
        self.constraints = Constraints(**state["constraints"])
        for name, weight in self.module.named_parameters():
            self.optimizer.state[weight] = {
                key: moment.to(weight.device, copy=True)
                for key, moment in state["adam"][name].items()
                if key != "step"  # which checkpoints had up to version 3
            }
        self.n_steps, self.n_revived = state["n_steps"], state["n_revived"]
        self._idle_steps.copy_(state["idle_steps"])
        self._firing_counts.copy_(state["firing_counts"])
        self._window_tokens = state["window_tokens"]

    def _sharded_names(self) -> list[str]:
        return [name for name in SHARDED if name in self._weights]

    def _sharded_places(self, weights: Any, adam: Any) -> Iterator[tuple[dict[str, Any], str]]:
        for name in self._sharded_names():
            yield weights, name
            yield from ((adam[name], key) for key in adam[name] if key != "step")
