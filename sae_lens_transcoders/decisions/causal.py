"""Where the contrast can be patched in, how its vector forms, and what the vector does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from sae_lens_transcoders.decisions import intervals
from sae_lens_transcoders.decisions.branches import Trace
from sae_lens_transcoders.decisions.contrast import (
    Contrast,
    Edits,
    Observation,
    Side,
    patches,
    push,
)
from sae_lens_transcoders.decisions.intervals import Estimate
from sae_lens_transcoders.decisions.vector import Vector

N_RANDOM_VECTORS = 4
ENOUGH_RECOVERY = 0.9


@dataclass(frozen=True)
class Effect:
    """How much of the gap between clean and corrupt an edit closes, on each of the two measures."""

    logit: Estimate
    margin: Estimate
    flips: Estimate
    """The share of prompts that change sides: the token comes to the top, or leaves it."""


def effect(seen: Observation, side: Side, *names: object) -> Effect:
    """The mean effect of the named edits on one side. It is positive towards the other side."""
    is_corrupt = side is seen.corrupt
    edited = [side.edited[name] for name in names]
    shares = []
    for measure in ("logit", "margin"):
        after = torch.stack([getattr(scores, measure) for scores in edited]).mean(0)
        gap = getattr(seen.clean.scores, measure) - getattr(seen.corrupt.scores, measure)
        shares.append(
            intervals.ratio(after - getattr(side.scores, measure), gap if is_corrupt else -gap)
        )
    flipped = torch.stack([scores.is_top == is_corrupt for scores in edited]).float().mean(0)
    return Effect(shares[0], shares[1], intervals.mean(flipped))


def usable(seen: Observation, screen: bool, name: str) -> Observation:
    """The pairs that pass the screen, if it is on. Raises if the two sides do not differ."""
    kept = seen.screened() if screen else seen
    gap = float((seen.clean.scores.margin - seen.corrupt.scores.margin).mean())
    if kept.pairs and (screen or abs(gap) >= intervals.NO_GAP):
        return kept
    on_top = [int(side.scores.is_top.sum()) for side in (seen.clean, seen.corrupt)]
    advice = " To explain that gap all the same, turn off screening (--no_screen)."
    raise ValueError(
        f"There is no contrast to explain. Of {len(seen.pairs)} {name} pairs, the token is on top "
        f"in {on_top[0]} clean and {on_top[1]} corrupt prompts, and the margin gap is {gap:.3f}."
        + (advice if abs(gap) >= intervals.NO_GAP else "")
    )


@dataclass(frozen=True)
class SweepPoint:
    layer: int
    effect: Effect


def patching_sweep(seen: Observation) -> list[SweepPoint]:
    """Patch recovery at each layer: `effect.flips` is the paper's r.

    `seen` is from `Contrast.observe`. There is a point for each layer from 1 up.
    """
    layers = sorted(name for name in seen.corrupt.edited if isinstance(name, int))
    return [SweepPoint(layer, effect(seen, seen.corrupt, layer)) for layer in layers]


def choose_layer(points: list[SweepPoint], by_flips: bool = True) -> int:
    """The first layer with 90% of the best recovery. Not the best, since late patches all work."""
    estimates = [point.effect.flips if by_flips else point.effect.margin for point in points]
    values = [estimate.value or 0.0 for estimate in estimates]
    if by_flips and not any(values):
        return choose_layer(points, by_flips=False)
    enough = min(max(values), ENOUGH_RECOVERY * max(values))
    return next(point.layer for point, value in zip(points, values, strict=True) if value >= enough)


@dataclass(frozen=True)
class Formation:
    """What each component adds to the vector, along its direction. The parts sum to its norm."""

    embedding: float
    attention: list[float]
    mlp: list[float]


def formation(seen: Observation, vector: Vector, residual_scale: float) -> Formation:
    """What each earlier block's attention and MLP add along the vector, on these pairs.

    Both are lists of `vector.layer` numbers. `residual_scale` is the contrast's.
    """
    vector.require_own_model(seen.contrast.adapter)

    stream, y = (
        (clean - corrupt).mean(0) @ vector.direction
        for clean, corrupt in [
            (seen.clean.block_input, seen.corrupt.block_input),
            (seen.clean.y, seen.corrupt.y),
        ]
    )
    mlp = residual_scale * y[: vector.layer]
    attention = stream.diff()[: vector.layer] - mlp
    return Formation(float(stream[0]), attention.tolist(), mlp.tolist())


def vector_edits(vector: Vector) -> tuple[Edits, Callable[[Trace], Edits]]:
    """For `Contrast.intervene`: the vector, random ones of its norm, and the clean state itself."""
    shape, generator = (N_RANDOM_VECTORS, len(vector.values)), torch.Generator().manual_seed(0)
    controls = F.normalize(torch.randn(shape, generator=generator), dim=1) * vector.values.norm()
    pushes = {"vector": vector.values} | {f"random {i}": row for i, row in enumerate(controls)}
    added, removed = (
        {name: push(sign * values, vector.layer) for name, values in pushes.items()}
        for sign in (1, -1)
    )
    return removed, lambda clean: {**added, **patches(clean, [vector.layer])}


@dataclass(frozen=True)
class VectorScores:
    sufficiency: Effect
    """The vector added to the corrupt prompts."""
    necessity: Effect
    """The vector taken from the clean prompts."""
    random_sufficiency: Effect
    random_necessity: Effect
    patch: Effect
    """The clean state itself, copied into the corrupt prompt."""


def score_vector(
    contrast: Contrast, vector: Vector, screen: bool = True, rescale: bool = False
) -> VectorScores:
    """Sufficiency, necessity, their controls and patch recovery, on the held-out pairs.

    The vector (d_model,) is applied at each prompt's last token. Each score has its interval.
    For another domain, `rescale` first gives it the norm of these pairs' own mean difference.
    """
    vector.require_own_model(contrast.adapter)
    if rescale:
        plain = usable(contrast.intervene({}, lambda _: {}), screen, "held-out")
        norm = contrast.fit_vector(plain, vector.layer).values.norm()
        vector = replace(vector, values=norm * vector.direction)
    seen = contrast.intervene(*vector_edits(vector))
    return vector_scores(usable(seen, screen, "held-out"), vector.layer)


def vector_scores(seen: Observation, layer: int) -> VectorScores:
    controls = [f"random {i}" for i in range(N_RANDOM_VECTORS)]
    return VectorScores(
        sufficiency=effect(seen, seen.corrupt, "vector"),
        necessity=effect(seen, seen.clean, "vector"),
        random_sufficiency=effect(seen, seen.corrupt, *controls),
        random_necessity=effect(seen, seen.clean, *controls),
        patch=effect(seen, seen.corrupt, layer),
    )
