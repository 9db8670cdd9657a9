"""Encode to a sparse code and decode from it, with gradients that are sparse too.

Only the encoder's forward matmul is dense. The decoder is a sparse-dense matmul (SpMM), and the
backward pass needs only SpMM and the sampled dense-dense matmul (SDDMM), which both touch just the
active entries. The backward pass of each is written with these two, so higher derivatives work too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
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

    @property
    def n_tokens(self) -> int:
        return self.pattern.shape[0]

    def decode(self, W_dec: Tensor) -> Tensor:
        """(tokens, d_out), without the bias."""
        return SparseMatmul.apply(self.values, W_dec, self.pattern)

    def slopes(self, gradient: Tensor, W_dec: Tensor) -> Tensor:
        """The gradient at `values`, given that (tokens, d_out) at the result of `decode`."""
        return self.pattern.sample(gradient, W_dec)

    def transposed_matmul(self, dense: Tensor, n_rows: int) -> Iterator[tuple[slice, Tensor]]:
        """`code.T @ dense`, for dense (tokens, d), `n_rows` features at a time."""
        pattern, order = self.pattern.transposed
        return pattern.times_in_blocks(self.values[order], dense, n_rows)

    def per_entry(self, per_feature: Tensor) -> Tensor:
        """Each activation's own entry of `per_feature`, in a shape that fits `values`."""
        return per_feature.index_select(0, self.pattern.columns)

    def feature_sums(self, values: Tensor) -> Tensor:
        """(features,): of something in the shape of `values`."""
        return self.pattern.column_sums(values)

    def firing_counts(self) -> Tensor:
        """(features,): on how many tokens each feature is not zero."""
        return self.feature_sums((self.values != 0).long())

    def with_gains(self, gains: Tensor) -> SparseCode:
        """Each token's row becomes n rows, with its features scaled by gains (features, n)."""
        (n_tokens, n_features), n = self.pattern.shape, gains.shape[1]
        rows = n * self.pattern.rows[:, None] + torch.arange(n, device=gains.device)
        rows, order = rows.flatten().sort(stable=True)
        pattern = Pattern(rows, self.pattern.columns[order // n], (n * n_tokens, n_features))
        values = (self.values[:, None] * self.per_entry(gains)).flatten()
        return SparseCode(pattern, values.index_select(0, order))

    @cached_property
    def compacted(self) -> tuple[Tensor, SparseCode]:
        """The features that occur, and the code of just those."""
        used, pattern = self.pattern.compacted()
        return used, SparseCode(pattern, self.values)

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

    @property
    def n_tokens(self) -> int:
        return len(self.values)

    def decode(self, W_dec: Tensor) -> Tensor:
        return (self.values @ W_dec.to(self.values.dtype)).to(W_dec.dtype)

    def slopes(self, gradient: Tensor, W_dec: Tensor) -> Tensor:
        return gradient.to(self.values.dtype) @ W_dec.to(self.values.dtype).T

    def transposed_matmul(self, dense: Tensor, n_rows: int) -> Iterator[tuple[slice, Tensor]]:
        rounded = dense.to(self.values.dtype)
        for first in range(0, self.values.shape[1], n_rows):
            rows = slice(first, first + n_rows)
            yield rows, (self.values[:, rows].T @ rounded).to(dense.dtype)

    def per_entry(self, per_feature: Tensor) -> Tensor:
        return per_feature

    def feature_sums(self, values: Tensor) -> Tensor:
        return values.sum(0, dtype=torch.promote_types(values.dtype, torch.float32))

    def firing_counts(self) -> Tensor:
        return self.values.count_nonzero(0)

    def with_gains(self, gains: Tensor) -> DenseCode:
        return DenseCode((self.values[:, None] * gains.T.to(self.values.dtype)).flatten(0, 1))

    @cached_property
    def compacted(self) -> tuple[Tensor, DenseCode]:
        used = self.values.any(0).nonzero()[:, 0]
        return used, DenseCode(self.values[:, used])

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


class UnusedFeatureGradient(torch.autograd.Function):
    """Passes on an `output` that was decoded from the `used` columns of dense `values` alone.

    Only the backward pass asks `rows_of` for the other decoder rows, a block at a time.
    """

    BLOCK = 4096

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, values: Tensor, used: Tensor, rows_of: Callable[[slice], Tensor]
    ) -> Tensor:
        ctx.n_features, ctx.used, ctx.rows_of = values.shape[1], used, rows_of
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        size = UnusedFeatureGradient.BLOCK
        blocks = (ctx.rows_of(slice(at, at + size)) for at in range(0, ctx.n_features, size))
        slopes = torch.cat([grad @ rows.T for rows in blocks], dim=1)
        return grad, slopes.index_fill(1, ctx.used, 0), None, None


def _transposed_matmul(values: Tensor, dense: Tensor, pattern: Pattern) -> Tensor:
    transposed, order = pattern.transposed
    return SparseMatmul.apply(values[order], dense.contiguous(), transposed)
