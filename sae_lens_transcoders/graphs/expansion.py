"""Choose the features that a graph expands, greedily by influence, and collect their edges."""

import math
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from sae_lens_transcoders.graphs import graph
from sae_lens_transcoders.graphs.edges import Edges, Probes
from sae_lens_transcoders.graphs.graph import Node
from sae_lens_transcoders.graphs.linearised import LinearisedPrompt
from sae_lens_transcoders.graphs.targets import Target

N_ROUNDS = 4
"""After each, influence is computed again, and the features behind the new ones can be chosen."""
MIN_PER_ROUND = 16
"""On a long prompt, a round of fewer would take as long."""
MAX_EDGES, MAX_EDGES_OF_ALL_FEATURES = 2**32, 2**30


class Expansion:
    """The edges from all sources into the targets and the features chosen so far, its "rows"."""

    def __init__(self, prompt: LinearisedPrompt, targets: list[Target]) -> None:
        self._prompt, self._sources, self._targets = prompt, prompt.sources, targets
        self._features, self._activations = map(self._sources.table, ("features", "activations"))
        self._starts = self._features.new_tensor(list(self._sources.error_columns.values()))
        self._positions, self._columns = self._features.new_zeros(2, 0)
        self._edges: list[Edges] = []
        self._values = self._activations.new_zeros(0)
        self.target_weights = self._values.new_tensor([target.weight for target in targets])
        self.n_active = int(self._activations.count_nonzero())
        probes, values = zip(*map(prompt.target_probe, targets), strict=True)
        self._add_rows(Probes.cat(list(probes)), torch.cat(values))

    def grow(self, max_nodes: int | None, progress: bool) -> None:
        wanted = self.n_active if max_nodes is None else min(max_nodes, self.n_active)
        if wanted * self._features.numel() > (
            MAX_EDGES_OF_ALL_FEATURES if max_nodes is None else MAX_EDGES
        ):
            raise ValueError(
                f"{wanted:,} nodes with {self._features.numel():,} possible sources each would not "
                "fit in memory. Lower `max_nodes`."
            )
        per_round = max(MIN_PER_ROUND, math.ceil(wanted / N_ROUNDS))
        with tqdm(desc="Expanding", total=wanted, unit="feature", disable=not progress) as bar:
            while n_left := wanted - len(self._positions):
                found = (self._activations != 0).float()
                if wanted < self.n_active:
                    found *= self._influence_of_sources()
                found[self._positions, self._columns] = 0
                n_new = min(n_left, per_round, int(found.count_nonzero()))
                if not n_new:
                    break
                self._expand(*torch.unravel_index(found.flatten().topk(n_new).indices, found.shape))
                bar.update(n_new)

    def nodes(self, token_ids: list[int], weights: Tensor) -> list[Node]:
        """In the order of a graph's, whose `weights` these are."""
        sources, n_targets = self._sources, len(self._targets)
        biases = self._by_row([edges.biases for edges in self._edges]).tolist()
        totals = self._by_row([edges.weights.sum((1, 2)) for edges in self._edges])
        omitted, values = (totals - weights.sum(1)).tolist(), self._values.tolist()
        places: list[Any] = [
            ("target", t.layer, t.position, i) for i, t in enumerate(self._targets)
        ]
        numbers = self._features[self._positions, self._columns].tolist()
        features = zip(
            self._layers_of(self._columns).tolist(), self._positions.tolist(), numbers, strict=True
        )
        places += [("feature", *place) for place in features]
        if len(places) - n_targets == self.n_active:
            omitted = [0.0] * len(places)  # and not the sums' rounding
        nodes = [
            Node(*place, *row) for place, *row in zip(places, values, biases, omitted, strict=True)
        ]
        for layer, own in sources.layers.items():
            norms = own.error.norm(dim=1).tolist()
            nodes += [
                Node("error", layer, position, -1, norm) for position, norm in enumerate(norms)
            ]
        inputs = enumerate(zip(token_ids, sources.inputs.norm(dim=1).tolist(), strict=True))
        return nodes + [Node("input", sources.first_layer, at, *one) for at, one in inputs]

    def weights(self) -> tuple[Tensor, Tensor]:
        """The edges (rows, nodes), and a copy in which unexpanded features count as error."""
        length, n_rows, n_layers = len(self._features), len(self._values), len(self._starts)
        found = self._values.new_zeros(n_rows, n_rows + (n_layers + 1) * length)
        found[:, :n_rows] = self._among_rows()
        others, merged = found[:, n_rows:].unflatten(1, (-1, length)), found.clone()
        merged_others = merged[:, n_rows:].unflatten(1, (-1, length))
        columns = torch.cat([self._starts, self._starts.new_zeros(1)])
        is_other = torch.ones_like(self._activations).index_put_(
            (self._positions, self._columns), self._values.new_zeros(())
        )
        owner = self._places_of(torch.arange(is_other.shape[1]).to(columns)) % (n_layers + 1)
        to_owner = torch.nn.functional.one_hot(owner, n_layers + 1).to(is_other)
        for rows, weights, *_ in self._edges:
            n_positions, n_columns = weights.shape[1:]
            seen = (columns < n_columns).nonzero()[:, 0]
            others[rows[:, None], seen, :n_positions] = weights[:, :, columns[seen]].mT
            summed = (weights * is_other[:n_positions, :n_columns]) @ to_owner[:n_columns]
            merged_others[rows, :, :n_positions] = summed.mT
        return found, merged

    def _layers_of(self, columns: Tensor) -> Tensor:
        return columns.new_tensor(list(self._sources.layers))[self._places_of(columns)]

    def _places_of(self, columns: Tensor) -> Tensor:
        """The place of each column's layer among the sources' layers; for the input, -1."""
        return torch.bucketize(columns, self._starts, right=True) - 1

    def _expand(self, positions: Tensor, columns: Tensor) -> None:
        columns, order = columns.sort(stable=True)
        positions, layers, found = positions[order], self._layers_of(columns), []
        for layer in layers.unique().tolist():
            own, slots = positions[layers == layer], columns[layers == layer]
            found.append(self._prompt.feature_probes(layer, own, self._features[own, slots]))
        self._positions = torch.cat([self._positions, positions])
        self._columns = torch.cat([self._columns, columns])
        self._add_rows(Probes.cat([one[0] for one in found]), torch.cat([one[1] for one in found]))

    def _add_rows(self, probes: Probes, values: Tensor) -> None:
        found = self._prompt.edges(probes, values)
        self._edges += [edges._replace(probes=edges.probes + len(self._values)) for edges in found]
        self._values = torch.cat([self._values, values])

    def _by_row(self, parts: list[Tensor]) -> Tensor:
        """One value for each probe of each `Edges`, put in the order of the rows."""
        return torch.cat(parts)[torch.cat([edges.probes for edges in self._edges]).argsort()]

    def _among_rows(self) -> Tensor:
        """(rows, rows): the edges from the chosen features."""
        n_targets, found = (
            len(self._targets),
            self._values.new_zeros(len(self._values), len(self._values)),
        )
        for rows, weights, *_ in self._edges:
            is_seen = (self._positions < weights.shape[1]) & (self._columns < weights.shape[2])
            seen = is_seen.nonzero()[:, 0]
            found[rows[:, None], n_targets + seen] = weights[
                :, self._positions[seen], self._columns[seen]
            ]
        return found

    def _influence_of_sources(self) -> Tensor:
        """(position, columns), by the paths through the rows so far."""
        totals = self._by_row([edges.sizes for edges in self._edges]).clamp_min(1e-10)
        shares = self._among_rows().abs_() / totals[:, None]
        factors = graph.influence(shares, self.target_weights, include_targets=True) / totals
        found = torch.zeros_like(self._activations)
        for rows, weights, *_ in self._edges:
            part = factors[rows] @ weights.flatten(1).abs()
            found[: weights.shape[1], : weights.shape[2]] += part.view(weights.shape[1:])
        return found
