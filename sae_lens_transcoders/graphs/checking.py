"""Check a graph by intervening: change nodes in the real model, beside what the graph predicts."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from sae_lens_transcoders.graphs.graph import BaseGraph, Edge, Node
from sae_lens_transcoders.graphs.linearised import LinearisedPrompt
from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.models.points import Point
from sae_lens_transcoders.models.precision import warn_of_16_bits
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.layer_state import FeatureEdit
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.sites import mlp_site
from sae_lens_transcoders.transcoders.sets import Transcoders

Group = Node | Iterable[Node]


class Effect(NamedTuple):
    """What changing some nodes does to a target's value."""

    nodes: list[Node]
    predicted: float
    measured: float


@torch.no_grad()
def intervene(
    model: nn.Module,
    transcoders: Transcoders,
    graph: BaseGraph,
    groups: Node | Sequence[Group] | Mapping[Any, Group],
    factor: float = 0.0,
    *,
    target: int = 0,
    progress: bool = False,
) -> Any:
    """Change nodes in the real model, with nothing held fixed. Gives an `Effect` for each group.

    Args:
        model: The model of the graph, and `transcoders` its transcoders.
        graph: From `attribute`, pruned or not.
        groups: A list or dict, each entry a node or a list of nodes that are changed together. The
            result has the same form. Features, errors and inputs can all be changed.
        factor: Each node is set to this multiple of what it was: 0 ablates it, and 2 doubles it.
        target: Which of the graph's targets to measure.
        progress: Show a progress bar.
    """
    if isinstance(groups, str | Edge):
        raise ValueError(f"Give nodes, such as `graph.features[0]`, not {groups!r:.60}.")
    if isinstance(groups, Node):
        return intervene(model, transcoders, graph, [groups], factor, target=target)[0]
    named = groups if isinstance(groups, Mapping) else dict(enumerate(groups))
    members = {name: _members(graph, group) for name, group in named.items()}
    if not 0 <= target < len(graph.targets) or not torch.isfinite(torch.tensor(factor)):
        raise ValueError(f"Give a finite factor, and a target from 0 to {len(graph.targets) - 1}.")
    replacement = ReplacementModel(model, transcoders)
    warn_of_16_bits(replacement.adapter.dtype)
    first = min((node.position for group in members.values() for node in group), default=0)
    with replacement.adapter.exclusive_eval():
        run = _RealRun(replacement, graph, target, first)
        with lower_blocks_once(replacement.adapter, replacement.transcoders.layers[0]):
            clean = run.value([], 1)
            effects = {
                name: Effect(
                    group,
                    predicted_change(graph, group, factor, target),
                    run.value(group, factor) - clean,
                )
                for name, group in tqdm(members.items(), desc="Intervening", disable=not progress)
            }
    return effects if isinstance(groups, Mapping) else list(effects.values())


def _members(graph: BaseGraph, group: Group) -> list[Node]:
    indices = map(
        graph.index,
        [group] if isinstance(group, Node) or not isinstance(group, Iterable) else group,
    )
    nodes = [graph.nodes[index] for index in dict.fromkeys(indices)]
    if any(node.kind == "target" for node in nodes):
        raise ValueError("A target is only measured. Change features, errors or inputs.")
    return nodes


def predicted_change(graph: BaseGraph, nodes: list[Node], factor: float, target: int) -> float:
    """Carry the change along the graph's edges. An active feature stops at zero."""
    first, n_rows = len(graph.targets), len(graph.weights)
    activations = torch.tensor([node.activation for node in graph.nodes[first:n_rows]])
    fixed = torch.tensor([graph.index(node) for node in nodes], dtype=torch.long)
    # Each node's change, as a multiple of its activation.
    changes = torch.zeros(len(graph.nodes)).index_fill(0, fixed, factor - 1)
    for _ in {node.layer for node in graph.nodes[first:n_rows]}:  # each step settles a layer
        relative = graph.weights[first:] @ changes / activations
        changes[first:n_rows] = relative.clamp_min(-1).where(activations > 0, relative)
        changes[fixed] = factor - 1
    return float(graph.weights[target] @ changes)


class _RealRun:
    """Runs the prompt from position `first` on, with nodes changed, and reads the target."""

    def __init__(
        self, replacement: ReplacementModel, graph: BaseGraph, target: int, first: int
    ) -> None:
        self._replacement, self._target, model = (
            replacement,
            graph.targets[target],
            replacement.adapter,
        )
        self._sources = LinearisedPrompt.for_graph(replacement, graph).sources
        ids, first = graph.token_ids, min(first, self._target.position)
        is_near_end = len(ids) - first <= prefix.MAX_EXTENSION
        self._first = first if is_near_end and prefix.can_run_in_parts(model) else 0
        state = prefix.extended(model, None, ids[: self._first])
        self._forward = partial(
            prefix.logits_after, model, state, torch.tensor([ids[self._first :]])
        )

    def value(self, nodes: list[Node], factor: float) -> float:
        replacement, model, target = self._replacement, self._replacement.adapter, self._target
        layers, seen = self._sources.layers, list[Tensor]()
        sites = {n: own.site or mlp_site(model, n) for n, own in layers.items()}

        def with_added(value: Tensor, kind: str, layer: int, vectors: Tensor) -> Tensor:
            positions = [
                node.position for node in nodes if (node.kind, node.layer) == (kind, layer)
            ]
            added = torch.zeros_like(value)
            added[0, [at - self._first for at in positions]] = (factor - 1) * vectors[positions].to(
                value
            )
            return value + added

        def at_y(layer: int, forward_pass: ForwardPass, y: Tensor) -> Tensor:
            if (target.kind, target.layer) == ("feature", layer):
                seen.append(forward_pass.x(sites[layer]))
            for node in (one for one in nodes if (one.kind, one.layer) == ("feature", layer)):
                mask = (torch.arange(y.shape[1]) == node.position - self._first)[None]
                numbers = replacement.transcoders.features({layer: node.number})[layer]
                edit = FeatureEdit(
                    numbers, torch.zeros(()), torch.tensor([factor * node.activation])
                )
                replacement.state(forward_pass, layer).edit(edit, mask)
            for state in replacement.sources(forward_pass, layer) if layers[layer].site else ():
                y = forward_pass.write(state, layer, y)
            return with_added(y, "error", layer, layers[layer].error)

        lowest, blocks = self._sources.first_layer, model.block_modules
        with ExitStack() as stack:
            change_inputs = partial(
                with_added, kind="input", layer=lowest, vectors=self._sources.inputs
            )
            stack.enter_context(Point(blocks[lowest], "input").attach(change_inputs))
            if target.kind == "direction":
                stack.enter_context(Point(blocks[target.layer], "input").attach(seen.append))
            stack.enter_context(
                replacement.running((site, partial(at_y, n)) for n, site in sites.items())
            )
            seen.append(model.hidden(self._forward))
        vector, bias = target.readout(replacement)
        return float(seen[0][0, target.position - self._first].to(vector) @ vector + bias)
