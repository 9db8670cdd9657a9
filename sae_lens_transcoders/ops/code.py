"""Encode to a sparse code and decode from it, with gradients that are sparse too.

The encoder's product is the only dense one: the decoder and all backward products touch just the
active entries.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from sae_lens_transcoders.ops.select import Activation, Threshold, TopK
from sae_lens_transcoders.ops.sparse import Pattern


@dataclass(frozen=True)
class SparseCode:
    """Feature activations (tokens, features), held as their active entries."""

    pattern: Pattern
    values: Tensor

    def decode(self, W_dec: Tensor) -> Tensor:
        """(tokens, d_out), without the bias."""
        return _Decode.apply(self.values, W_dec, self.pattern)

    def scaled(self, per_feature: Tensor) -> Tensor:
        """Each activation times its feature's factor, in any shape."""
        return self.values * per_feature.index_select(0, self.pattern.columns)

    def firing_counts(self) -> Tensor:
        """(features,): on how many tokens each feature is not zero."""
        return self.pattern.column_sums((self.values != 0).long())

    def of(self, features: Tensor) -> Tensor:
        """(tokens, len(features)): the activations of just these, which must be distinct."""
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
    """The same for a code that is not sparse, such as ReLU's at the start of training."""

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
    values = values.to(W_enc.dtype)
    if torch.is_grad_enabled():
        values = _Preactivations.apply(x, W_enc, b_enc, values, pattern)
    rectify = isinstance(activation, TopK) and not activation.signed
    return SparseCode(pattern, values.relu() if rectify else values)


class _Preactivations(torch.autograd.Function):
    """Ties entries of x W_enc^T + b_enc, already computed, to their inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, W_enc: Tensor, b_enc: Tensor, values: Tensor, pattern: Pattern
    ) -> Tensor:
        ctx.save_for_backward(x, W_enc)
        ctx.pattern = pattern
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, W_enc = ctx.saved_tensors
        needs_x, needs_W, needs_b = ctx.needs_input_grad[:3]
        return (
            ctx.pattern.times(grad, W_enc) if needs_x else None,
            ctx.pattern.transposed_times(grad, x) if needs_W else None,
            ctx.pattern.column_sums(grad) if needs_b else None,
            None,
            None,
        )


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, W_dec: Tensor, pattern: Pattern) -> Tensor:
        ctx.save_for_backward(values, W_dec)
        ctx.pattern = pattern
        return pattern.times(values, W_dec)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, W_dec = ctx.saved_tensors
        needs_values, needs_W = ctx.needs_input_grad[:2]
        return (
            ctx.pattern.sample(grad, W_dec) if needs_values else None,
            ctx.pattern.transposed_times(values, grad) if needs_W else None,
            None,
        )
