"""The direct edges into many nodes at once, from one backward pass through the frozen model.

A node reads the residual stream along one direction, at one depth and position. Its gradient is
zero above that depth and after that position, so nodes are grouped by position, and each joins the
pass only at its own depth. An edge is that gradient dotted with what a source writes.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.frozen.parts import LowRank
from sae_lens_transcoders.graphs.sources import Sources

_NUMBERS_AT_ONCE = 2**21
"""In a group's gradient on a CPU: few enough to stay in its cache."""
_MIN_GROUP = 16
"""The fewest probes in a group, since on a long prompt each recomputes the attention patterns."""
_PADDING = 1.2
"""How much longer than its own position a node's gradient may be."""


class Probes(NamedTuple):
    """Nodes as affine functions of the residual stream. All fields have one row for each."""

    depths: Tensor
    """Counted in half blocks: 2L is block L's input, and 2L + 1 follows its attention."""
    positions: Tensor
    vectors: Tensor
    biases: Tensor

    def at(self, index: Tensor | slice) -> Probes:
        return Probes(*(field[index] for field in self))

    @classmethod
    def cat(cls, parts: list[Probes]) -> Probes:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class Edges(NamedTuple):
    """The edges into some of the probes."""

    probes: Tensor
    """Which ones."""
    weights: Tensor
    """(probes, positions, columns), only for the sources that come before these probes."""
    biases: Tensor
    """(probes,): the sum of all constant terms. With the edges, it adds up to the probe's value."""
    sizes: Tensor
    """(probes,): the sum of the edges' absolute values."""


def edges_into(sources: Sources, probes: Probes) -> Iterator[Edges]:
    for group in _groups(probes, sources.inputs.shape[1]):
        weights, biases = backward(sources, probes.at(group))
        yield Edges(group, weights, biases, weights.abs().sum((1, 2)))


def _groups(probes: Probes, d_model: int) -> Iterator[Tensor]:
    """Probes at similar positions, the deepest first."""
    budget = _NUMBERS_AT_ONCE * (1 if probes.vectors.is_cpu else 64)
    waiting = probes.depths.argsort(descending=True, stable=True)
    while len(waiting):
        lengths = probes.positions[waiting] + 1
        is_near = _PADDING * lengths + 1 >= (longest := int(lengths.max()))
        yield from waiting[is_near].split(max(_MIN_GROUP, budget // (longest * d_model)))
        waiting = waiting[~is_near]


def backward(
    sources: Sources, probes: Probes, watch: Callable[[int, Tensor], None] | None = None
) -> tuple[Tensor, Tensor]:
    """Weights and biases, as in `Edges`, for probes in falling order of depth.

    `watch` is given each layer and the gradient that enters its attention.
    """
    depths, length = probes.depths.tolist(), int(probes.positions.max()) + 1
    gradient = probes.vectors.new_zeros(len(depths), length, probes.vectors.shape[1])
    weights = gradient.new_zeros(len(depths), length, sources.n_columns_below(depths[0] // 2))
    biases, n = probes.biases.clone(), 0

    def join(depth: int) -> int:
        """Start the probes at this depth, and count all that have started."""
        if (end := n + depths.count(depth)) > n:
            gradient[torch.arange(n, end), probes.positions[n:end]] = probes.vectors[n:end]
        return end

    newest: LowRank | None = None  # the gradient of the last probes to start, while it has low rank
    for layer in range((depths[0] - 1) // 2, sources.first_layer - 1, -1):
        n_before, n = n, join(2 * layer + 2)
        at_mlp_input, skips_attention = None, False
        if n:
            at_mlp_input, skips_attention = _through_mlp(
                sources, layer, gradient[:n], weights[:n], biases[:n]
            )
        if at_mlp_input is not None and not skips_attention:
            gradient[:n] += at_mlp_input
        n_old, n = n, join(2 * layer + 1)
        if watch is not None:
            watch(layer, gradient[:n])
        attention, n_dense = sources.frozen.blocks[layer].attention, n_old
        if newest is not None and at_mlp_input is None and n_old == n_before:
            rows = slice(n_old - len(newest.directions), n_old)
            n_dense = (
                rows.start
                if attention.backward_low_rank(newest, biases[rows], gradient[rows])
                else n_old
            )
        if n_dense:
            attention.backward(gradient[:n_dense], biases[:n_dense], into=gradient[:n_dense])
        new, newest = probes.at(rows := slice(n_old, n)), None
        if n > n_old:
            newest = attention.backward_from(
                new.vectors, new.positions, biases[rows], gradient[rows]
            )
        if at_mlp_input is not None and skips_attention:
            gradient[:n_old] += at_mlp_input
    join(2 * sources.first_layer)
    weights[:, :, 0] = (gradient.transpose(0, 1) @ sources.inputs[:length, :, None])[:, :, 0].T
    if sources.positional is not None:
        biases += gradient.flatten(1) @ sources.positional[:length].flatten()
    return weights, biases


def _through_mlp(
    sources: Sources, layer: int, gradient: Tensor, weights: Tensor, biases: Tensor
) -> tuple[Tensor | None, bool]:
    """Take the edges of a layer's sources.

    Gives the gradient that flows through its MLP, if any, and whether that reads the block's input.
    """
    block, own = sources.frozen.blocks[layer], sources.layers.get(layer)
    site, constants = own and own.site, torch.zeros_like(biases)
    output_norm, scale = sources.writer(layer)
    at_y = gradient if output_norm is None else output_norm.backward(gradient, constants)
    at_x = None
    norm, skips_attention = sources.reader(layer) if site else (block.mlp_norm, block.is_parallel)
    if own is None:
        assert block.mlp is not None
        at_x = block.mlp.backward(at_y, constants)
    else:
        sources.add_edges(layer, at_y, scale, weights)
    if site:
        constants += at_y.sum(1) @ sources.transcoders.at(layer).b_dec.to(at_y)
        if (skip := sources.skip(layer)) is not None:
            at_x = skip.backward(at_y, constants)
    at_stream = None if at_x is None else norm.backward(at_x, constants).mul_(scale)
    biases += scale * constants
    return at_stream, skips_attention
