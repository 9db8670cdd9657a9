"""Softmax attention with its pattern held fixed, which makes it linear in its values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.frozen.parts import FrozenNorm, LowRank, Projection

QUERY_BLOCK, MIN_QUERIES = 256, 64
MIN_LENGTH_OVER_RANK = 2
MAX_WEIGHTS_AT_ONCE = 2**21
"""On a CPU. More would leave its cache, and come from fresh pages each time."""
ALL = slice(None)


@dataclass(frozen=True)
class RecomputedPattern:
    """A causal pattern kept as its queries and keys, which take far less memory."""

    queries: Tensor
    """(heads, position, d_head), times the model's scale."""
    keys: Tensor
    """(key heads, position, d_head)"""
    window: int
    soft_cap: float | None = None

    def __call__(self, queries: Tensor | slice, n_keys: int, heads: slice = ALL) -> Tensor:
        """The weights (heads, queries, keys). `heads` must be whole groups that share keys."""
        first, end, _ = heads.indices(len(self.queries))
        sharing = len(self.queries) // len(self.keys)
        own = self.queries[heads, queries]
        keys = self.keys[first // sharing : end // sharing, :n_keys]
        scores = (own.reshape(len(keys), -1, own.shape[-1]) @ keys.mT).view(len(own), -1, n_keys)
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
        positions = torch.arange(length := self.keys.shape[1], device=scores.device)
        # Without a window, a block of queries sees all the keys before it.
        is_whole = self.window >= length
        start = queries.indices(length)[0] if isinstance(queries, slice) and is_whole else 0
        distance = positions[queries, None] - positions[start:n_keys]
        scores[:, :, start:].masked_fill_((distance < 0) | (distance >= self.window), -torch.inf)
        return scores.softmax(-1)


@dataclass(frozen=True)
class StoredPattern:
    weights: Tensor

    def __call__(self, queries: Tensor | slice, n_keys: int, heads: slice = ALL) -> Tensor:
        return self.weights[heads, queries, :n_keys]


Pattern = RecomputedPattern | StoredPattern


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
        own_bias = torch.zeros_like(bias)
        if self.norm is not None:
            gradient = self.norm.backward(gradient, own_bias, positions)
        at_heads = self.projection.backward(gradient, own_bias)
        bias += self.residual_scale * own_bias
        if self.gate is not None:
            at_heads *= (
                self.gate[positions] if isinstance(positions, slice) else self.gate[positions, None]
            )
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
        """Overwrites `gradient`."""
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
        at_values = gradient.new_zeros(n_groups, length, width)
        for queries, end in _query_blocks(length):
            at_heads = self.output.backward(gradient[:, queries], bias, queries)
            at_heads = at_heads.unflatten(2, (self.n_heads, -1))
            at_heads = at_heads if heads is None else at_heads * heads[:, None, :, None]
            at_heads = at_heads.permute(2, 1, 0, 3)
            for groups, own, rows, weights in self._tiles(queries, end, gradient.is_cpu):
                # Heads that share their values are summed by the product itself.
                sums = at_values[groups, :end]
                part = at_heads[own, rows].reshape(len(sums), -1, width)
                sums.baddbmm_(weights.reshape(len(sums), -1, end).mT, part)
        by_target = at_values.view(n_groups, length, n_targets, -1).permute(2, 1, 0, 3)
        self.values.backward(by_target.reshape(n_targets, length, -1), bias, into)

    def _tiles(
        self, queries: slice, n_keys: int, is_cpu: bool
    ) -> Iterator[tuple[slice, slice, slice, Tensor]]:
        """The pattern of a block of queries: its value heads, heads, rows and weights, in parts."""
        n_queries, sharing = queries.stop - queries.start, self.n_heads // self._n_value_heads
        if not is_cpu or self.n_heads * n_queries * n_keys <= MAX_WEIGHTS_AT_ONCE:
            yield ALL, ALL, ALL, self.pattern(queries, n_keys)
            return
        n_rows = max(MIN_QUERIES, MAX_WEIGHTS_AT_ONCE // (sharing * n_keys))
        for group, first in product(range(self._n_value_heads), range(0, n_queries, n_rows)):
            heads = slice(group * sharing, (group + 1) * sharing)
            rows = slice(first, first + n_rows)
            own = slice(queries.start + first, min(queries.stop, queries.start + rows.stop))
            yield slice(group, group + 1), heads, rows, self.pattern(own, n_keys, heads)

    def backward_from(
        self, vectors: Tensor, positions: Tensor, bias: Tensor, into: Tensor
    ) -> LowRank:
        """Each head sends one direction back, to all keys alike, so this costs almost nothing."""
        at_heads = self.output.backward(vectors[:, None], bias, positions)
        weights = self.pattern(positions, length := into.shape[1]).permute(1, 2, 0)
        added = self._through_values(at_heads, weights[..., None], bias, into)
        own = torch.nn.functional.one_hot(positions, length)[..., None].to(into)
        return LowRank(
            torch.cat([own, added.coefficients], 2),
            torch.cat([vectors[:, None], added.directions], 1),
        )

    def backward_low_rank(self, gradient: LowRank, bias: Tensor, into: Tensor) -> bool:
        """Each head sends each direction back, which is less work than each position's own."""
        n_targets, length, rank = gradient.coefficients.shape
        if (
            self.output.gate is not None
            or self.output.norm is not None
            or length < MIN_LENGTH_OVER_RANK * rank
        ):
            return False
        constants = bias.new_zeros(n_targets * rank)
        at_heads = self.output.backward(
            gradient.directions.flatten(0, 1)[:, None], constants, slice(1)
        )
        bias += (constants.view(n_targets, rank) * gradient.coefficients.sum(1)).sum(1)
        by_position = gradient.coefficients.transpose(0, 1).flatten(1)
        weights = into.new_zeros(self.n_heads, length, n_targets * rank)
        for queries, end in _query_blocks(length):
            for _, own, rows, pattern in self._tiles(queries, end, into.is_cpu):
                weights[own, :end] += pattern.mT @ by_position[queries][rows]
        weights = weights.unflatten(2, (n_targets, rank)).permute(2, 1, 0, 3)
        self._through_values(at_heads.view(n_targets, rank, -1), weights, bias, into)
        return True

    def _through_values(
        self, at_heads: Tensor, weights: Tensor, bias: Tensor, into: Tensor
    ) -> LowRank:
        """at_heads is (targets, rank, heads x d_head), and weights (targets, keys, heads, rank)."""
        (n_targets, rank, _), n_groups = at_heads.shape, self._n_value_heads
        by_group = (
            at_heads.view(n_targets, rank, n_groups, -1, self._d_head)
            .permute(2, 0, 3, 1, 4)
            .flatten(1, 3)
        )
        directions, constants = (
            (by_group @ part.view(n_groups, self._d_head, -1))
            .unflatten(1, (n_targets, -1))
            .transpose(0, 1)
            .flatten(1, 2)
            for part in self.values.folded
        )
        weights = weights.flatten(2)
        bias += (weights.sum(1) * constants[..., 0]).sum(1)
        added = LowRank(weights * self.values.norm.scale[: into.shape[1]], directions)
        into.baddbmm_(*added)
        return added


def _query_blocks(length: int) -> Iterator[tuple[slice, int]]:
    """Each with the number of keys that it sees. The last queries, which see all, come first."""
    return ((slice(max(0, end - QUERY_BLOCK), end), end) for end in range(length, 0, -QUERY_BLOCK))
