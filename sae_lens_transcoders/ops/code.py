"""Encode to a sparse code and decode from it, with gradients that are sparse too.

Only the encoder's forward matmul is dense. The decoder is a sparse-dense matmul (SpMM), and the
backward pass needs only SpMM and the sampled dense-dense matmul (SDDMM), which both touch just the
active entries. The backward pass of each is written with these two, so higher derivatives work too.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.ops.select import Activation, Threshold, TopK
from sae_lens_transcoders.ops.sparse import Pattern


@dataclass(frozen=True)
class SparseCode:
    """Feature activations (tokens, features), held as their active entries."""

    pattern: Pattern
    values: Tensor

    def decode(self, W_dec: Tensor) -> Tensor:
        """(tokens, d_out), without the bias."""
        return SparseMatmul.apply(self.values, W_dec, self.pattern)

    def scaled(self, per_feature: Tensor) -> Tensor:
        """Each activation times its feature's entry of `per_feature`, in the shape of `values`."""
        return self.values * per_feature.index_select(0, self.pattern.columns)

    def firing_counts(self) -> Tensor:
        """(features,): on how many tokens each feature is not zero."""
        return self.pattern.column_sums((self.values != 0).long())

    def of(self, features: Tensor) -> Tensor:
        """(tokens, len(features)): the activations of these features, which must be distinct."""
        (n_tokens, n_features), n_wanted = self.pattern.shape, len(features)
        # All other features land in one spare column.
        slots = features.new_full((n_features,), n_wanted)
        slots[features] = torch.arange(n_wanted, device=features.device)
        places = self.pattern.rows, slots[self.pattern.columns]
        return self.values.new_zeros(n_tokens, n_wanted + 1).index_put(places, self.values)[:, :-1]

    def to_sparse(self) -> Tensor:
        active = self.values != 0
        places = torch.stack([self.pattern.rows, self.pattern.columns])[:, active]
        return torch.sparse_coo_tensor(
            places, self.values[active], self.pattern.shape, check_invariants=False
        )


@dataclass(frozen=True)
class DenseCode:
    """`SparseCode`'s methods for a dense (tokens, features) matrix, as in early ReLU training."""

    values: Tensor

    def decode(self, W_dec: Tensor) -> Tensor:
        return (self.values @ W_dec.to(self.values.dtype)).to(W_dec.dtype)

    def scaled(self, per_feature: Tensor) -> Tensor:
        return self.values * per_feature

    def firing_counts(self) -> Tensor:
        return self.values.count_nonzero(0)

    def of(self, features: Tensor) -> Tensor:
        return self.values[:, features]

    def to_sparse(self) -> Tensor:
        return self.values.to_sparse()


Code = SparseCode | DenseCode


def encode(
    x: Tensor,
    W_enc: Tensor,
    b_enc: Tensor,
    activation: Activation,
    product_dtype: torch.dtype | None = None,
) -> Code:
    """The code of x (tokens, d_in) under W_enc (features, d_in) and b_enc (features,).

    `product_dtype` is the precision of the dense products; by default that of the weights.
    """
    dtype = product_dtype or W_enc.dtype
    operands = x.to(dtype), W_enc.to(dtype), b_enc.to(dtype)
    with torch.no_grad():
        selection = activation.select(*operands)
    if selection is None:
        assert isinstance(activation, Threshold)
        z = F.linear(*operands)
        return DenseCode(z * activation.keeps(z))
    pattern, values = selection
    values = SampledMatmul.apply(x, W_enc, b_enc, values.to(W_enc.dtype), pattern)
    rectify = isinstance(activation, TopK) and not activation.signed
    return SparseCode(pattern, values.relu() if rectify else values)


class SampledMatmul(torch.autograd.Function):
    """SDDMM: `left @ right.T + bias`, at the active entries only.

    The encoder passes in the values that it has already computed, as `known`. They include the
    bias, which is an argument only so that it gets its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        left: Tensor,
        right: Tensor,
        bias: Tensor | None,
        known: Tensor | None,
        pattern: Pattern,
    ) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.pattern = pattern
        return pattern.sample(left, right) if known is None else known.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), pattern = ctx.saved_tensors, ctx.pattern
        needs_left, needs_right, needs_bias = ctx.needs_input_grad[:3]
        return (
            SparseMatmul.apply(grad, right, pattern) if needs_left else None,
            _transposed_matmul(grad, left, pattern) if needs_right else None,
            pattern.column_sums(grad) if needs_bias else None,
            None,
            None,
        )


class SparseMatmul(torch.autograd.Function):
    """SpMM: `S @ dense`, where the sparse matrix S has `values` at the entries of `pattern`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, dense: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(values, dense)
        ctx.pattern = pattern
        return pattern.times(values, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (values, dense), pattern = ctx.saved_tensors, ctx.pattern
        needs_values, needs_dense = ctx.needs_input_grad[:2]
        return (
            SampledMatmul.apply(grad, dense, None, None, pattern) if needs_values else None,
            _transposed_matmul(values, grad, pattern) if needs_dense else None,
            None,
        )


def _transposed_matmul(values: Tensor, dense: Tensor, pattern: Pattern) -> Tensor:
    transposed, order = pattern.transposed
    return SparseMatmul.apply(values[order], dense.contiguous(), transposed)
