"""Turn a layer in training into an SAELens transcoder, with its whitening folded in."""

from functools import partial
from typing import Any

import torch
from sae_lens import Transcoder
from sae_lens.util import str_to_dtype
from torch import Tensor

from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble
from sae_lens_transcoders.ops.select import TopK
from sae_lens_transcoders.training.module import TrainingTranscoder


@torch.no_grad()
def export(module: TrainingTranscoder, metadata: dict[str, Any]) -> Transcoder:
    """A copy on the CPU that reads the plain x.

    Only the first rank's has weights; the others' is on the meta device.
    """
    device = "cpu" if module.ranks.is_first else "meta"
    d, d_sae, dtype = module.cfg.d_in, module.cfg.d_sae, str_to_dtype(module.cfg.dtype)
    empty = partial(torch.empty, dtype=dtype, device=device)
    weights = {"W_enc": empty(d, d_sae)}
    W_enc, shift = _fold(module, module.W_enc, dtype)
    module.ranks.collect(W_enc, weights["W_enc"].T)
    del W_enc
    for name, rows in _saved_rows(module, module.b_enc - shift).items():
        weights[name] = empty(d_sae, *rows.shape[1:])
        module.ranks.collect(rows, weights[name])
    others: dict[str, Tensor] = {"b_dec": module.b_dec}
    if module.W_skip is not None:
        W_skip, shift = _fold(module, module.W_skip, dtype)
        others = {"W_skip": W_skip, "b_dec": module.b_dec - shift}
    weights |= {name: empty(weight.shape).copy_(weight) for name, weight in others.items()}
    rule = module.sparsity.activation()
    top_k = (rule.k, rule.signed) if isinstance(rule, TopK) else (0, False)
    stored = StoredTranscoder(
        weights | {"W_enc": weights["W_enc"].T}, metadata, *top_k, module.cfg.dtype
    )
    return assemble(stored.config() | {"device": device}, weights)


def _saved_rows(module: TrainingTranscoder, b_enc: Tensor) -> dict[str, Tensor]:
    """This rank's part of the saved weights that have a row for each feature, W_enc aside."""
    rows = {"b_enc": b_enc, "W_dec": module.W_dec}
    if (threshold := module.sparsity.saved_threshold(len(b_enc))) is not None:
        rows["threshold"] = threshold
    return rows if module.later is None else rows | module.later.saved_weights()


def _fold(module: TrainingTranscoder, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`rows` with the whitening folded in, and their product with `x_mean`, for the bias."""
    folded = (rows if module.whitening is None else rows @ module.whitening.T).to(dtype)
    # Use the rounded rows, so that the bias cancels their rounding error at the mean of x.
    return folded, torch.cat([part.float() @ module.x_mean for part in folded.split(8192)])
