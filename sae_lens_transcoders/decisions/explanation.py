"""The whole analysis of a contrast, from the parts in this package."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from sae_lens_transcoders.data.pairs import Pair
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.decisions import causal, intervals
from sae_lens_transcoders.decisions.ablations import Ablation, ablate_direction, ablate_scaffold
from sae_lens_transcoders.decisions.attribution import Attribution, Feature, LayerShares
from sae_lens_transcoders.decisions.checks import Check, Checks
from sae_lens_transcoders.decisions.contrast import Contrast, scores_of
from sae_lens_transcoders.decisions.generations import Generation, generations
from sae_lens_transcoders.decisions.intervals import Estimate
from sae_lens_transcoders.decisions.mechanism import Mechanism, dissect
from sae_lens_transcoders.decisions.swaps import Swap, Swaps, gap_closed
from sae_lens_transcoders.decisions.vector import Vector, require_vector_layer
from sae_lens_transcoders.features.cards import Profiles
from sae_lens_transcoders.features.index.reading import StoredIndex
from sae_lens_transcoders.features.profiles import profile_features
from sae_lens_transcoders.graphs.circuits import Circuit, trace_circuit
from sae_lens_transcoders.transcoders.sets import Transcoders

N_CONTEXT_PAIRS = 4
FEW_PAIRS = 5
MAX_CIRCUIT_TOKENS = 512
"""Gradients take memory for every token, so a circuit covers only the end of a long prompt."""


@dataclass(frozen=True)
class Explanation:
    """Fitted and selected on the training pairs; scores and checks are on the held-out ones."""

    model: str
    token: str
    layer: int
    sufficiency: float | None
    """On the raw logit, as in the paper. None if that does not differ between the two sides."""
    necessity: float | None
    patch_recovery: float | None
    pairs: dict[str, int]
    logit_gap: Estimate
    margin_gap: Estimate
    vector: Vector
    vector_norm: float
    scores: causal.VectorScores
    sweep: list[causal.SweepPoint]
    verb_sweep: list[causal.SweepPoint]
    formation: causal.Formation
    generations: list[Generation]
    notes: list[str]
    layers: list[LayerShares] = field(default_factory=list)
    features: list[Feature] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    swaps: list[Swap] = field(default_factory=list)
    gap_closed: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """The share of the margin's gap that swapping so many features closes."""
    mechanism: Mechanism | None = None
    ablations: list[Ablation] = field(default_factory=list)
    profiles: Profiles | None = None
    circuit: Circuit | None = None


def explain(
    model: nn.Module,
    pairs: Sequence[Pair] | Data,
    token: str | int,
    transcoders: Transcoders = (),
    *,
    layer: int | None = None,
    screen: bool = True,
    sweep_verb: bool = False,
    mechanism: bool = False,
    n_examples: int = 2,
    data: Data | None = None,
    max_tokens: int | None = 50_000,
    index: StoredIndex | None = None,
    progress: bool = False,
) -> Explanation:
    """Find the vector that makes a model give a token on clean prompts, and the features behind it.

    Args:
        model: A TransformerBridge or a Hugging Face model.
        pairs: From `read_pairs` or `build_pairs`, or anything that `read_pairs` takes.
        token: The token that the clean prompts lead to, such as "<tool_call>", or its id.
        transcoders: For any layers. Without them, the parts about features are left out.
        layer: The block at whose input the vector is fitted. By default the sweep chooses it.
        screen: Keep only pairs whose clean prompt gives the token, and whose corrupt one does not.
        sweep_verb: Also patch the last token at which the prompts differ. This is far slower.
        mechanism: Also `dissect` the vector, and ablate the scaffold and the vector's direction.
            That runs each held-out prompt about ten times more.
        n_examples: Held-out pairs to continue with and without steering. The first is also traced
            as a circuit. 0 skips both.
        data: A corpus for the top features' contexts; by default a few of the prompts.
        max_tokens: How much of that corpus to read.
        index: A `FeatureIndex` to take the cards from instead.
        progress: Show progress bars.
    """
    contrast = Contrast(model, pairs, token, progress, transcoders)
    transcoders = contrast.replacement.transcoders
    if layer is not None:
        require_vector_layer(contrast.adapter, layer := operator.index(layer))
    if data is not None and not isinstance(data, Iterator):
        Source.of(data).try_reading()
    if index is not None:
        index.own_transcoders(transcoders, transcoders.layers)

    training = causal.usable(contrast.observe(), screen, "training")
    sweep = causal.patching_sweep(training)
    vector = contrast.fit_vector(training, layer or causal.choose_layer(sweep, by_flips=screen))
    if not vector.values.any():
        raise ValueError(
            f"There is no contrast to explain: at layer {vector.layer} the sides are equal."
        )
    attribution = Attribution(training, vector, transcoders, contrast.residual_scale)
    checks, swaps = Checks(attribution), Swaps(attribution, vector.layer)
    on_clean, on_corrupt = causal.vector_edits(vector)
    held_out = contrast.intervene(
        {**on_clean, **checks.edits(None)},
        lambda clean: {**on_corrupt(clean), **checks.edits(clean), **swaps.edits(clean)},
    )
    held_out = causal.usable(held_out, screen, "held-out")

    scores, examples = causal.vector_scores(held_out, vector.layer), held_out.pairs[:n_examples]
    clean, corrupt = held_out.clean.scores, held_out.corrupt.scores
    result = Explanation(
        model=vector.model_name,
        token=contrast.tokenizer.decode([contrast.token]),
        layer=vector.layer,
        sufficiency=scores.sufficiency.logit.value,
        necessity=scores.necessity.logit.value,
        patch_recovery=scores.patch.flips.value,
        pairs={
            "training": len(contrast.training),
            "training_kept": len(training.pairs),
            "held_out": len(contrast.held_out),
            "held_out_kept": len(held_out.pairs),
        },
        logit_gap=intervals.mean(clean.logit - corrupt.logit),
        margin_gap=intervals.mean(clean.margin - corrupt.margin),
        vector=vector,
        vector_norm=float(vector.values.norm()),
        scores=scores,
        sweep=sweep,
        verb_sweep=causal.patching_sweep(contrast.sweep_verb(training.pairs)) if sweep_verb else [],
        formation=causal.formation(training, vector, contrast.residual_scale),
        generations=[one for pair in examples for one in generations(contrast, vector, pair)],
        notes=[],
        layers=attribution.layers,
        features=checks.confirmed(held_out),
        checks=checks.results(held_out),
        swaps=(swapped := swaps.results(held_out)),
        gap_closed=gap_closed(swapped),
    )
    if mechanism:
        ablations = ablate_scaffold(contrast) + ablate_direction(contrast, vector)
        result = replace(result, mechanism=dissect(training, vector, screen), ablations=ablations)
    result.notes.extend(_notes(result, screen, contrast.adapter.dtype))
    if not attribution.ranked:
        return result
    circuit = None
    try:
        circuit = _circuit(model, transcoders, examples[0], contrast.token) if examples else None
    except torch.OutOfMemoryError:
        result.notes.append("There was not enough memory to trace a circuit.")
    names = [(one.layer, one.feature) for one in attribution.ranked]
    names += (
        [(n.layer, n.feature) for n in circuit.nodes if n.feature is not None] if circuit else []
    )
    names = list(dict.fromkeys(names))
    if index is None:
        profiles = _profiles(model, transcoders, names, held_out.pairs, data, max_tokens, progress)
    else:
        profiles = index.profiles(list(index.cards(names)))
    circuit = circuit and replace(circuit, metric_name=f"margin of {result.token}")
    return replace(result, profiles=profiles, circuit=circuit)


def _notes(result: Explanation, screen: bool, dtype: torch.dtype) -> list[str]:
    notes, pairs = [], result.pairs
    fewest = min(pairs["training_kept"], pairs["held_out_kept"])
    if fewest < FEW_PAIRS:
        notes.append(f"One of the splits has only {fewest} pairs, so the figures are rough.")
    for measure in ("logit", "margin"):
        estimate = getattr(result.scores.sufficiency, measure)
        if estimate.value is None:
            notes.append(f"The {measure} does not differ between the sides, so it has no scores.")
        elif estimate.low is None and pairs["held_out_kept"] > 1:
            notes.append(f"The gap in the {measure} may be zero, so its scores mean little.")
    if result.layers and result.layers[0].layer >= result.layer:
        notes.append(
            "All transcoders come after the vector is read, so no feature can have formed it."
        )
    if not screen:
        notes.append("The pairs are not screened, so some count as flipped without any edit.")
    if dtype.itemsize == 2:
        notes.append("The logits have 16 bits, which blurs small effects: see compute_in_float32.")
    return notes


def _profiles(
    model: nn.Module,
    transcoders: Transcoders,
    names: list[tuple[int, int]],
    pairs: list[Pair],
    data: Data | None,
    max_tokens: int | None,
    progress: bool,
) -> Profiles:
    numbers = defaultdict(list)
    for layer, feature in names:
        numbers[layer].append(feature)
    options: dict[str, Any] = {"n_contexts": 4, "max_tokens": max_tokens, "progress": progress}
    if data is not None:
        return profile_features(model, transcoders, numbers, data, **options)
    prompts = [prompt for pair in pairs[:N_CONTEXT_PAIRS] for prompt in (pair.clean, pair.corrupt)]
    whole = max(2, *map(len, prompts))
    found = profile_features(model, transcoders, numbers, prompts, context_size=whole, **options)
    return replace(found, data=f"{len(prompts)} held-out prompts")


def _circuit(model: nn.Module, transcoders: Transcoders, pair: Pair, token: int) -> Circuit:
    """For the token's margin on the clean prompt, from where it differs from the corrupt one."""
    return trace_circuit(
        model,
        transcoders,
        pair.clean,
        lambda logits: scores_of(logits[0, -1].float(), token).margin,
        n_nodes=14,
        n_edges=20,
        last_logits_only=True,
        first_position=min(
            max(1, pair.shared_start, len(pair.clean) - MAX_CIRCUIT_TOKENS), len(pair.clean) - 1
        ),
    )
