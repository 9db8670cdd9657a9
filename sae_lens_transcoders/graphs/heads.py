"""Split one edge of a graph by the attention heads that carry it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sae_lens_transcoders.graphs.edges import backward
from sae_lens_transcoders.graphs.graph import BaseGraph, Node
from sae_lens_transcoders.graphs.linearised import LinearisedPrompt
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders


class EdgeSplit(NamedTuple):
    """An edge's weight, by the first part of the model that reads the source on each path."""

    heads: dict[tuple[int, int], float]
    """By layer and head, the strongest first."""
    residual: float
    """The path along the residual stream alone, which needs both nodes at one position."""
    mlps: float
    """Paths that start in a linearised MLP or a skip connection."""


@torch.no_grad()
def split_edge(
    model: nn.Module, transcoders: Transcoders, graph: BaseGraph, source: Node, target: Node
) -> EdgeSplit:
    """Which attention heads carry the edge from `source` to `target`. The parts sum to it."""
    source, target = (graph.nodes[graph.index(node)] for node in (source, target))
    if source.kind == "target" or target.kind not in ("target", "feature"):
        raise ValueError(
            "An edge runs from a feature, an error or an input to a feature or a target."
        )
    replacement = ReplacementModel(model, transcoders)
    with replacement.adapter.exclusive_eval():
        prompt = LinearisedPrompt.for_graph(replacement, graph)
    probe, _ = prompt.node_probe(graph, target)
    lowest = source.layer + (source.kind != "input")
    if source.position > target.position or 2 * lowest > int(probe.depths):
        return EdgeSplit({}, 0.0, 0.0)
    writes, column = prompt.sources.written(source)

    def written_below(depth: int) -> Tensor:
        return torch.stack([write for at, write in writes.items() if at <= depth]).sum(0)

    heads: dict[tuple[int, int], float] = {}

    def split_attention(layer: int, gradient: Tensor) -> None:
        attention = prompt.frozen.blocks[layer].attention
        masks = torch.eye(attention.n_heads, device=gradient.device)
        for head in range(attention.n_heads) if layer >= lowest and len(gradient) else ():
            into = torch.zeros_like(gradient)
            attention.backward(gradient, gradient.new_zeros(1), into, masks[None, head])
            heads[layer, head] = float(into[0, source.position] @ written_below(2 * layer))

    total = float(backward(prompt.sources, probe, split_attention)[0][0, source.position, column])
    is_beside = source.position == target.position
    residual = float(probe.vectors[0] @ written_below(int(probe.depths))) if is_beside else 0.0
    ordered = dict(sorted(heads.items(), key=lambda item: -abs(item[1])))
    return EdgeSplit(ordered, residual, total - residual - sum(heads.values()))
