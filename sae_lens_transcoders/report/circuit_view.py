"""A circuit of total effects, in the form of a graph."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.annotated import AnnotatedGraph
from sae_lens_transcoders.graphs.circuits import Circuit
from sae_lens_transcoders.graphs.graph import Node, Scores
from sae_lens_transcoders.graphs.targets import Target


@dataclass(frozen=True, eq=False, repr=False)
class _TotalEffects(AnnotatedGraph):
    @cached_property
    def effects(self) -> Tensor:
        return self.weights[0]  # a circuit's edges already count every path


def as_graph(circuit: Circuit) -> AnnotatedGraph:
    """For the viewer. The metric is its target, with each node's attribution as an edge."""
    order = sorted(range(len(circuit.nodes)), key=lambda i: circuit.nodes[i].feature is None)
    nodes = [
        Node("error", n.layer, n.position, -1, n.activation)
        if n.feature is None
        else Node("feature", n.layer, n.position, n.feature, n.activation)
        for n in map(circuit.nodes.__getitem__, order)
    ]
    weights = torch.zeros(1 + sum(node.kind == "feature" for node in nodes), 1 + len(nodes))
    weights[0, 1:] = torch.tensor([circuit.nodes[i].attribution for i in order])
    for edge in circuit.edges:
        weights[1 + order.index(edge.target), 1 + order.index(edge.source)] = edge.weight
    place, no_scores = (1 + max(circuit.error_totals), len(circuit.tokens) - 1), Scores(0, 0)
    return _TotalEffects(
        model=circuit.model,
        n_layers=place[0],
        tokens=circuit.tokens,
        targets=[Target("direction", circuit.metric_name, *place)],
        nodes=[Node("target", *place, 0, circuit.metric), *nodes],
        weights=weights,
        token_attribution=[],
        n_active_features=len(weights) - 1,
        error_norms=[],
        scores=no_scores,
        scores_of_expanded=no_scores,
    )
