"""How a vector is formed and read out: the rest of Gong et al.'s measurements at the last token.

There are three kinds. A write is what a head or an MLP adds along some direction. A lens reads the
stream at each layer. A patch gives one part the value that it has on the pair's other prompt.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sae_lens_transcoders.data.words import ROLES
from sae_lens_transcoders.decisions import causal
from sae_lens_transcoders.decisions.branches import Part, Trace, Variant, replacing
from sae_lens_transcoders.decisions.causal import Effect, effect
from sae_lens_transcoders.decisions.contrast import Contrast, Edits, Observation, push
from sae_lens_transcoders.decisions.heads import Head, patching_heads
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.graphs.frozen.parts import FrozenNorm
from sae_lens_transcoders.models.adapter import device_of

WINDOW = 4
"""The layers before the vector's whose MLPs are swapped to test mediation."""
MAX_PATCHED_HEADS = 256


@dataclass(frozen=True)
class LayerReading:
    """Differences are clean minus corrupt."""

    layer: int
    probe_auc: float
    """Of the training pairs' mean difference at the block's input, on the held-out prompts."""
    lens_gap: float
    """In the token's logit, if the block's input went straight to the final norm."""
    direct_write: float
    """The block's own part in the gap in that logit, with the final norm's scale held."""
    mlp_direct_write: float


@dataclass(frozen=True)
class HeadReading:
    layer: int
    head: int
    along_vector: float | None
    """Its part in the vector, on the training pairs. None if it comes after the vector."""
    clean: float
    """Its direct write to the token's logit."""
    corrupt: float
    corrupt_with_vector: float
    attention_shift: dict[str, float]
    """By span, in its share of the last token's attention. Empty for linear attention."""


@dataclass(frozen=True)
class Patch:
    """One later head, or with `head` None the MLP, given the other prompt's output."""

    layer: int
    head: int | None
    into_corrupt: Effect
    into_clean: Effect


@dataclass(frozen=True)
class Mechanism:
    layers: list[LayerReading]
    heads: list[HeadReading]
    patches: list[Patch]
    """The strongest first."""
    mediation: dict[str, Effect]
    """The gap that is lost when a clean prompt gets the corrupt one's MLP outputs in the window,
    by what is then restored at the vector's layer."""

    def writers(self, n: int) -> list[HeadReading]:
        """The heads that add most to the vector."""
        before = [one for one in self.heads if one.along_vector is not None]
        return sorted(before, key=lambda one: -(one.along_vector or 0))[:n]

    def readers(self, n: int) -> list[HeadReading]:
        """Of the later heads, those that add most to the gap in the token's logit."""
        after = [one for one in self.heads if one.along_vector is None]
        return sorted(after, key=lambda one: one.corrupt - one.clean)[:n]


@torch.no_grad()
def dissect(seen: Observation, vector: Vector, screen: bool = True) -> Mechanism:
    """Take a vector apart by layer and head. `seen` is from `Contrast.observe`.

    This runs the held-out pairs, on which all is measured but the heads' parts in the vector.
    """
    contrast = seen.contrast
    vector.require_own_model(contrast.adapter)
    clean, corrupt = (_head_writes(contrast, side.parts) for side in (seen.clean, seen.corrupt))
    along = {h: float((clean[h] - corrupt[h]) @ vector.direction) for h in clean}
    later = sorted(
        (h for h in along if h[0] >= vector.layer), key=lambda h: -(clean[h] - corrupt[h]).norm()
    )
    patches = partial(_patches, contrast, vector.layer, later[:MAX_PATCHED_HEADS])
    held_out = contrast.intervene(
        {},
        patches,
        lambda clean, corrupt: {**patches(corrupt), **_mediation(vector, clean, corrupt)},
        traced=push(vector.values, vector.layer),
    )
    held_out = causal.usable(held_out, screen, "held-out")
    names: list[Any] = list(held_out.corrupt.edited)
    found = [
        Patch(
            layer,
            head,
            *(effect(held_out, side, (layer, head)) for side in (held_out.corrupt, held_out.clean)),
        )
        for layer, head in names
    ]
    restored = (name for name in held_out.clean.edited if isinstance(name, str))
    return Mechanism(
        _layers(seen, held_out),
        _heads(held_out, {h: value for h, value in along.items() if h[0] < vector.layer}),
        sorted(found, key=lambda one: -abs(one.into_corrupt.margin.value or 0)),
        {name: effect(held_out, held_out.clean, name) for name in restored},
    )


def _patches(contrast: Contrast, first: int, heads: list[Head], source: Trace) -> Edits:
    mlps = (Part("mlp", layer) for layer in range(first, contrast.adapter.n_layers))
    edits = {(p.layer, None): Variant(parts={p: replacing(source.parts[p])}) for p in mlps}
    return {**edits, **{h: patching_heads(contrast.runner, [h], source.parts) for h in heads}}


def _mediation(vector: Vector, clean: Trace, corrupt: Trace) -> Edits:
    window = [Part("mlp", layer) for layer in range(max(0, vector.layer - WINDOW), vector.layer)]
    swaps = {part: replacing(corrupt.parts[part]) for part in window}

    def restore(of_along: float, of_rest: float, stream: Tensor) -> Tensor:
        lost = clean.block_input[vector.layer, -1] - stream.float().cpu()
        along = (lost @ vector.direction)[:, None] * vector.direction
        return stream + (of_along * along + of_rest * (lost - along)).to(stream)

    choices = {"nothing": (0, 0), "along the vector": (1, 0), "the rest": (0, 1), "all": (1, 1)}
    return {
        name: Variant({vector.layer: partial(restore, *choice)}, parts=swaps)
        for name, choice in choices.items()
    }


def _layers(training: Observation, seen: Observation) -> list[LayerReading]:
    model, sides = seen.contrast.adapter, (seen.clean, seen.corrupt)
    probes = (training.clean.block_input - training.corrupt.block_input).mean(0)
    high, low = ((side.block_input * probes).sum(2) for side in sides)
    aucs = ((high[:, None] - low).sign().mean((0, 1)) + 1) / 2
    row = model.unembedding_row(seen.contrast.token)[0].cpu()
    lens, writes, mlp_writes = torch.zeros(3, model.n_layers)
    for sign, side in zip((1, -1), sides, strict=True):
        final = side.parts[Part("final", model.n_layers)]
        scales, readout = _readout(seen.contrast, final)
        stream = torch.cat([side.block_input, final[:, None]], 1)
        lens += sign * (_normed(seen.contrast, side.block_input) @ row).mean(0)
        writes += sign * (scales * (stream.diff(dim=1) @ readout)).mean(0)
        mlp_writes += sign * model.residual_scale * (scales * (side.y @ readout)).mean(0)
    columns = zip(*(one.tolist() for one in (aucs, lens, writes, mlp_writes)), strict=True)
    return [LayerReading(layer, *values) for layer, values in enumerate(columns)]


def _heads(seen: Observation, along: dict[Head, float]) -> list[HeadReading]:
    contrast, direct = seen.contrast, []
    for parts in (seen.clean.parts, seen.corrupt.parts, seen.corrupt.traced):
        scales, readout = _readout(contrast, parts[Part("final", contrast.adapter.n_layers)])
        scaled = {part: scales * own for part, own in parts.items() if part.kind == "heads"}
        direct.append(
            {h: float(own @ readout) for h, own in _head_writes(contrast, scaled).items()}
        )

    def shift(layer: int, head: int) -> dict[str, float]:
        if (part := Part("pattern", layer)) not in seen.clean.parts:
            return {}
        shares = (seen.clean.parts[part] - seen.corrupt.parts[part])[:, head].mean(0)
        return dict(zip(ROLES, shares.tolist(), strict=True))

    clean, corrupt, pushed = direct
    return [
        HeadReading(*h, along.get(h), clean[h], corrupt[h], pushed[h], shift(*h)) for h in clean
    ]


def _head_writes(contrast: Contrast, parts: dict[Part, Tensor]) -> dict[Head, Tensor]:
    """Each head's mean write (d_model,). Heads that are normed together have no own write."""
    model, found = contrast.adapter, dict[Head, Tensor]()
    for layer, inner in enumerate(contrast.runner.inner_parts):
        if inner.output_projection and model.block(layer).attention_output_norm is None:
            writes = model.residual_scale * inner.head_writes(parts[Part("heads", layer)].mean(0))
            found |= {(layer, head): write for head, write in enumerate(writes)}
    return found


def _readout(contrast: Contrast, final: Tensor) -> tuple[Tensor, Tensor]:
    """Each run's scale (pairs, 1) in the final norm, and the logit's direction before that."""
    model, normed = contrast.adapter, _normed(contrast, final)
    on_device = (one.to(device_of(model.unembedding), model.dtype) for one in (final, normed))
    norm = FrozenNorm.of(model.final_norm, *on_device)
    return norm.scale.cpu(), norm.fold(model.unembedding_row(contrast.token)[0]).cpu()


def _normed(contrast: Contrast, stream: Tensor) -> Tensor:
    model = contrast.adapter
    flat = stream.flatten(0, -2)[None].to(device_of(model.unembedding), model.dtype)
    return model.final_norm(flat).float().cpu().view(stream.shape)
