"""One prompt's frozen model with its sources and targets, checked against the real pass."""

from dataclasses import replace
from math import isclose

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.edges import Edges, Probes, edges_into
from sae_lens_transcoders.graphs.frozen.model import freeze
from sae_lens_transcoders.graphs.graph import BaseGraph, Node
from sae_lens_transcoders.graphs.sources import LayerSources, Sources
from sae_lens_transcoders.graphs.targets import Target
from sae_lens_transcoders.models.adapter import device_of
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.transcoders.sae_lens_formula import ModuleFormula


class LinearisedPrompt:
    """Makes probes for targets and features, and gives the edges into them."""

    def __init__(self, replacement: ReplacementModel, tokens: Tensor) -> None:
        self._replacement, self._is_whole = replacement, True
        model, transcoders = replacement.adapter, replacement.transcoders
        _require_plain(replacement)
        self._xs: dict[int, Tensor] = {}
        layers: dict[int, LayerSources] = {}

        def read(reading: Reading) -> None:
            layers[reading.state.layer] = LayerSources.of(replacement, reading)
            self._xs[reading.state.layer] = reading.state.x[0]

        with replacement.reading(transcoders.layers, read, stop=False):
            self.frozen = freeze(model, tokens, first := min(transcoders.layers, default=0))
        self.sources = Sources(self.frozen, transcoders, layers, first)
        self.logits = model.readout(self.frozen.last_hidden.to(model.dtype)[None, None])[0, 0]
        self._tolerance = max(2e-4, 4 * torch.finfo(model.dtype).eps)

    @classmethod
    def for_graph(cls, replacement: ReplacementModel, graph: BaseGraph) -> LinearisedPrompt:
        """Refuses a model or transcoders that do not give the graph's own values."""
        model, layers = replacement.adapter, replacement.transcoders.layers
        complaint = ValueError("The graph was made with another model or other transcoders.")
        own_layers, own_norms = zip(*graph.error_norms, strict=True)
        if model.n_layers != graph.n_layers or tuple(layers) != own_layers:
            raise complaint
        prompt, rows = (
            cls(replacement, torch.tensor([graph.token_ids])),
            graph.nodes[: len(graph.weights)],
        )
        prompt.keep_only_graph()
        if not all(
            isclose(a, b, rel_tol=0.02)
            for (_, a), b in zip(prompt.error_norms, own_norms, strict=True)
        ):
            raise complaint
        some = [*rows[:1], *{node.layer: node for node in rows[len(graph.targets) :]}.values()]
        values = torch.cat([prompt.node_probe(graph, node)[1] for node in some]).cpu()
        expected = torch.tensor([node.activation for node in some])
        if not ((values - expected).abs() <= 0.1 * expected.abs() + 0.01 * expected.norm()).all():
            raise complaint
        return prompt

    @property
    def error_norms(self) -> list[tuple[int, float]]:
        """Without the first position, whose huge error would hide the others."""
        layers = self._replacement.transcoders.layers
        return [(n, float(self.sources.layers[n].error[1:].norm())) for n in layers]

    def token_attribution(self, target: Target) -> list[float]:
        """The edges from the tokens, in the model with all its MLPs linearised."""
        (edges,) = self.edges(*self.target_probe(target), self._without_transcoders())
        return edges.weights[0, :, 0].tolist()

    def keep_only_graph(self) -> None:
        """Free the linearised MLPs that no edge goes through. They take most of the memory."""
        self._is_whole, blocks = False, self.frozen.blocks
        for layer in (*range(self.sources.first_layer), *self.sources.layers):
            blocks[layer] = replace(blocks[layer], mlp=None)

    def node_probe(self, graph: BaseGraph, node: Node) -> tuple[Probes, Tensor]:
        """A target's or a feature's probe, and its value (1,) in the real pass."""
        own = Target("feature", "", node.layer, node.position, number=node.number)
        return self.target_probe(graph.targets[node.number] if node.kind == "target" else own)

    def target_probe(self, target: Target) -> tuple[Probes, Tensor]:
        """The target's probe, and its value (1,) in the real pass."""
        frozen, device = self.frozen, self.frozen.last_hidden.device
        positions = torch.tensor([target.position], device=device)
        if target.kind == "feature":
            return self.feature_probes(
                target.layer, positions, positions.new_tensor([target.number])
            )
        vector, bias = (part.to(device)[None].clone() for part in target.readout(self._replacement))
        if target.kind == "direction":
            value = vector @ frozen.blocks[target.layer].last_input
        else:
            value = vector @ frozen.last_hidden + bias
            vector = frozen.final_norm.backward(vector[None], bias, positions)[0]
        return Probes(positions.new_tensor([2 * target.layer]), positions, vector, bias), value

    def feature_probes(
        self, layer: int, positions: Tensor, features: Tensor
    ) -> tuple[Probes, Tensor]:
        """Some features' probes, and their pre-activations in the real pass."""
        formula, x = (
            self._replacement.transcoders.formula(layer),
            self._xs[layer][positions].float(),
        )
        features = features.to(formula.b_enc.device)
        rows, biases = formula.W_enc[features].to(x), formula.b_enc[features].to(x)
        values, (norm, is_before_attention) = (rows * x).sum(1) + biases, self.sources.reader(layer)
        vectors = norm.backward(rows[:, None], biases, positions)[:, 0]
        depths = torch.full_like(positions, 2 * layer + (not is_before_attention))
        return Probes(depths, positions, vectors, biases), values

    def edges(self, probes: Probes, values: Tensor, sources: Sources | None = None) -> list[Edges]:
        """Refuses unless the edges and the bias of each probe add up to its real value."""
        found = list(edges_into(sources or self.sources, probes))
        if not all(self._adds_up(edges, values) for edges in found):
            where = self._first_wrong_layer() if self._is_whole else ""
            raise ValueError(
                f"The frozen model does not reproduce this {self._replacement.adapter.family} model"
                f"{where}, so its graph would be wrong."
            )
        return found

    def _without_transcoders(self) -> Sources:
        return Sources(self.frozen, self._replacement.transcoders, {}, first_layer=0)

    def _adds_up(self, edges: Edges, values: Tensor) -> bool:
        miss = edges.weights.sum((1, 2)) + edges.biases - values[edges.probes]
        return bool((miss.abs() <= self._tolerance * (edges.sizes + edges.biases.abs())).all())

    def _first_wrong_layer(self) -> str:
        sources, last = self._without_transcoders(), len(self.sources.inputs) - 1
        for layer, block in enumerate(self.frozen.blocks):
            direction = tuple(block.last_input.tolist())
            probe, value = self.target_probe(
                Target("direction", "", layer, last, direction=direction)
            )
            if not self._adds_up(next(edges_into(sources, probe)), value):
                return f" in layer {layer - 1}"
        return " in its last layer or its final norm"


def _require_plain(replacement: ReplacementModel) -> None:
    model, transcoders = replacement.adapter, replacement.transcoders
    if model.hugging_face is None:
        raise ValueError(
            "A graph needs a TransformerBridge or a Hugging Face model: see `load_model`."
        )
    if model.has_hooks or any(
        isinstance(transcoders.formula(n), ModuleFormula) for n in transcoders.layers
    ):
        raise ValueError(
            "A graph needs a model and transcoders without hooks, and transcoders that neither "
            "normalise their input nor rescale their activations."
        )
    if len({device_of(part) for part in (*model.block_modules, model.unembedding)}) > 1:
        raise ValueError("A graph needs the whole model on one device.")
    for site in map(replacement.writing_site, transcoders.layers):
        if site.write not in (site.block.y, site.block.normed_y):
            raise ValueError(
                f"A graph needs transcoders that write an MLP's output, not {site.write.name}."
            )
