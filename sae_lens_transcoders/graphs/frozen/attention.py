"""Softmax attention with its pattern held fixed, which makes it linear in its values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.frozen.parts import FrozenNorm, Projection

QUERY_BLOCK = 256
Pattern = Callable[[Tensor | slice, int], Tensor]
"""From some query positions and a number of keys to the weights (heads, queries, keys)."""


@dataclass(frozen=True)
class RecomputedPattern:
    """A causal pattern kept as its queries and keys, which take far less memory."""

    queries: Tensor
    """(heads, position, d_head), times the model's scale."""
    keys: Tensor
    """(key heads, position, d_head)"""
    window: int
    soft_cap: float | None = None

    def __call__(self, queries: Tensor | slice, n_keys: int) -> Tensor:
        own, keys = self.queries[:, queries], self.keys[:, :n_keys]
        scores = (own.reshape(len(keys), -1, own.shape[-1]) @ keys.mT).view(len(own), -1, n_keys)
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        positions = torch.arange(self.keys.shape[1], device=scores.device)
        distance = positions[queries, None] - positions[:n_keys]
        return scores.masked_fill_((distance < 0) | (distance >= self.window), -torch.inf).softmax(
            -1
        )


@dataclass(frozen=True)
class StoredPattern:
    weights: Tensor

    def __call__(self, queries: Tensor | slice, n_keys: int) -> Tensor:
        return self.weights[:, queries, :n_keys]


@dataclass(frozen=True)
class HeadOutput:
    """From the heads' outputs to the residual stream."""

    gate: Tensor | None
    """(position, heads x d_head): whatever multiplies them, as in Qwen3.5."""
    projection: Projection
    norm: FrozenNorm | None
    residual_scale: float

    def backward(self, gradient: Tensor, bias: Tensor, positions: Tensor | slice) -> Tensor:
        """`positions` are those of the gradient's second axis, or else one for each target."""
        own_bias, index = (
            torch.zeros_like(bias),
            positions if isinstance(positions, slice) else positions[:, None],
        )
        if self.norm is not None:
            own_bias += gradient.sum(1) @ self.norm.shift
            gradient = self.norm.fold(gradient) * self.norm.scale[index]
        at_heads = self.projection.backward(gradient, own_bias)
        bias += self.residual_scale * own_bias
        if self.gate is not None:
            at_heads *= self.gate[index]
        return at_heads if self.residual_scale == 1 else at_heads.mul_(self.residual_scale)


@dataclass(frozen=True)
class Values:
    """From a block's input to its values, with the norm before them folded into one matrix."""

    norm: FrozenNorm
    projection: Projection

    @cached_property
    def folded(self) -> tuple[Tensor, Tensor]:
        weight, bias = self.projection
        weight = weight.to(self.norm.gain)
        shift = weight @ self.norm.shift
        return self.norm.fold(weight), shift if bias is None else shift + bias.to(shift)

    def backward(self, gradient: Tensor, bias: Tensor, into: Tensor) -> None:
        """Uses up `gradient`."""
        weight, own_bias = self.folded
        bias += gradient.sum(1) @ own_bias
        gradient *= self.norm.scale[: gradient.shape[1]]
        into.view(-1, into.shape[-1]).addmm_(gradient.flatten(0, 1), weight)


@dataclass(frozen=True)
class SoftmaxAttention:
    values: Values
    pattern: Pattern
    output: HeadOutput
    n_heads: int

    @property
    def _d_head(self) -> int:
        return self.output.projection.weight.shape[1] // self.n_heads

    @property
    def _n_value_heads(self) -> int:
        return len(self.values.projection.weight) // self._d_head

    def backward(
        self, gradient: Tensor, bias: Tensor, into: Tensor, heads: Tensor | None = None
    ) -> None:
        n_targets, length, _ = gradient.shape
        n_groups, width = self._n_value_heads, n_targets * self._d_head
        at_values = None
        # From the last queries, which reach all keys. Earlier blocks skip the keys after them.
        for end in range(length, 0, -QUERY_BLOCK):
            queries = slice(max(0, end - QUERY_BLOCK), end)
            at_heads = self.output.backward(gradient[:, queries], bias, queries)
            at_heads = at_heads.unflatten(2, (self.n_heads, -1))
            at_heads = at_heads if heads is None else at_heads * heads[:, None, :, None]
            # Heads that share their values are summed by the product itself.
            weights = self.pattern(queries, end).reshape(n_groups, -1, end)
            part = weights.mT @ at_heads.permute(2, 1, 0, 3).reshape(n_groups, -1, width)
            if at_values is None:
                at_values = part
            else:
                at_values[:, :end] += part
        assert at_values is not None
        by_target = at_values.view(n_groups, length, n_targets, -1).permute(2, 1, 0, 3)
        self.values.backward(by_target.reshape(n_targets, length, -1), bias, into)

    def backward_from(self, vectors: Tensor, positions: Tensor, bias: Tensor, into: Tensor) -> None:
        """Each head sends one direction back, to all keys alike, so this costs almost nothing."""
        n_targets, length, d_model = into.shape
        n_groups, (weight, value_bias) = self._n_value_heads, self.values.folded
        at_heads = self.output.backward(vectors[:, None], bias, positions)
        at_heads = (
            at_heads.view(n_targets, n_groups, -1, self._d_head).transpose(0, 1).flatten(1, 2)
        )
        directions = at_heads @ weight.view(n_groups, -1, d_model)
        directions = directions.view(n_groups, n_targets, -1, d_model).transpose(0, 1).flatten(1, 2)
        weights = self.pattern(positions, length).permute(1, 2, 0)
        into.baddbmm_(weights * self.values.norm.scale[:length], directions)
        constants = (at_heads @ value_bias.view(n_groups, -1, 1)).view(n_groups, n_targets, -1)
        bias += (weights.sum(1) * constants.transpose(0, 1).flatten(1)).sum(1)
