"""What the viewer's script draws: a graph's nodes and edges, cut to a size that opens quickly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.data.spans import find_spans
from sae_lens_transcoders.features.cards import Card
from sae_lens_transcoders.graphs.annotated import ANNOTATIONS_VERSION, AnnotatedGraph
from sae_lens_transcoders.graphs.graph import Node

MAX_NODES, MAX_EDGES = 2000, 100_000


class GraphView(NamedTuple):
    data: dict[str, Any]
    cards: list[Card]
    is_cut: bool


def graph_view(graph: AnnotatedGraph) -> GraphView:
    kept = _kept_nodes(graph)
    nodes, rows = [graph.nodes[i] for i in kept.tolist()], kept[kept < len(graph.weights)]
    weights, sizes = graph.weights[rows][:, kept], graph.weights[rows].abs().sum(1).clamp_min(1e-10)
    influence = graph.influence.clone()
    influence[: len(graph.targets)] = graph.target_weights
    strengths = (weights.abs() * (influence[rows] / sizes)[:, None]).flatten()
    best = strengths.topk(min(MAX_EDGES, int(strengths.count_nonzero()))).indices
    targets, sources = torch.unravel_index(best, weights.shape)
    shares = (graph.influence / graph.influence.sum().clamp_min(1e-30))[kept]
    numbers = zip(nodes, _rounded(shares), _rounded(graph.effects[kept]), strict=True)
    data = {
        "format_version": ANNOTATIONS_VERSION,
        "graph": graph.identity,
        "tokens": graph.tokens,
        "spans": [span._asdict() for span in find_spans(graph.tokens)],
        "nodes": [_node(graph, *one) for one in numbers],
        "edges": [sources.tolist(), targets.tolist(), _rounded(weights[targets, sources])],
        "annotations": graph.summary._asdict(),
    }
    names = dict.fromkeys((node.layer, node.number) for node in nodes if node.kind == "feature")
    cards = [graph.cards[name] for name in names if name in graph.cards]
    return GraphView(data, cards, len(best) == MAX_EDGES or len(kept) >= MAX_NODES)


def _kept_nodes(graph: AnnotatedGraph) -> Tensor:
    is_kept = torch.zeros(len(graph.nodes), dtype=torch.bool)
    is_kept[graph.influence.topk(min(MAX_NODES, int(graph.influence.count_nonzero()))).indices] = (
        True
    )
    named = set(graph.summary.ids)
    is_kept |= torch.tensor([n.kind == "target" or graph.node_id(n) in named for n in graph.nodes])
    return is_kept.nonzero()[:, 0]


def _node(graph: AnnotatedGraph, node: Node, influence: float, effect: float) -> dict[str, Any]:
    own = node._asdict() | {"id": graph.node_id(node), "label": graph.default_label(node)}
    if node.kind == "target" and (target := graph.targets[node.number]).kind == "logit":
        own["probability"] = target.probability
    return own | {"influence": influence, "effect": effect}


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in values.tolist()]
