"""Attribute a decision, and its vector, to features.

A feature's effect is, to first order, the share of the margin's gap that swapping it closes: its
difference in activation, times the margin's mean gradient on the two prompts along its write.

With u the vector's direction and s the residual multiplier, a feature's difference in mean
activation is delta, its write along the vector is beta = s <W_dec[f], u>, and its part in the
vector is kappa = delta x beta (Gong et al., arXiv 2610.09624). A cross-layer feature's effect sums
over all of its writes, and its beta over its own layer's and the others before the vector.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.decisions.branches import Part
from sae_lens_transcoders.decisions.contrast import Observation
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.ops.sparse import Pattern
from sae_lens_transcoders.transcoders.classes import CrossLayer
from sae_lens_transcoders.transcoders.sae_lens_formula import formula_of
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet

N_CHECKED = 5
N_RANKED = 20
Unit = tuple[int, int]
"""A feature or a neuron: (layer, number)."""


class Write(NamedTuple):
    """An MLP's mean write along a direction, in parts that add up to `total`."""

    total: float
    features: Tensor
    """(d_sae,)"""
    bias: float
    skip: float
    error: float
    activations: Tensor
    """(d_sae,): each feature's mean activation"""
    beta: Tensor
    """(d_sae,): each feature's write for an activation of one"""


def split_write(
    transcoder: Transcoders,
    x: Tensor,
    y: Tensor,
    direction: Tensor,
    residual_scale: float = 1.0,
    layer: int | None = None,
) -> Write:
    """Split an MLP's mean write along a direction into features (d_sae,), bias, skip and error.

    x and y are (tokens, d_model), and `direction` is (d_model,), in the residual stream.
    `residual_scale` is what the model multiplies y by as it adds it there. A set needs `layer`.
    """
    if isinstance(own := _only(transcoder, layer), CrossLayer):
        raise ValueError("Several layers' features write to this MLP. `Attribution` splits it.")
    return _own_write(own, x, y, residual_scale * direction.float().cpu())


def _along(readout: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([part.float() @ readout.to(part.device) for part in rows.split(8192)]).cpu()


@torch.no_grad()
def _own_write(transcoder: Transcoder, x: Tensor, y: Tensor, readout: Tensor) -> Write:
    """What earlier layers' features write here is part of its error."""
    x, y = x.flatten(0, -2), y.flatten(0, -2)
    formula, along = formula_of(transcoder, hooks=False), partial(_along, readout)
    activations, predicted, bias_and_skip = torch.zeros(len(formula.W_dec)), 0.0, 0.0
    for part in formula.chunks(x):
        code, share = formula.encode(part), len(part) / len(x)
        activations += code.to_sparse().float().sum(0).to_dense().cpu() / len(x)
        predicted += share * float(along(formula.decode(code, part)).mean())
        bias_and_skip += share * float(along(torch.atleast_2d(formula.bias_and_skip(part))).mean())
    beta = along(formula.decoder_rows(slice(None)))
    total, bias = float(along(y).mean()), float(along(formula.b_dec[None]))
    skip = 0.0 if formula.W_skip is None else bias_and_skip - bias
    return Write(total, activations * beta, bias, skip, total - predicted, activations, beta)


def _only(transcoder: Transcoders, layer: int | None) -> Transcoder:
    if isinstance(transcoder, Transcoder):
        return transcoder
    transcoders = TranscoderSet.of(transcoder)
    return transcoders.at(*transcoders.by_layer({layer: None}, layer is not None))


@dataclass(frozen=True)
class Feature:
    layer: int
    feature: int
    clean: float
    """Mean activation on the clean prompts."""
    corrupt: float
    delta: float
    beta: float
    kappa: float
    role: str
    """A "driver" is more active on clean prompts and raises the margin. A "suppressor" is more
    active on corrupt ones and lowers it. In `explain`, one that steering does not bear out is
    "unconfirmed"."""
    effect: float
    """Estimated on the training pairs."""
    steered: float | None = None
    """The share of the held-out gap that adding its delta to corrupt prompts closes."""


@dataclass(frozen=True)
class LayerShares:
    """What one MLP adds to the vector, along its direction. `write` = features + skip + error."""

    layer: int
    write: float
    features: float
    skip: float
    error: float
    unexplained: float | None
    """error / write"""
    k_clean: float
    """Total attribution (|kappa|) of the features that are more active on clean prompts."""
    k_corrupt: float


class Attribution:
    """Features ranked by their effect on the training pairs, with controls for the strongest.

    `seen` is from `Contrast.observe`, and `scale` is the contrast's
    `residual_scale`. It gives `ranked`, a list of features, and `layers`, each MLP's shares.
    """

    def __init__(
        self, seen: Observation, vector: Vector, transcoders: Transcoders, scale: float
    ) -> None:
        self.transcoders = TranscoderSet.of(transcoders)
        vector.require_own_model(seen.contrast.adapter)
        seen.contrast.require_observed(self.transcoders)
        readout, self._vector_layer = scale * vector.direction.float().cpu(), vector.layer
        self._writes = {
            layer: [
                _own_write(transcoder, side.x[:, layer], side.y[:, layer], readout)
                for side in (seen.clean, seen.corrupt)
            ]
            for layer, transcoder in zip(self.transcoders.layers, self.transcoders, strict=True)
        }
        self._betas = {layer: self._betas_of(layer, readout) for layer in self._writes}
        self.layers = [self._shares(layer) for layer in self._writes]
        seen = seen.contrast.differentiated(seen, self.transcoders.layers)
        self._gap = float((seen.clean.scores.margin - seen.corrupt.scores.margin).sum()) or 1.0
        self.effects, self.neuron_effects, self._changes = {}, {}, {}
        for layer in self._writes:
            self.effects[layer], self._changes[layer] = self._feature_effects(seen, layer)
            if (part := Part("neurons", layer)) in seen.clean.gradients:
                change = seen.clean.parts[part] - seen.corrupt.parts[part]
                self.neuron_effects[layer] = (change * _mean_gradient(seen, part)).sum(
                    0
                ) / self._gap
        ranked = best_units(self.effects, N_RANKED)
        self.ranked = [self._feature(*unit) for unit in ranked]
        self.checked = self.ranked[:N_CHECKED]
        controls = self.matched(ranked[:N_CHECKED], ranked).items()
        self.controls = {self._feature(*own): self._feature(*other) for own, other in controls}

    def matched(self, features: list[Unit], excluded: list[Unit]) -> dict[Unit, Unit]:
        """For each, another of its layer whose write changes most nearly as much within a pair."""
        found: dict[Unit, Unit] = {}
        for layer, number in features:
            distance = (self._changes[layer].log() - self._changes[layer][number].log()).abs()
            distance[[other for own, other in (*excluded, *found.values()) if own == layer]] = (
                torch.inf
            )
            if distance.min() < torch.inf:
                found[layer, number] = layer, int(distance.argmin())
        return found

    @torch.no_grad()
    def _feature_effects(self, seen: Observation, layer: int) -> tuple[Tensor, Tensor]:
        """Both (d_sae,): the effects, and the summed lengths of the changes in what they write."""
        formula = self.transcoders.formula(layer, hooks=False)
        clean, corrupt = (
            torch.cat(
                [formula.encode(x).to_sparse() for x in formula.chunks(side.x[:, layer])]
            ).float()
            for side in (seen.clean, seen.corrupt)
        )
        change = (clean - corrupt).coalesce()
        (pairs, features), values = change.indices(), change.values()
        used, pattern = Pattern(pairs, features, (len(change), len(formula.W_dec))).compacted()
        slopes, squares = torch.zeros_like(values), values.new_zeros(len(used))
        for into, rows in self.transcoders.writes(layer, used):
            slopes += pattern.sample(_mean_gradient(seen, Part("mlp", into)).to(rows), rows)
            squares += rows.square().sum(1)
        effects, lengths = (
            values.new_zeros(len(formula.W_dec)).index_add_(0, features, own).cpu()
            for own in (values * slopes / self._gap, values.abs() * squares.sqrt()[pattern.columns])
        )
        return effects, lengths

    @torch.no_grad()
    def _betas_of(self, layer: int, readout: Tensor) -> dict[int, Tensor]:
        """By the layer written to. In later layers, only features that fired get theirs."""
        clean, corrupt = self._writes[layer]
        used = ((clean.activations != 0) | (corrupt.activations != 0)).nonzero()[:, 0]
        betas, device = {layer: clean.beta}, self.transcoders.at(layer).device
        for into in self.transcoders.writes_to(layer)[1:]:
            rows = self.transcoders.decoder_rows(layer, used.to(device), into)
            betas[into] = torch.zeros_like(clean.beta).index_copy_(0, used, _along(readout, rows))
        return betas

    def _shares(self, layer: int) -> LayerShares:
        (clean, corrupt), sources = self._writes[layer], self.transcoders.sources_of(layer)
        deltas = [self._writes[n][0].activations - self._writes[n][1].activations for n in sources]
        kappas = [own * self._betas[n][layer] for n, own in zip(sources, deltas, strict=True)]
        delta, kappa = torch.cat(deltas), torch.cat(kappas)
        write = clean.total - corrupt.total
        error = clean.error - corrupt.error - sum(float(own.sum()) for own in kappas[:-1])
        return LayerShares(
            layer,
            write,
            float(kappa.sum()),
            clean.skip - corrupt.skip,
            error,
            error / write if abs(write) > 1e-6 else None,
            k_clean=float(kappa[delta > 0].abs().sum()),
            k_corrupt=float(kappa[delta < 0].abs().sum()),
        )

    def _feature(self, layer: int, number: int) -> Feature:
        clean, corrupt = (float(write.activations[number]) for write in self._writes[layer])
        delta, end = clean - corrupt, max(layer + 1, self._vector_layer)
        beta = sum(float(own[number]) for into, own in self._betas[layer].items() if into < end)
        effect = float(self.effects[layer][number])
        role = "opposed" if effect * self._gap <= 0 else "driver" if delta > 0 else "suppressor"
        return Feature(layer, number, clean, corrupt, delta, beta, delta * beta, role, effect)


def _mean_gradient(seen: Observation, part: Part) -> Tensor:
    return (seen.clean.gradients[part] + seen.corrupt.gradients[part]) / 2


def best_units(effects: dict[int, Tensor], count: int, end: int | None = None) -> list[Unit]:
    """Those with the largest positive effects, in the layers before `end`."""
    found = [
        (-effect, layer, number)
        for layer, own in effects.items()
        if end is None or layer < end
        for effect, number in zip(
            *(one.tolist() for one in own.topk(min(count, len(own)))), strict=True
        )
        if effect > 0
    ]
    return [(layer, number) for _, layer, number in sorted(found)[:count]]


def by_layer(units: list[Unit]) -> dict[int, Tensor]:
    layers = sorted({layer for layer, _ in units})
    return {n: torch.tensor([number for layer, number in units if layer == n]) for n in layers}
