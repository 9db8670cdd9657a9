"""The training step of one transcoder."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from sae_lens.training.optim import get_lr_scheduler
from torch import Tensor

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.pages import spare_pages
from sae_lens_transcoders.ops.ranks import ShardedTensor
from sae_lens_transcoders.ops.statistics import Reconstruction
from sae_lens_transcoders.ops.twins import repeats_any, repeats_earlier, sketch
from sae_lens_transcoders.training.module import TrainingTranscoder
from sae_lens_transcoders.training.settings import RunSettings
from sae_lens_transcoders.training.sparsity import PenalisedSparsity

SETTLING_STEPS = 32
"""Step sizes shrink as 1 / sqrt(1 + step / this), so that one rate suits short and long runs."""
REVIVAL_INTERVAL = 50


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


class Trainer:
    """Adam on the fraction of variance unexplained (FVU) of y, plus any sparsity penalty."""

    def __init__(self, module: TrainingTranscoder, cfg: RunSettings) -> None:
        self.module, self.cfg = module, cfg
        self.n_steps = self.n_revived = 0
        self.optimizer = torch.optim.Adam(
            [{"params": [weight], "name": name} for name, weight in module.named_parameters()],
            betas=(cfg.adam_beta1, cfg.adam_beta2),
            eps=1e-15,  # a rare feature's gradient is far below the usual 1e-8
            fused=True,
        )
        self.spare_pages = spare_pages()
        self._learning_rate = LearningRate(cfg)
        self._product_dtype = torch.bfloat16 if cfg.autocast else torch.float32
        counter = torch.zeros(module.cfg.d_sae, dtype=torch.long, device=module.W_enc.device)
        self._idle_steps = counter
        # Counts and tokens of the current sampling window and the one before it.
        self._firing_counts = counter.repeat(2, 1)
        self._window_tokens = [0, 0]
        self._summed_loss = torch.zeros((), device=counter.device)
        self._last: dict[str, Tensor] = {}

    def step(self, x: Tensor, y: Tensor) -> None:
        """One update on x and y (tokens, d), which are the same on all ranks."""
        module = self.module
        u, y = module.standardise(x, self._product_dtype), y.to(module.b_dec)
        prediction, code = module(u, self._product_dtype)
        losses = {"mse_loss": F.mse_loss(prediction, y, reduction="sum") / module.y_spread**2}
        penalty = module.sparsity.penalty(code, module.W_dec, module.y_spread, self.n_steps)
        if penalty is not None:
            losses["l1_loss"] = module.ranks.all_reduce_sum(penalty)
        loss = torch.stack(list(losses.values())).sum() / len(x)
        loss.backward()
        self._update()
        step, self.n_steps = self.n_steps, self.n_steps + 1  # at once, in case of an error below
        with torch.no_grad():
            counts = module.ranks.all_gather(code.firing_counts(), module.cfg.d_sae)
            l0 = counts.sum() / len(x)
            module.sparsity.observe(code, l0, step)
            self._count(counts, len(x), step)
            self._summed_loss += loss
            self._last = {f"losses/{name}": value / len(x) for name, value in losses.items()}
            self._last |= {"losses/overall_loss": loss.detach(), "metrics/l0": l0}
            self._last_batch = y, prediction.detach()
            if module.cfg.revive_dead_features and self._is_time_to_revive():
                self._revive(u, y - prediction, code)

    def _is_time_to_revive(self) -> bool:
        """Not in the last tenth of the run, where a new feature has no time to become useful."""
        interval = min(REVIVAL_INTERVAL, self.cfg.dead_feature_window)
        return self.n_steps % interval == 0 and self.n_steps < 0.9 * self.cfg.n_scheduled_steps

    def _update(self) -> None:
        rate = self._learning_rate.at(self.n_steps) / math.sqrt(1 + self.n_steps / SETTLING_STEPS)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * self.module.step_sizes[group["name"]]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _count(self, counts: Tensor, n_tokens: int, step: int) -> None:
        if step % self.cfg.feature_sampling_window == 0:
            self._firing_counts[1] = self._firing_counts[0]
            self._firing_counts[0] = 0
            self._window_tokens = [0, self._window_tokens[0]]
        self._firing_counts[0] += counts
        self._window_tokens[0] += n_tokens
        self._idle_steps.add_(1).masked_fill_(counts > 0, 0)

    def _revive(self, u: Tensor, error: Tensor, code: Code) -> None:
        """Resample each dead feature from one of the tokens with the largest error.

        Its encoder row points at that token, and its bias makes it fire about as often as other
        features do. Its decoder row is a quarter of the least-squares fit to the error on the
        tokens where it then fires.
        """
        module, ranks = self.module, self.module.ranks
        all_dead = self.dead_features.nonzero()[: len(u) // 4, 0]
        if not len(all_dead) or not len(
            active := ranks.all_gather(code.values[code.values > 0].float())
        ):
            return
        worst = error.norm(dim=1).argsort(descending=True, stable=True)
        worst = worst[~repeats_earlier(sketch(error[worst]))][: len(all_dead)]
        all_dead = all_dead[: len(worst)]
        is_own = (all_dead >= module.features.start) & (all_dead < module.features.stop)
        dead = all_dead[is_own] - module.features.start
        tokens = worst[is_own]
        usual_norm = ranks.all_gather(module.W_enc.norm(dim=1)).median()
        rows = F.normalize(u[tokens] - u.mean(0), dim=1) * usual_norm
        n_firings = min(len(u), max(2, len(active) // module.cfg.d_sae))
        strongest, where = (rows @ u.T).topk(n_firings)
        bias = active.kthvalue(1 + len(active) // 10).values - strongest[:, -1]
        acts = strongest + bias[:, None]
        fit = F.embedding_bag(where, error, per_sample_weights=acts, mode="sum")
        # A feature that would duplicate another stays dead until the next revival.
        sketches = ranks.all_gather(sketch(fit))
        is_copy = ranks.all_reduce(repeats_any(sketches, module.W_dec), "MAX")
        is_new = ~(is_copy | repeats_earlier(sketches))
        all_dead, dead, new = all_dead[is_new], dead[is_new[is_own]], is_new[is_own]
        module.W_enc[dead], module.b_enc[dead] = rows[new], bias[new]
        module.W_dec[dead] = (0.25 * fit / acts.square().sum(1, keepdim=True))[new]
        for weight in (module.W_enc, module.b_enc, module.W_dec):
            state = self.optimizer.state[weight]
            state["exp_avg"][dead] = 0
            # Not zero, with which Adam's first steps would be many times the usual size.
            state["exp_avg_sq"][dead] = (
                ranks.all_reduce_sum(state["exp_avg_sq"].sum(0)) / module.cfg.d_sae
            )
        self._idle_steps[all_dead] = 0
        self.n_revived += len(all_dead)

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
            fit = Reconstruction()
            fit.add(*self._last_batch)
            metrics["metrics/explained_variance"] = fit.variance_explained
            metrics["metrics/explained_variance_release"] = fit.variance_explained_release
            metrics["details/current_learning_rate"] = self._learning_rate.at(self.n_steps - 1)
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
            "adam": adam,
            "n_steps": self.n_steps,
            "n_revived": self.n_revived,
            "idle_steps": self._idle_steps,
            "firing_counts": self._firing_counts,
            "window_tokens": self._window_tokens,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for holder, key in self._sharded_places(state["weights"], state["adam"]):
            stored = holder[key]
            holder[key] = (
                stored.local if isinstance(stored, ShardedTensor) else stored[self.module.features]
            )
        self.module.load_state_dict(state["weights"])
        self.module.step_sizes = state["step_sizes"]
        for name, weight in self.module.named_parameters():
            moments = state["adam"][name].items()
            self.optimizer.state[weight] = {k: v.to(weight.device, copy=True) for k, v in moments}
        self.n_steps, self.n_revived = state["n_steps"], state["n_revived"]
        self._idle_steps.copy_(state["idle_steps"])
        self._firing_counts.copy_(state["firing_counts"])
        self._window_tokens = state["window_tokens"]

    def _sharded_places(self, weights: Any, adam: Any) -> Iterator[tuple[dict[str, Any], str]]:
        for name in self.module.SHARDED:
            yield weights, name
            yield from ((adam[name], key) for key in adam[name] if key != "step")
