"""Propose a summary of a graph: groups of features that read and write alike.

A feature's signature is its incoming edges, the positions that those come from, its outgoing edges
and its own position. The most influential features are clustered by it, with average linkage.
"""

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from sae_lens_transcoders.graphs.graph import BaseGraph, Node

MAX_BOXES, MAX_TARGETS, MAX_SOURCES = 15, 2, 4
N_CLUSTERED = 60
MAX_DISTANCE = 0.5
"""Between the groups that are merged, where 0 is the same signature and 1 an unrelated one."""
LAYER_DISTANCE = 0.4
"""Added between the lowest and the highest layer, so that a chain of steps is not one box."""


def propose(graph: BaseGraph) -> tuple[list[list[Node]], list[Node]]:
    """Groups of features, and the targets, inputs and errors to show beside them."""
    order = graph.influence.argsort(descending=True, stable=True)
    ranked = [graph.nodes[i] for i in order[: int(graph.influence.count_nonzero())].tolist()]
    # The first position is an attention sink, whose edges act as a bias.
    inputs, errors = (
        [node for node in ranked if node.kind == kind and node.position]
        for kind in ("input", "error")
    )
    pinned = graph.nodes[: min(MAX_TARGETS, len(graph.targets))] + (inputs or errors)[:MAX_SOURCES]
    groups = _clusters(graph, graph.features[:N_CLUSTERED])
    groups.sort(key=lambda nodes: -graph.influence[list(map(graph.index, nodes))].sum())
    return groups[: MAX_BOXES - len(pinned)], pinned


def _clusters(graph: BaseGraph, features: list[Node]) -> list[list[Node]]:
    if len(features) < 2:
        return [features] if features else []
    rows = torch.tensor(list(map(graph.index, features)))
    signatures, signs = _signatures(graph, rows), graph.effects[rows] > 0
    # Features that push the target in opposite ways are never alike.
    distances = (1 - signatures @ signatures.T).clamp_min(0) + 100 * (signs[:, None] != signs)
    layers = torch.tensor([node.layer for node in features])
    distances += (
        LAYER_DISTANCE
        * (layers[:, None] - layers).abs()
        / (layers.max() - layers.min()).clamp_min(1)
    )
    pairs = torch.triu_indices(len(rows), len(rows), 1).unbind()
    tree = linkage(distances[pairs].double().numpy(), "average")
    groups: dict[int, list[Node]] = {}
    for node, number in zip(features, fcluster(tree, MAX_DISTANCE, "distance"), strict=True):
        groups.setdefault(number, []).append(node)
    return list(groups.values())


def _signatures(graph: BaseGraph, rows: Tensor) -> Tensor:
    """(rows, ...): unit vectors, to which the four parts add equally."""
    positions, reads = torch.tensor([node.position for node in graph.nodes]), graph.weights[rows]
    sizes = graph.weights.abs().sum(1, keepdim=True).clamp_min(1e-10)
    reach = graph.influence[: len(sizes)].clone()
    reach[: len(graph.targets)] = graph.target_weights
    parts = [
        reads,
        reads.new_zeros(len(rows), len(graph.tokens)).index_add_(1, positions, reads.abs()),
        (graph.weights[:, rows] / sizes * reach[:, None].sqrt()).T,
        F.one_hot(positions[rows]).float(),
    ]
    return F.normalize(torch.cat([F.normalize(part, dim=1) for part in parts], 1), dim=1)
