"""A transcoder as it is trained, on a centred and partly whitened input.

The encoder reads u = (x - x_mean) M, where M partly whitens x. That makes the problem well
conditioned, and `export` folds it back, so that saved weights read the plain x.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from sae_lens import Transcoder
from sae_lens.util import str_to_dtype
from torch import Tensor, nn

from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble
from sae_lens_transcoders.ops.adam import FactoredGradient, Gradient
from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.training.config import (
    BatchTopKTrainingTranscoderConfig,
    JumpReLUTrainingTranscoderConfig,
    ReLUTrainingTranscoderConfig,
    TopKTrainingTranscoderConfig,
    TrainingTranscoderConfig,
)
from sae_lens_transcoders.training.jump_relu import JumpReLUSparsity
from sae_lens_transcoders.training.later_decoders import LaterDecoders
from sae_lens_transcoders.training.sparsity import (
    BatchTopKSparsity,
    PenalisedSparsity,
    Sparsity,
    TopKSparsity,
)
from sae_lens_transcoders.transcoders.formula import Formula

SHARDED = ("W_enc", "b_enc", "W_dec", "later.W_dec", "later.gains", "sparsity.log_threshold")
"""The weights with one row for each feature."""


class Encoded(NamedTuple):
    """A batch on its way through one layer. Autograd leads from `candidates` to the others."""

    u: Tensor
    candidates: Code
    code: Code
    written: list[Code]
    """What multiplies each of `decoders`, to give writes in units of y's spread."""


class TrainingTranscoder(nn.Module):
    """One layer, always in float32. `W_enc` is (features, d): a feature is a row.

    Each rank holds only its own `features`' rows of the `SHARDED` weights. The other weights are
    replicated, and stay equal on all ranks because all compute the same gradient for them.
    """

    x_mean: Tensor
    whitening: Tensor | None
    y_spread: Tensor
    """The square root of y's total variance over all channels. The loss is relative to it."""

    def __init__(
        self,
        cfg: TrainingTranscoderConfig,
        whiten: bool,
        device: str = "cpu",
        ranks: Ranks = ALONE,
        n_later: int = 0,
        autocast: bool = False,
    ) -> None:
        super().__init__()
        self.cfg, self.ranks, self.features = cfg, ranks, ranks.share(cfg.d_sae)
        self.product_dtype = torch.bfloat16 if autocast else torch.float32
        d, d_sae = cfg.d_in, self.features.stop - self.features.start
        with torch.device(device):
            self.W_enc = nn.Parameter(torch.zeros(d_sae, d))
            self.b_enc = nn.Parameter(torch.zeros(d_sae))
            self.W_dec = nn.Parameter(torch.zeros(d_sae, d))
            is_tied = bool(cfg.tied_decoders)
            self.later = LaterDecoders(d_sae, n_later, d, is_tied) if n_later else None
            self.b_dec = nn.Parameter(torch.zeros(d))
            self.W_skip = nn.Parameter(torch.zeros(d, d)) if cfg.skip_connection else None
            self.sparsity = _sparsity(cfg, d_sae, ranks)
            self.register_buffer("x_mean", torch.zeros(d))
            self.register_buffer("whitening", torch.eye(d) if whiten else None)
            self.register_buffer("y_spread", torch.ones(()))
        self.step_sizes = dict.fromkeys(dict(self.named_parameters()), 1.0)
        """What the learning rate is multiplied by, for each parameter."""

    @property
    def decoders(self) -> list[Tensor]:
        """For its own layer, and then any for the later ones."""
        return [self.W_dec] if self.later is None else [self.W_dec, self.later.W_dec]

    def standardise(self, x: Tensor, product_dtype: torch.dtype = torch.float32) -> Tensor:
        """u (tokens, d)"""
        u = x.to(self.x_mean.device) - self.x_mean
        if self.whitening is None:
            return u.float()
        return linear(u.to(product_dtype), self.whitening.to(product_dtype).T).float()

    def formula(self, exact: bool = False) -> Formula:
        """Within its own layer. It reads u, not x. `exact` turns autocast off."""
        weights = self.W_enc, self.b_enc, self.W_dec, self.b_dec, self.W_skip
        return Formula(*weights, self.sparsity.activation(), None if exact else self.product_dtype)

    def encode(self, x: Tensor) -> Encoded:
        with torch.no_grad():
            candidates = self.formula().encode(u := self.standardise(x, self.product_dtype))
        candidates.values.requires_grad_()
        code = self.sparsity.activate(candidates)
        scaled = replace(code, values=code.values / self.y_spread)
        written = [scaled] if self.later is None else [scaled, self.later.code_for(scaled)]
        return Encoded(u, candidates, code, written)

    def feature_writes(self, encoded: Encoded) -> list[Tensor]:
        """(tokens, layers, d) for each of `decoders`: from this rank's features alone."""
        pairs = zip(encoded.written, self.decoders, strict=True)
        return [code.decode(W).view(len(encoded.u), -1, self.cfg.d_in) for code, W in pairs]

    def backward(
        self, encoded: Encoded, errors: Tensor, step: int
    ) -> tuple[dict[Tensor, Gradient], Tensor | None]:
        """Each weight's gradient, and this rank's part of the penalty, both as means over tokens.

        `errors` (tokens, layers, d) are those of its own layer and of the later ones, in units of
        their spreads. Autograd sees only what is as small as the code.
        """
        (u, candidates, code, written), norms = encoded, dict[Tensor, Tensor]()
        at_writes = [
            (own * (2 / len(u))).reshape(-1, W.shape[1])
            for own, W in zip(errors.tensor_split([1], dim=1), self.decoders, strict=False)
        ]
        products = list(zip(self.decoders, written, at_writes, strict=True))
        with torch.no_grad():
            seeds = [own.slopes(gradient, W) for W, own, gradient in products]
        ends = [own.values for own in written]
        if (
            penalty := self.sparsity.penalty(code, partial(self._write_norms, norms), step)
        ) is not None:
            ends.append(penalty := penalty / len(u))
            seeds.append(torch.ones_like(penalty))
        gains = [] if self.later is None or self.later.gains is None else [self.later.gains]
        small: list[Tensor] = [*gains, *self.sparsity.parameters()]
        starts = [candidates.values, *small, *norms.values()]
        slopes = dict(zip(starts, torch.autograd.grad(ends, starts, seeds), strict=True))
        with torch.no_grad():
            at_z = replace(candidates, values=slopes[candidates.values] * (candidates.values != 0))
            gradients = self._input_gradients(u, at_z, at_writes[0])
            decays = {W: slopes[own] / own.clamp_min(1e-30) for W, own in norms.items()}
        for W, own, gradient in products:
            gradients[W] = FactoredGradient(own, gradient, decays.get(W))
        return gradients | {weight: slopes[weight] for weight in small}, penalty

    def _input_gradients(self, u: Tensor, at_z: Code, at_y: Tensor) -> dict[Tensor, Gradient]:
        """Of the weights that read u, and of the biases."""
        gradients: dict[Tensor, Gradient] = {
            self.W_enc: FactoredGradient(at_z, u),
            self.b_enc: at_z.feature_sums(at_z.values),
            self.b_dec: at_y.sum(0) / self.y_spread,
        }
        if self.W_skip is not None:
            product = linear(at_y.T.to(self.product_dtype), u.T.to(self.product_dtype))
            gradients[self.W_skip] = product.float() / self.y_spread
        return gradients

    def _write_norms(self, leaves: dict[Tensor, Tensor]) -> Tensor:
        """Autograd stops at the norms of each decoder's rows, which are put in `leaves`."""
        leaves |= {W: W.detach().norm(dim=1).requires_grad_() for W in self.decoders}
        norms = leaves[self.W_dec]
        if self.later is not None:
            later = self.later.write_norms(leaves[self.later.W_dec])
            norms = torch.stack([norms, later]).norm(dim=0)
        return norms / self.y_spread

    @torch.no_grad()
    def export(self, metadata: dict[str, Any]) -> Transcoder:
        """A copy on the CPU that reads the plain x.

        Only the first rank's has weights; the others' is on the meta device.
        """
        device = "cpu" if self.ranks.is_first else "meta"
        d, d_sae, dtype = self.cfg.d_in, self.cfg.d_sae, str_to_dtype(self.cfg.dtype)
        empty = partial(torch.empty, dtype=dtype, device=device)
        weights = {"W_enc": empty(d, d_sae)}
        W_enc, shift = self._fold(self.W_enc, dtype)
        self.ranks.collect(W_enc, weights["W_enc"].T)
        del W_enc
        for name, rows in self._saved_rows(self.b_enc - shift).items():
            weights[name] = empty(d_sae, *rows.shape[1:])
            self.ranks.collect(rows, weights[name])
        others: dict[str, Tensor] = {"b_dec": self.b_dec}
        if self.W_skip is not None:
            W_skip, shift = self._fold(self.W_skip, dtype)
            others = {"W_skip": W_skip, "b_dec": self.b_dec - shift}
        weights |= {name: empty(weight.shape).copy_(weight) for name, weight in others.items()}
        rule = self.sparsity.activation()
        top_k = (rule.k, rule.signed) if isinstance(rule, TopK) else (0, False)
        stored = StoredTranscoder(
            weights | {"W_enc": weights["W_enc"].T}, metadata, *top_k, self.cfg.dtype
        )
        return assemble(stored.config() | {"device": device}, weights)

    def _saved_rows(self, b_enc: Tensor) -> dict[str, Tensor]:
        """This rank's part of the saved weights that have a row for each feature, W_enc aside."""
        rows = {"b_enc": b_enc, "W_dec": self.W_dec}
        if (threshold := self.sparsity.saved_threshold(len(b_enc))) is not None:
            rows["threshold"] = threshold
        return rows if self.later is None else rows | self.later.saved_weights()

    def _fold(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`rows` with the whitening folded in, and their product with `x_mean`, for the bias."""
        folded = (rows if self.whitening is None else rows @ self.whitening.T).to(dtype)
        # Use the rounded rows, so that the bias cancels their rounding error at the mean of x.
        return folded, torch.cat([part.float() @ self.x_mean for part in folded.split(8192)])


def _sparsity(cfg: TrainingTranscoderConfig, n_own_features: int, ranks: Ranks) -> Sparsity:
    """`cfg` must be completed."""
    if isinstance(cfg, ReLUTrainingTranscoderConfig):
        return PenalisedSparsity(cfg)
    if isinstance(cfg, JumpReLUTrainingTranscoderConfig):
        return JumpReLUSparsity(cfg.target_l0, n_own_features, ranks)
    if isinstance(cfg, BatchTopKTrainingTranscoderConfig) and cfg.k:
        return BatchTopKSparsity(cfg.k, ranks)
    assert isinstance(cfg, TopKTrainingTranscoderConfig) and cfg.k
    return TopKSparsity(cfg.k, bool(cfg.signed), ranks)
