"""Set a transcoder's starting point, and the size of its steps, from the first tokens of the run.

By default each feature starts as one real token: its encoder row comes from that token's x, and
its decoder row from that token's y. No two start alike. Step sizes are relative to these initial
weights, so that one learning rate suits any model, layer and width. All ranks see all tokens, and
each keeps its own features.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.ops.code import Code, SparseCode, encode
from sae_lens_transcoders.ops.select import Threshold, TopK
from sae_lens_transcoders.ops.twins import repeats_earlier, sketch
from sae_lens_transcoders.training.constraints import rescale_writes
from sae_lens_transcoders.training.jump_relu import JumpReLUSparsity
from sae_lens_transcoders.training.module import TrainingTranscoder
from sae_lens_transcoders.training.sparsity import BatchTopKSparsity
from sae_lens_transcoders.transcoders.classes import CrossLayer

WHITENING_POWER = 0.4
"""0.5 would whiten fully, and give directions of pure noise the same weight as any other."""
_OTHER_GAINS = {"b_dec": 90, "W_skip": 1000, "later.gains": 900, "sparsity.log_threshold": 600}
STEP_GAINS = {"W_enc": 2800, "b_enc": 2800, "W_dec": 4500, "later.W_dec": 3000} | _OTHER_GAINS
HELD_STEP_GAINS = {"W_enc": 5500, "b_enc": 7000, "W_dec": 3000, "later.W_dec": 2000} | _OTHER_GAINS
"""With the writes' lengths held, decoder rows only turn, and the encoder learns their strengths."""
FINE_TUNING_GAIN = 0.025
BLENDED_TOKENS = 2
FULL_GAIN_WIDTH = 1024
"""Adam moves all of a row's entries at once, so in a wider model the same gain overshoots."""


class Calibration:
    """Call `add` on batches until `has_enough` is true, then `finish` on one more batch."""

    def __init__(
        self, module: TrainingTranscoder, n_tokens: int, seed: int, start: Transcoder | None
    ) -> None:
        self._module, self._start = module, start
        self._seed, self._generator = seed, torch.Generator().manual_seed(seed)
        self._draws_features = module.whitening is not None
        self._wanted = max(n_tokens, module.cfg.d_sae if self._draws_features else 0)
        self._n = 0
        d = module.cfg.d_in
        self._sums = {name: torch.zeros(d, dtype=torch.float64) for name in ("x", "y", "y2")}
        self._products = {name: torch.zeros(d, d, dtype=torch.float64) for name in ("xx", "xy")}

    @property
    def has_enough(self) -> bool:
        return self._n >= self._wanted

    @torch.no_grad()
    def add(self, x: Tensor, y: Tensor) -> None:
        module = self._module
        x, y = x.to(module.W_enc), y.to(module.W_enc)
        if not (x.isfinite().all() and y.isfinite().all()):
            raise FloatingPointError("The model's activations are not finite. Is it in float16?")
        if not self._n:  # centre on the first batch's mean, so that a large mean costs no digits
            self._origin = x.mean(0), y.mean(0)
        dx, dy = x - self._origin[0], y - self._origin[1]
        for name, value in {"x": dx, "y": dy, "y2": dy.square()}.items():
            self._sums[name] += value.sum(0).cpu()
        if self._draws_features:
            self._products["xx"] += (dx.T @ dx).cpu()
            if module.W_skip is not None:
                self._products["xy"] += (dx.T @ dy).cpu()
            for rows, drawn in ((module.W_enc, x), (module.W_dec, y)):
                own, theirs = _overlap(module.features, self._n, len(drawn))
                rows[own] = drawn[theirs]
        self._n += len(x)

    @torch.no_grad()
    def finish(self, x: Tensor, y: Tensor) -> None:
        module = self._module
        dx, dy, y2 = (total / self._n for total in self._sums.values())
        module.y_spread.copy_((y2 - dy.square()).sum().sqrt())
        if not module.y_spread > 0:
            raise ValueError("The MLP's output is the same on all calibration tokens.")
        if self._start is not None or module.cfg.init != "none":
            module.x_mean.copy_(self._origin[0].cpu() + dx)
            module.b_dec.copy_(self._origin[1].cpu() + dy)
        if self._start is not None:
            _adopt(module, self._start)
        elif self._draws_features:
            self._tell_copies_apart(x.to(module.W_enc), y.to(module.W_enc))
            self._whiten_and_draw(dx, dy)
        else:
            for own, noise in self._noise(self._generator):
                module.W_enc[own] = F.normalize(noise, dim=1)
        u = module.standardise(x)
        if is_drawn := self._start is None and self._draws_features:
            _fit_scales(module, u[:1024], y[:1024].to(u))
        elif isinstance(module.sparsity, JumpReLUSparsity):
            _start_jump_relu(module, module.sparsity, u, self._start)
        gains = HELD_STEP_GAINS if is_drawn and module.sparsity.keeps_largest else STEP_GAINS
        _set_step_sizes(module, u, gains, 1.0 if self._start is None else FINE_TUNING_GAIN)

    def _tell_copies_apart(self, x: Tensor, y: Tensor) -> None:
        """Similar tokens would give duplicate features, so blend each duplicate with others."""
        module, seeded = self._module, torch.Generator().manual_seed(self._seed + 1)
        sketches = module.ranks.all_gather(sketch(module.W_dec, module.b_dec), module.cfg.d_sae)
        is_copy = repeats_earlier(sketches)[module.features]
        shape = module.cfg.d_sae, BLENDED_TOKENS
        tokens = torch.randint(len(x), shape, generator=seeded)[module.features].to(x.device)
        weights = F.normalize(torch.randn(shape, generator=seeded)[module.features].to(x), dim=1)
        for own, noise in self._noise(seeded):
            copies = own.start + is_copy[own].nonzero()[:, 0]
            for rows, batch, mean in (
                (module.W_enc, x, module.x_mean),
                (module.W_dec, y, module.b_dec),
            ):
                others = (weights[copies, :, None] * (batch[tokens[copies]] - mean)).sum(1)
                rows[copies] = mean + (rows[copies] - mean + others) / 2**0.5
            # A corpus may have too few different tokens for all the blends to differ.
            norms = (module.W_dec[copies] - module.b_dec).norm(dim=1, keepdim=True)
            module.W_dec[copies] += 0.25 * norms * F.normalize(noise[is_copy[own]], dim=1)

    def _whiten_and_draw(self, dx: Tensor, dy: Tensor) -> None:
        module = self._module
        assert module.whitening is not None
        device = module.W_enc.device if module.W_enc.is_cuda else "cpu"  # MPS has no float64
        covariance = (self._products["xx"] / self._n - dx.outer(dx)).to(device)
        variances, directions = torch.linalg.eigh(covariance)
        damped = variances.clamp_min(0) + 0.01 * variances.mean()
        gains = damped**-WHITENING_POWER
        gains /= (variances * gains.square()).mean().sqrt()
        module.whitening.copy_(directions * gains @ directions.T)
        if module.W_skip is not None:  # ridge regression of y on u
            cross = (self._products["xy"] / self._n - dx.outer(dy)).to(device)
            module.W_skip.copy_(cross.T @ (directions / (damped * gains) @ directions.T))
        for own, noise in self._noise(self._generator):
            u = module.standardise(module.W_enc[own])
            module.W_dec[own] -= module.formula(exact=True).bias_and_skip(u)
            # The noise tells apart features that were drawn from equal tokens.
            module.W_enc[own] = F.normalize(u + 0.1 * noise, dim=1)

    def _noise(self, generator: torch.Generator) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of this rank's rows, with noise that does not depend on the number of ranks."""
        module = self._module
        for first in range(0, module.features.stop, 4096):
            shape = min(4096, module.cfg.d_sae - first), module.cfg.d_in
            own, theirs = _overlap(module.features, first, shape[0])
            yield own, torch.randn(shape, generator=generator)[theirs].to(module.W_enc)


def _overlap(features: slice, first: int, n_rows: int) -> tuple[slice, slice]:
    """Where a rank's `features` overlap the block of `n_rows` features that starts at `first`.

    Returns the overlap twice: as a slice of the rank's rows, and as a slice of the block.
    """
    start = max(features.start, first)
    stop = max(start, min(features.stop, first + n_rows))
    return slice(start - features.start, stop - features.start), slice(start - first, stop - first)


def _adopt(module: TrainingTranscoder, start: Transcoder) -> None:
    """Copy the weights of the transcoder to fine-tune, shifting its biases for a centred input."""
    module.W_enc.copy_(start.W_enc.T[module.features])
    module.W_dec.copy_(start.W_dec[module.features])
    module.b_enc.copy_(start.b_enc[module.features]).addmv_(module.W_enc, module.x_mean)
    module.b_dec.copy_(start.b_dec)
    if module.W_skip is not None and hasattr(start, "W_skip"):
        module.b_dec.addmv_(module.W_skip.copy_(start.W_skip), module.x_mean)
    if isinstance(module.sparsity, BatchTopKSparsity):
        module.sparsity.threshold.copy_(start.threshold[0])


@torch.no_grad()
def link_layers(modules: Sequence[TrainingTranscoder], starts: Sequence[Any]) -> None:
    """Once a transcoder's layers are calibrated. Later decoders start at zero, or as given."""
    spreads = torch.stack([module.y_spread for module in modules])
    for place, (module, start) in enumerate(zip(modules, starts, strict=True)):
        if module.later is None:
            continue
        module.later.spread_ratios.copy_(spreads[place + 1 :] / spreads[place])
        # The steps of all the layers that write to one output add up.
        module.step_sizes["later.W_dec"] /= (len(modules) - 1) ** 0.5
        if isinstance(start, CrossLayer):
            module.later.adopt(start, module.features)


def _kth_largest(module: TrainingTranscoder, u: Tensor) -> Tensor:
    """The median over tokens of the pre-activation that would be the last to pass."""
    rule = TopK(module.sparsity.starting_l0, ranks=module.ranks)
    code = encode(u, module.W_enc, module.b_enc, rule)
    assert isinstance(code, SparseCode)
    least = u.new_full((len(u),), torch.inf)
    least.scatter_reduce_(0, code.pattern.rows, code.values, "amin")
    return module.ranks.all_reduce(least, "MIN").median()


def _start_jump_relu(
    module: TrainingTranscoder, sparsity: JumpReLUSparsity, u: Tensor, start: Transcoder | None
) -> Code:
    """Thresholds start as given, or all at the level that meets the target. Gives the code."""
    threshold = _kth_largest(module, u) if start is None else start.threshold[module.features]
    sparsity.start_at(threshold, _z_size(module, u))
    code = encode(u, module.W_enc, module.b_enc, Threshold(sparsity.threshold))
    if not sparsity.target_l0:
        n_active = module.ranks.all_reduce(code.firing_counts().sum(), "SUM")
        sparsity.target_l0.copy_(n_active.clamp_min(1) / len(u))
    return code


def _fit_scales(module: TrainingTranscoder, u: Tensor, y: Tensor) -> None:
    """Make the code as sparse as it is to be, and scale the decoder by least squares."""
    sparsity, formula = module.sparsity, module.formula(exact=True)
    if isinstance(sparsity, JumpReLUSparsity):
        code = _start_jump_relu(module, sparsity, u, None)
    else:
        module.b_enc.sub_(_kth_largest(module, u))
        if sparsity.keeps_largest:  # move the length of each write into its activation
            factors = rescale_writes(module, float(module.y_spread))
            module.W_enc.div_(factors[:, None])
            module.b_enc.div_(factors)
        code = formula.encode(u)
    written = module.ranks.all_reduce(code.decode(module.W_dec), "SUM")
    wanted = y - formula.bias_and_skip(u)
    # The lower bound keeps the features alive when the best scale would be near zero.
    scale = (written * wanted).sum() / written.square().sum()
    module.W_dec.mul_(scale.maximum(0.1 * wanted.norm() / written.norm()).nan_to_num(0, 0, 0))


def _set_step_sizes(
    module: TrainingTranscoder, u: Tensor, gains: dict[str, int], gain: float
) -> None:
    d = module.cfg.d_in
    gain *= min(1.0, FULL_GAIN_WIDTH / d) ** 0.5
    y_size = float(module.y_spread) / d**0.5
    u_size = _size(u.norm(dim=1), d)
    encoder_size, decoder_size = (_row_size(module, W) for W in (module.W_enc, module.W_dec))
    z_size = _z_size(module, u)
    sizes = {
        "W_enc": encoder_size,
        "b_enc": z_size,
        "W_dec": decoder_size or y_size / (3 * z_size * module.sparsity.starting_l0),
        "b_dec": y_size,
        "W_skip": y_size / (u_size * d**0.5),
        "later.gains": 1.0,
        "sparsity.log_threshold": 1.0,
    }
    sizes["later.W_dec"] = sizes["W_dec"]
    module.step_sizes = {name: gain * gains[name] * sizes[name] for name in module.step_sizes}


def _z_size(module: TrainingTranscoder, u: Tensor) -> float:
    """A typical pre-activation."""
    d = module.cfg.d_in
    return _row_size(module, module.W_enc) * _size(u.norm(dim=1), d) * d**0.5


def _row_size(module: TrainingTranscoder, rows: Tensor) -> float:
    return _size(module.ranks.all_gather(rows.norm(dim=1)), rows.shape[1])


def _size(row_norms: Tensor, width: int) -> float:
    """The root mean square of a matrix's entries."""
    return float(row_norms.square().mean().sqrt()) / width**0.5
