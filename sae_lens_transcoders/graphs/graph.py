"""An attribution graph, its influence, scores and pruning (Ameisen et al., "Circuit Tracing")."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import isclose
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.targets import Target


class Node(NamedTuple):
    """A target, a feature, an error or an input, at one layer and position."""

    kind: Literal["target", "feature", "error", "input"]
    layer: int
    position: int
    number: int
    """A feature's number, an input's token id, a target's place in `targets`; for an error, -1."""
    activation: float
    """For a target its value, and for an error or an input its norm."""
    bias: float = 0.0
    """For a target or a feature: what all biases on its paths, and position embeddings, give it."""
    omitted: float = 0.0
    """The sum of its edges that the graph leaves out: from unexpanded features, or by pruning."""


class Edge(NamedTuple):
    source: Node
    target: Node
    weight: float


class Scores(NamedTuple):
    replacement: float
    """The share of the influence on the targets that starts at inputs, and not at errors."""
    completeness: float
    """The share of the nodes' incoming edges that is not error, weighted by their influence."""


@dataclass(frozen=True, eq=False, repr=False)
class BaseGraph:
    """How a prompt's inputs, features and transcoder errors lead to some targets.

    `nodes` holds the targets, then the features, then errors and inputs. Only the first two kinds
    have edges into them: `weights[i, j]` is the direct effect of node j on node i. For each such
    node, `weights[i].sum() + bias + omitted` is its `activation`.
    """

    model: str
    n_layers: int
    tokens: list[str]
    targets: list[Target]
    nodes: list[Node]
    weights: Tensor
    """(targets and features, nodes)"""
    token_attribution: list[float]
    """For each token, its effect on the first target through the whole model, made linear."""
    n_active_features: int
    error_norms: list[tuple[int, float]]
    """Each transcoder's layer and the size of its errors, by which it is recognised later."""
    scores: Scores
    """Of the graph before pruning. Features that were not expanded count as error."""
    scores_of_expanded: Scores
    """The same without those features, as in circuit-tracer."""
    fingerprints: list[tuple[int, str]] = field(default_factory=list)
    """Each transcoder's layer and fingerprint, to match it with an index."""

    @property
    def features(self) -> list[Node]:
        """The most influential first."""
        first = len(self.targets)
        order = self.influence[first : len(self.weights)].argsort(descending=True, stable=True)
        return [self.nodes[first + index] for index in order.tolist()]

    @property
    def token_ids(self) -> list[int]:
        return [node.number for node in self.nodes if node.kind == "input"]

    @cached_property
    def influence(self) -> Tensor:
        """(nodes,): the strength of all paths from a node to the targets."""
        return influence(normalised(self.weights), self.target_weights)

    @cached_property
    def effects(self) -> Tensor:
        """(nodes,): what a node adds to the first target along all paths, with its sign."""
        n_rows, values = len(self.weights), torch.tensor([node.activation for node in self.nodes])
        shares = (self.weights / values[:n_rows, None]).nan_to_num_(0, 0, 0)
        shares[: len(self.targets)] = self.weights[: len(self.targets)]
        return influence(shares, torch.ones(1))

    def index(self, node: Node) -> int:
        """Its place in `nodes`, also for a node from this graph before or after pruning."""
        index = self._indices.get(node[:4]) if isinstance(node, Node) else None
        if index is None or not isclose(
            node.activation, self.nodes[index].activation, rel_tol=1e-3, abs_tol=1e-4
        ):
            raise ValueError(f"{node!r:.100} is not a node of this graph.")
        return index

    def edges_into(self, node: Node, n: int | None = 10) -> list[Edge]:
        """The n strongest, or with None all."""
        row = self.weights[self.index(node) :][:1].flatten()
        return [Edge(self.nodes[j], node, float(row[j])) for j in _strongest(row, n)]

    def edges_from(self, node: Node, n: int | None = 10) -> list[Edge]:
        column = self.weights[:, self.index(node)]
        return [Edge(node, self.nodes[i], float(column[i])) for i in _strongest(column, n)]

    def prune(self, node_threshold: float = 0.8, edge_threshold: float = 0.98) -> Self:
        """A new graph with the nodes, and then the edges, that hold these shares of the influence.

        Features and errors that are left without outputs go too, as do features without inputs.
        """
        require_shares(node_threshold, edge_threshold)
        n_rows = len(self.weights)
        is_fixed = torch.tensor([node.kind in ("target", "input") for node in self.nodes])
        kept = (is_fixed | _among_largest(self.influence, node_threshold)).nonzero()[:, 0]
        weights = self.weights[kept[kept < n_rows]][:, kept]
        shares = normalised(weights)
        reach = influence(shares, self.target_weights, include_targets=True)[: len(weights)]
        weights = weights * _among_largest(shares * reach[:, None], edge_threshold)
        alive = _connected(weights != 0, is_fixed[kept])
        weights, kept = weights[alive[: len(weights)]][:, alive], kept[alive]
        lost = (self.weights.sum(1)[kept[: len(weights)]] - weights.sum(1)).tolist()
        nodes = [self.nodes[index] for index in kept.tolist()]
        nodes[: len(lost)] = [
            n._replace(omitted=n.omitted + x) for n, x in zip(nodes, lost, strict=False)
        ]
        return replace(self, nodes=nodes, weights=weights)

    @cached_property
    def _indices(self) -> dict[tuple[object, ...], int]:
        return {node[:4]: index for index, node in enumerate(self.nodes)}

    @property
    def target_weights(self) -> Tensor:
        return torch.tensor([target.weight for target in self.targets])

    def __repr__(self) -> str:
        return (
            f"<Graph for {', '.join(target.label for target in self.targets)}: "
            f"{len(self.weights) - len(self.targets):,} features, {len(self.nodes):,} nodes, "
            f"{int(self.weights.count_nonzero()):,} edges>"
        )


def require_shares(*thresholds: float) -> None:
    if not all(0 <= threshold <= 1 for threshold in thresholds):
        raise ValueError("The thresholds are shares of the influence, from 0 to 1.")


def normalised(weights: Tensor) -> Tensor:
    """Absolute edges, as shares of all that enter the same node."""
    sizes = weights.abs()
    return sizes.div_(sizes.sum(1, keepdim=True).clamp_min(1e-10))


def influence(shares: Tensor, target_weights: Tensor, include_targets: bool = False) -> Tensor:
    """(nodes,), summed over all paths. `shares` has a row for each of the first nodes."""
    total = shares.new_zeros(len(shares))
    total[: len(target_weights)] = target_weights
    step = total
    for _ in range(len(shares)):
        if not (step := step @ shares[:, : len(shares)]).any():  # past the longest path
            break
        total = total + step
    found = total @ shares
    if include_targets:
        found[: len(target_weights)] = target_weights
    return found


def scores(weights: Tensor, target_weights: Tensor, n_errors: int) -> Scores:
    """For weights as in `BaseGraph`."""
    shares, first_input = normalised(weights), len(weights) + n_errors
    reach = influence(shares, target_weights, include_targets=True)
    errors, inputs = reach[len(weights) : first_input].sum(), reach[first_input:].sum()
    # The errors' influence is also the weighted sum of all inputs that are error.
    return Scores(float(inputs / (inputs + errors)), float(1 - errors / reach.sum()))


def _among_largest(values: Tensor, share: float) -> Tensor:
    """The mask of the fewest values that make up this share of their sum."""
    ordered = values[values > 0].sort(descending=True).values
    if share == 1 or not len(ordered):
        return values > 0
    sums = ordered.double().cumsum(0)
    return values >= ordered[torch.searchsorted(sums, share * sums[-1])]


def _connected(has_edge: Tensor, is_fixed: Tensor) -> Tensor:
    """The nodes that are left once all dead ends have been dropped, one after another."""
    links, alive = has_edge.float(), torch.ones_like(is_fixed)
    while True:
        still = alive[: len(links)].float() @ links > 0
        still[: len(links)] &= links @ alive.float() > 0
        if torch.equal(still := alive & (still | is_fixed), alive):
            return alive
        alive = still


def _strongest(weights: Tensor, n: int | None) -> list[int]:
    return weights.abs().argsort(descending=True)[: int(weights.count_nonzero())][:n].tolist()
