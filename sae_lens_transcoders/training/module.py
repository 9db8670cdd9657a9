"""A transcoder as it is trained, on a centred and partly whitened input.

The encoder reads u = (x - x_mean) M, where M partly whitens x. That makes the problem well
conditioned, and `export.py` folds it back, so that saved weights read the plain x.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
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
            self.sparsity = _sparsity(cfg, d_sae, ranks, whiten)
            self.register_buffer("x_mean", torch.zeros(d))
            self.register_buffer("whitening", torch.eye(d) if whiten else None)
            self.register_buffer("y_spread", torch.ones(()))
        self.step_sizes = dict.fromkeys(dict(self.named_parameters()), 1.0)
        """What the learning rate is multiplied by, for each parameter."""

    @property
    def decoders(self) -> list[Tensor]:
        """For its own layer, and then any for the later ones."""
        return [self.W_dec] if self.later is None else [self.W_dec, self.later.W_dec]

    def write_lengths(self, row_norms: Sequence[Tensor]) -> Tensor:
        """(features,): of all that each writes, from the norms of its rows in `decoders`."""
        if self.later is None:
            return row_norms[0]
        return torch.stack([row_norms[0], self.later.write_norms(row_norms[1])]).norm(dim=0)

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


def _sparsity(
    cfg: TrainingTranscoderConfig, n_own_features: int, ranks: Ranks, is_whitened: bool
) -> Sparsity:
    """`cfg` must be completed."""
    if isinstance(cfg, ReLUTrainingTranscoderConfig):
        return PenalisedSparsity(cfg, ranks)
    if isinstance(cfg, JumpReLUTrainingTranscoderConfig):
        return JumpReLUSparsity(cfg.target_l0, n_own_features, ranks)
    if isinstance(cfg, BatchTopKTrainingTranscoderConfig) and cfg.k:
        return BatchTopKSparsity(cfg.k, ranks)
    assert isinstance(cfg, TopKTrainingTranscoderConfig) and cfg.k
    # Without whitening, a few huge channels would leave the others too few of the 8 bits.
    return TopKSparsity(cfg.k, bool(cfg.signed), ranks, screens=is_whitened)
