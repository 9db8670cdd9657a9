"""A transcoder as it is trained, on a centred and partly whitened input.

The encoder reads u = (x - x_mean) M, where M partly whitens x. That makes the problem well
conditioned, and `export` folds it back, so that saved weights read the plain x.
"""

from functools import partial
from typing import Any

import torch
from sae_lens import Transcoder
from sae_lens.util import str_to_dtype
from torch import Tensor, nn

from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble
from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.training.config import TrainingTranscoderConfig
from sae_lens_transcoders.training.sparsity import sparsity_for
from sae_lens_transcoders.transcoders.formula import Formula


class TrainingTranscoder(nn.Module):
    """Always float32, whatever it is saved as. `W_enc` is (features, d): a feature is a row.

    Each rank holds only its own `features`' rows of the `SHARDED` weights. The other weights are
    replicated, and stay equal on all ranks because all compute the same gradient for them.
    """

    SHARDED = ("W_enc", "b_enc", "W_dec")

    x_mean: Tensor
    whitening: Tensor | None
    y_spread: Tensor
    """The square root of y's total variance over all channels. The loss is relative to it."""

    def __init__(
        self, cfg: TrainingTranscoderConfig, whiten: bool, device: str = "cpu", ranks: Ranks = ALONE
    ) -> None:
        super().__init__()
        self.cfg, self.ranks, self.features = cfg, ranks, ranks.share(cfg.d_sae)
        d, d_sae = cfg.d_in, self.features.stop - self.features.start
        with torch.device(device):
            self.W_enc = nn.Parameter(torch.zeros(d_sae, d))
            self.b_enc = nn.Parameter(torch.zeros(d_sae))
            self.W_dec = nn.Parameter(torch.zeros(d_sae, d))
            self.b_dec = nn.Parameter(torch.zeros(d))
            self.W_skip = nn.Parameter(torch.zeros(d, d)) if cfg.skip_connection else None
            self.sparsity = sparsity_for(cfg, ranks)
            self.register_buffer("x_mean", torch.zeros(d))
            self.register_buffer("whitening", torch.eye(d) if whiten else None)
            self.register_buffer("y_spread", torch.ones(()))
        self.step_sizes = dict.fromkeys(dict(self.named_parameters()), 1.0)
        """What the learning rate is multiplied by, for each parameter."""

    def standardise(self, x: Tensor, product_dtype: torch.dtype = torch.float32) -> Tensor:
        """u (tokens, d)"""
        u = x.to(self.x_mean) - self.x_mean
        if self.whitening is None:
            return u
        return linear(u.to(product_dtype), self.whitening.to(product_dtype).T).float()

    def formula(self, product_dtype: torch.dtype = torch.float32) -> Formula:
        """It reads u, not x."""
        weights = self.W_enc, self.b_enc, self.W_dec, self.b_dec, self.W_skip
        return Formula(*weights, self.sparsity.activation(), product_dtype, self.ranks)

    def forward(self, u: Tensor, product_dtype: torch.dtype = torch.float32) -> tuple[Tensor, Code]:
        code = (formula := self.formula(product_dtype)).encode(u)
        return formula.decode(code, u), code

    @torch.no_grad()
    def export(self, metadata: dict[str, Any]) -> Transcoder:
        """A copy on the CPU that reads the plain x.

        Only the first rank's has weights; the others' is on the meta device.
        """
        device = "cpu" if self.ranks.is_first else "meta"
        d, d_sae, dtype = self.cfg.d_in, self.cfg.d_sae, str_to_dtype(self.cfg.dtype)
        empty = partial(torch.empty, dtype=dtype, device=device)
        weights = {"W_enc": empty(d, d_sae), "b_enc": empty(d_sae), "W_dec": empty(d_sae, d)}
        W_enc, shift = self._fold(self.W_enc, dtype)
        self.ranks.collect(W_enc, weights["W_enc"].T)
        self.ranks.collect(self.b_enc - shift, weights["b_enc"])
        del W_enc
        self.ranks.collect(self.W_dec, weights["W_dec"])
        others = self.sparsity.saved_weights(d_sae) | {"b_dec": self.b_dec}
        if self.W_skip is not None:
            W_skip, shift = self._fold(self.W_skip, dtype)
            others |= {"W_skip": W_skip, "b_dec": self.b_dec - shift}
        weights |= {name: empty(weight.shape).copy_(weight) for name, weight in others.items()}
        rule = self.sparsity.activation()
        top_k = (rule.k, rule.signed) if isinstance(rule, TopK) else (0, False)
        stored = StoredTranscoder(
            weights | {"W_enc": weights["W_enc"].T}, metadata, *top_k, self.cfg.dtype
        )
        return assemble(stored.config() | {"device": device}, weights)

    def _fold(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`rows` with the whitening folded in, and their product with `x_mean`, for the bias."""
        folded = (rows if self.whitening is None else rows @ self.whitening.T).to(dtype)
        # Use the rounded rows, so that the bias cancels their rounding error at the mean of x.
        return folded, torch.cat([part.float() @ self.x_mean for part in folded.split(8192)])
