"""Attribute a metric to features, and features to each other, through the real model.

No MLP is replaced. A node is a feature at one position, or the transcoder's error there, and writes
a vector w into its MLP's output y. Its attribution is <w, d metric / d y>: to first order, what the
metric would lose without it. An edge is the same with a later feature's activation as the metric,
so it counts every path between the two, through loaded layers and others alike. A cross-layer
feature's are summed over all the outputs that it writes to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor, nn

from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.data.prompts import Prompts, tokenize_one
from sae_lens_transcoders.graphs.lazy_logits import LazyLogits
from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.ops.sparse import Pattern
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders


@dataclass(frozen=True)
class Node:
    layer: int
    position: int
    feature: int | None
    """None for the transcoder's error."""
    activation: float
    """For an error, its norm."""
    attribution: float


@dataclass(frozen=True)
class Edge:
    source: int
    """An index into `nodes`, like `target`."""
    target: int
    weight: float
    """How much of the target's activation is due to the source."""


@dataclass(frozen=True)
class Circuit:
    tokens: list[str]
    metric: float
    nodes: list[Node]
    """The strongest first, followed by any that are only the source of a strong edge."""
    edges: list[Edge]
    feature_totals: dict[int, float]
    """By layer, the attribution of all features at the positions considered."""
    error_totals: dict[int, float]
    model: str
    metric_name: str = "the metric"


class _Layer:
    """All nodes of one layer: its active features, and then one error for each position."""

    def __init__(
        self,
        replacement: ReplacementModel,
        forward_pass: ForwardPass,
        layer: int,
        y: Tensor,
        positions: range,
    ) -> None:
        """The nodes are at `positions`, which are the last ones of the pass."""
        self.layer, self.state, self.y = layer, replacement.state(forward_pass, layer), y
        self._positions = positions
        mask = (torch.arange(y.shape[1]) >= y.shape[1] - len(positions))[None]
        if self.state.is_hooked:  # its one code is kept, and edges need that code's gradient
            next(self.state.chunks())
        with torch.no_grad():
            sources = [state.at(mask) for state in replacement.sources(forward_pass, layer)]
            output = replacement.reconstruction(sources).float()
            self._error = (
                y[mask].to(output)
                - output
                - forward_pass.edit_total(layer).expand_as(y)[mask].to(output)
            )
            code = self.state.sparse_code(mask)
            self._rows, self._features = code.indices()
            self._activations = code.values().float()
        used, self._pattern = Pattern(
            self._rows, self._features, (len(code), code.shape[1])
        ).compacted()
        # Gathered each time, since a cross-layer transcoder's rows might not fit in memory.
        self._writes = partial(replacement.transcoders.writes, layer, used)
        self.n_features = len(self._features)
        self.n_nodes = self.n_features + len(self._error)

    @torch.no_grad()
    def effects(self, gradients: dict[int, Tensor]) -> Tensor:
        """(nodes,), given by layer the gradient with respect to y, wherever that is not zero."""

        def gradient(layer: int) -> Tensor:
            return gradients[layer][0, -len(self._positions) :].to(self._error)

        reaching = takewhile(lambda write: write[0] in gradients, self._writes())
        slopes = sum(self._pattern.sample(gradient(layer), rows) for layer, rows in reaching)
        errors = (self._error * gradient(self.layer)).sum(1)
        return torch.cat([self._activations * slopes, errors]).cpu()

    def node(self, index: int, attribution: float) -> Node:
        if index >= self.n_features:
            row = index - self.n_features
            return Node(
                self.layer, self._positions[row], None, float(self._error[row].norm()), attribution
            )
        position, feature = self._positions[self._rows[index]], int(self._features[index])
        return Node(self.layer, position, feature, float(self._activations[index]), attribution)

    def activation(self, position: int, feature: int) -> Tensor:
        """With its gradient, which involves only this feature's weights."""
        mask = torch.zeros(self.y.shape[:2], dtype=torch.bool)
        mask[0, position - self._positions.stop] = True
        return self.state.activations(mask, self._features.new_tensor([feature])).sum()


def trace_circuit(
    model: nn.Module,
    transcoders: Transcoders,
    tokens: Prompts,
    metric: Callable[[Tensor], Tensor],
    n_nodes: int = 20,
    n_edges: int = 30,
    first_position: int = 1,
    last_logits_only: bool = False,
) -> Circuit:
    """The features and errors that matter most to a metric, and the strongest edges into them.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoders: One, or a set for any of its layers.
        tokens: One prompt: token ids, a text or a conversation.
        metric: From the logits (1, position, vocabulary) to a scalar. If it indexes them as in
            `logits[0, -1]`, only those positions' are computed.
        n_nodes: How many to keep. Each feature among them costs one backward pass for its edges.
        n_edges: How many to keep.
        first_position: Earlier ones get no nodes. The very first is an attention sink.
        last_logits_only: Give the metric (1, 1, vocabulary). The tokens before `first_position`
            can then run without gradients, which saves memory on a long prompt.
    """
    replacement = ReplacementModel(model, transcoders)
    adapter = replacement.adapter
    tokens = tokenize_one(tokens, adapter, replacement.transcoders.template_date)
    if not replacement.transcoders or torch.is_inference_mode_enabled():
        raise ValueError(
            "A circuit needs at least one transcoder, and gradients: no inference_mode."
        )
    if not 0 <= first_position < tokens.shape[1]:
        raise ValueError(
            f"Give one prompt of over {first_position} tokens, not {tuple(tokens.shape)}."
        )
    with torch.enable_grad(), adapter.exclusive_eval(), adapter.without_weight_gradients():
        layers, logits = _forward(replacement, tokens, first_position, last_logits_only)
        if (value := metric(logits)).numel() != 1 or not value.requires_grad:
            raise ValueError("The metric must be one number, computed from the logits with torch.")
        attributions = _effects(value, layers)
        owners = [(layer, i) for layer in layers for i in range(layer.n_nodes)]

        def node(index: int) -> Node:
            return owners[index][0].node(owners[index][1], float(attributions[index]))

        kept = _strongest(attributions, n_nodes)
        edges = [
            edge for index in kept for edge in _edges_into(index, node(index), layers, n_edges)
        ]
    edges = sorted(edges, key=lambda edge: -abs(edge.weight))[:n_edges]
    kept = list(dict.fromkeys([*kept, *(edge.source for edge in edges)]))
    parts = dict(zip(layers, attributions.split([layer.n_nodes for layer in layers]), strict=True))
    return Circuit(
        token_texts(adapter.tokenizer, tokens[0].tolist()),
        value.item(),
        [node(index) for index in kept],
        [Edge(kept.index(edge.source), kept.index(edge.target), edge.weight) for edge in edges],
        {one.layer: float(part[: one.n_features].sum()) for one, part in parts.items()},
        {one.layer: float(part[one.n_features :].sum()) for one, part in parts.items()},
        public_name(adapter.name),
    )


def _forward(
    replacement: ReplacementModel, tokens: Tensor, first: int, last_only: bool
) -> tuple[list[_Layer], Tensor]:
    model, positions, layers = replacement.adapter, range(first, tokens.shape[1]), []
    forward = partial(model.logits, tokens)
    if (
        last_only
        and first > max(prefix.MAX_EXTENSION, len(positions))
        and prefix.can_run_in_parts(model)
    ):
        state = prefix.extended(model, None, tokens[0, :first].tolist())
        forward = partial(prefix.logits_after, model, state, tokens[:, first:])

    def record(layer: int, forward_pass: ForwardPass, y: Tensor) -> Tensor:
        # The graph starts at the first layer with a transcoder, since the weights are frozen.
        y = y if y.requires_grad else y.detach().requires_grad_()
        layers.append(_Layer(replacement, forward_pass, layer, y, positions))
        return y.clone()  # which the model may change in place

    sites = map(replacement.writing_site, replacement.transcoders.layers)
    with replacement.running([(site, partial(record, site.layer)) for site in sites]):
        hidden = model.hidden(forward)
    return layers, LazyLogits.of(hidden[:, -1:] if last_only else hidden, model.readout)


def _effects(value: Tensor, layers: list[_Layer]) -> Tensor:
    gradients = torch.autograd.grad(
        value, [layer.y for layer in layers], retain_graph=True, materialize_grads=True
    )
    by_layer = {layer.layer: one for layer, one in zip(layers, gradients, strict=True)}
    return torch.cat([layer.effects(by_layer) for layer in layers])


def _edges_into(index: int, target: Node, layers: list[_Layer], n_edges: int) -> list[Edge]:
    earlier = [layer for layer in layers if layer.layer < target.layer]
    if target.feature is None or not earlier:
        return []
    weights = _effects(layers[len(earlier)].activation(target.position, target.feature), earlier)
    return [Edge(source, index, float(weights[source])) for source in _strongest(weights, n_edges)]


def _strongest(values: Tensor, count: int) -> list[int]:
    return values.abs().topk(min(count, int(values.count_nonzero()))).indices.tolist()
