"""Attribute a metric to features, and features to each other, through the real model.

No MLP is replaced. A node is a feature at one position, or the transcoder's error there, and writes
a vector w into its MLP's output y. Its attribution is <w, d metric / d y>: to first order, what the
metric would lose without it. An edge is the same with a later feature's activation as the metric,
so it counts every path between the two, through loaded layers and others alike.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.models.loading import tokenizer_of
from sae_lens_transcoders.models.parts import Model, readout_of
from sae_lens_transcoders.models.running import as_batch, hooked, logits_of, without_dropout
from sae_lens_transcoders.ops.sparse import Pattern
from sae_lens_transcoders.replacement.codes import activations_of, decoder_rows, sparse_code
from sae_lens_transcoders.replacement.hooks import by_layer, edit_mlp, free_site
from sae_lens_transcoders.transcoders.classes import predict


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


class _Layer:
    """All nodes of one layer: its active features, and then one error for each position."""

    def __init__(
        self, layer: int, transcoder: Transcoder, x: Tensor, y: Tensor, first: int
    ) -> None:
        self.layer, self.transcoder, self.x, self.y, self._first = layer, transcoder, x, y, first
        with torch.no_grad():
            code = sparse_code(transcoder, x[0, first:])
            self._error = y[0, first:].to(transcoder.device).float() - predict(
                transcoder, x[0, first:]
            )
            self._rows, self._features = code.indices()
            self._activations = code.values().float()
            used, columns = self._features.unique(return_inverse=True)
            self._writes = decoder_rows(transcoder, used).float()
        self._pattern = Pattern(self._rows, columns, (len(self._error), len(used)))
        self.n_features = len(self._features)
        self.n_nodes = self.n_features + len(self._error)

    def effects(self, gradient: Tensor) -> Tensor:
        """(nodes,), given a gradient with respect to y."""
        gradient = gradient[0, self._first :].to(self._error)
        features = self._activations * self._pattern.sample(gradient, self._writes)
        return torch.cat([features, (self._error * gradient).sum(1)]).cpu()

    def node(self, index: int, attribution: float) -> Node:
        if index >= self.n_features:
            row = index - self.n_features
            return Node(
                self.layer, self._first + row, None, float(self._error[row].norm()), attribution
            )
        position, feature = self._first + int(self._rows[index]), int(self._features[index])
        return Node(self.layer, position, feature, float(self._activations[index]), attribution)


def trace_circuit(
    model: Model,
    transcoders: Transcoder | Sequence[Transcoder],
    tokens: Tensor | list[int],
    metric: Callable[[Tensor], Tensor],
    n_nodes: int = 20,
    n_edges: int = 30,
    first_position: int = 1,
    last_logits_only: bool = False,
) -> Circuit:
    """The features and errors that matter most to a metric, and the strongest edges into them.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoders: For any of its layers.
        tokens: One prompt, (position,) or (1, position).
        metric: From the logits (1, position, vocabulary) to a scalar.
        n_nodes: How many to keep. Each feature among them costs one backward pass for its edges.
        n_edges: How many to keep.
        first_position: Earlier ones get no nodes. The very first is an attention sink.
        last_logits_only: Give the metric (1, 1, vocabulary), which saves gigabytes on long prompts.
    """
    tokens = as_batch(tokens)
    if not (loaded := by_layer(model, transcoders)) or torch.is_inference_mode_enabled():
        raise ValueError(
            "A circuit needs at least one transcoder, and gradients: no inference_mode."
        )
    if len(tokens) != 1 or not 0 <= first_position < tokens.shape[1]:
        raise ValueError(
            f"Give one prompt of over {first_position} tokens, not {tuple(tokens.shape)}."
        )
    with torch.enable_grad(), without_dropout(model), _frozen(model):
        layers, logits = _forward(model, loaded, tokens, first_position, last_logits_only)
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
        token_texts(tokenizer_of(model), tokens[0].tolist()),
        value.item(),
        [node(index) for index in kept],
        [Edge(kept.index(edge.source), kept.index(edge.target), edge.weight) for edge in edges],
        {one.layer: float(part[: one.n_features].sum()) for one, part in parts.items()},
        {one.layer: float(part[one.n_features :].sum()) for one, part in parts.items()},
    )


def _forward(
    model: Model, transcoders: dict[int, Transcoder], tokens: Tensor, first: int, last_only: bool
) -> tuple[list[_Layer], Tensor]:
    layers = []

    def record(layer: int, x: Tensor, y: Tensor) -> Tensor:
        # The graph starts at the first layer with a transcoder, since the weights are frozen.
        y = y if y.requires_grad else y.detach().requires_grad_()
        layers.append(_Layer(layer, transcoders[layer], x, y, first))
        return y

    with ExitStack() as stack:
        if last_only:
            unembed = readout_of(model)[1]
            stack.enter_context(unembed.register_forward_pre_hook(lambda _, x: x[0][:, -1:]))
        for layer, transcoder in transcoders.items():
            hooks = edit_mlp(free_site(model, transcoder), partial(record, layer))
            stack.enter_context(hooked(model, hooks))
        return layers, logits_of(model, tokens)


def _effects(value: Tensor, layers: list[_Layer]) -> Tensor:
    gradients = torch.autograd.grad(
        value, [layer.y for layer in layers], retain_graph=True, materialize_grads=True
    )
    return torch.cat([layer.effects(g) for layer, g in zip(layers, gradients, strict=True)])


def _edges_into(index: int, target: Node, layers: list[_Layer], n_edges: int) -> list[Edge]:
    earlier = [layer for layer in layers if layer.layer < target.layer]
    if target.feature is None or not earlier:
        return []
    own = layers[len(earlier)]
    feature = torch.tensor([target.feature], device=own.transcoder.device)
    activation = activations_of(own.transcoder, own.x[:, target.position], feature)
    weights = _effects(activation.sum(), earlier)
    return [Edge(source, index, float(weights[source])) for source in _strongest(weights, n_edges)]


def _strongest(values: Tensor, count: int) -> list[int]:
    return values.abs().topk(min(count, int(values.count_nonzero()))).indices.tolist()


@contextmanager
def _frozen(model: Model) -> Iterator[None]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
