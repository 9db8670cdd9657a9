"""Which heads carry an edit of the prompt to the last token, and which features act on it there."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from sae_lens_transcoders.data.words import content_of, span_name, spans_by_role
from sae_lens_transcoders.decisions.branches import Part, Parts, Tail, Variant
from sae_lens_transcoders.decisions.contrast import margin_of, scores_of
from sae_lens_transcoders.decisions.heads import by_head, patching_heads
from sae_lens_transcoders.graphs.annotated import AnnotatedGraph
from sae_lens_transcoders.replacement.layer_state import FeatureEdit

N_TRIED, N_HEADS, N_FEATURES = 16, 6, 8


@dataclass(frozen=True)
class CarryingHead:
    layer: int
    head: int
    push: float
    """The margin that is lost when it alone gives the output that it has after the edit."""
    spans: dict[str, float]
    """Its attention from the last token, the largest first. Empty for linear attention."""
    tokens: list[tuple[str, float]]
    """The tokens that get most of it, the template's own aside."""


@dataclass(frozen=True)
class CheckedFeature:
    layer: int
    feature: int
    label: str
    activation: float
    predicted: float
    """What it adds to the margin, by the graph."""
    push: float
    """The margin that is lost when it is ablated."""


def carrying_heads(
    tail: Tail, tokens: list[str], token: int, edited: Parts, sign: float
) -> tuple[list[CarryingHead], float]:
    """The heads that lose most of `sign` x the margin, and what all of them lose together.

    The last token is the same in both prompts, so all of the difference reaches it through heads.
    """
    trace, gradients = tail.run()[0], tail.gradients(margin_of(token))
    products = {
        p: g * (trace.parts[p] - edited[p]) for p, g in gradients.items() if p.kind == "heads"
    }
    estimates, margin = by_head(tail.runner, products), scores_of(trace.logits, token).margin

    def lost(groups: list[list[tuple[int, int]]]) -> list[float]:
        logits = tail.run([patching_heads(tail.runner, heads, edited) for heads in groups])[1]
        return (margin - scores_of(logits, token).margin).tolist()

    tried = sorted(estimates, key=lambda head: -sign * estimates[head])[:N_TRIED]
    pushes = dict(zip(tried, lost([[head] for head in tried]), strict=True))
    best = sorted((h for h in tried if sign * pushes[h] > 0), key=lambda h: -sign * pushes[h])[
        :N_HEADS
    ]
    heads = [
        CarryingHead(
            layer,
            head,
            pushes[layer, head],
            *_looks(tokens, trace.parts.get(Part("pattern", layer)), head),
        )
        for layer, head in best
    ]
    return heads, lost([best])[0]


def _looks(
    tokens: list[str], pattern: Tensor | None, head: int
) -> tuple[dict[str, float], list[tuple[str, float]]]:
    if pattern is None:
        return {}, []
    shares, by_span = pattern[head].tolist(), Counter[str]()
    by_span["first token"], words = shares[0], []
    for span, role in spans_by_role(tokens):
        content = content_of(tokens, span)
        by_span[span_name(span, role)] += (own := sum(shares[at] for at in content))
        marks = sum(shares[max(1, span.start) : span.end]) - own
        by_span[f"template's marks around {span_name(span, role)}"] += marks
        words += [(tokens[at], shares[at]) for at in content]
    return dict(by_span.most_common()), sorted(words, key=lambda pair: -pair[1])[:3]


def checked_features(tail: Tail, graph: AnnotatedGraph, token: int) -> list[CheckedFeature]:
    """The last token's features with the largest effects in the graph, each really ablated."""
    effects = {node: float(graph.effects[graph.index(node)]) for node in graph.features}
    nodes = [node for node in effects if node.position == len(graph.tokens) - 1]
    nodes, zero = sorted(nodes, key=lambda node: -abs(effects[node]))[:N_FEATURES], torch.zeros(())
    numbers = (tail.replacement.transcoders.features({n.layer: n.number}) for n in nodes)
    edits = ({n: FeatureEdit(own, zero, zero) for n, own in one.items()} for one in numbers)
    trace, logits = tail.run([Variant(features=edit) for edit in edits])
    pushes = scores_of(trace.logits, token).margin - scores_of(logits, token).margin
    found = [
        CheckedFeature(
            node.layer, node.number, graph.label(node), node.activation, effects[node], push
        )
        for node, push in zip(nodes, pushes.tolist(), strict=True)
    ]
    return sorted(found, key=lambda one: -abs(one.push))
