"""Attribute a vector to features.

With u the vector's direction and s the residual multiplier, a feature's difference in mean
activation is delta, its write along the vector is beta = s <W_dec[f], u>, and its part in the
vector is kappa = delta x beta (Gong et al., arXiv 2610.09624).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.decisions.contrast import Observation
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.transcoders.sae_lens_formula import formula_of
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet

N_CHECKED = 5
N_RANKED = 20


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


@torch.no_grad()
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
    x, y = x.flatten(0, -2), y.flatten(0, -2)
    formula = formula_of(_only(transcoder, layer), hooks=False)
    readout = residual_scale * direction.float().cpu()

    def along(rows: Tensor) -> Tensor:
        return torch.cat(
            [part.float() @ readout.to(part.device) for part in rows.split(8192)]
        ).cpu()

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
    """A "driver" (delta, beta > 0), a "suppressor" (both < 0), or "opposed" to the vector."""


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
    """Features ranked on the training pairs, with a control for each of the strongest.

    `seen` is from `Contrast.observe`, and `scale` is the contrast's
    `residual_scale`. It gives `ranked`, a list of features, and `layers`, each MLP's shares.
    """

    def __init__(
        self, seen: Observation, vector: Vector, transcoders: Transcoders, scale: float
    ) -> None:
        self.transcoders = TranscoderSet.of(transcoders)
        vector.require_own_model(seen.contrast.adapter)
        seen.contrast.require_observed(self.transcoders)
        self._writes = {
            layer: [
                split_write(transcoder, side.x[:, layer], side.y[:, layer], vector.direction, scale)
                for side in (seen.clean, seen.corrupt)
            ]
            for layer, transcoder in zip(self.transcoders.layers, self.transcoders, strict=True)
        }
        self.layers = [self._shares(layer) for layer in self._writes]
        # Later layers write after the vector is read, so they cannot have formed it.
        sources = [layer for layer in self._writes if layer < vector.layer] or list(self._writes)
        strongest = [feature for layer in sources for feature in self._strongest(layer)]
        self.ranked = sorted(strongest, key=lambda feature: -abs(feature.kappa))[:N_RANKED]
        self.checked = self.ranked[:N_CHECKED]
        self.controls: dict[Feature, Feature] = {}
        activity = {layer: self._activity(layer) for layer in {f.layer for f in self.checked}}
        for feature in self.checked:
            self._add_control_for(feature, activity[feature.layer])

    def _kappa(self, layer: int) -> Tensor:
        clean, corrupt = self._writes[layer]
        return clean.features - corrupt.features

    def _shares(self, layer: int) -> LayerShares:
        (clean, corrupt), kappa = self._writes[layer], self._kappa(layer)
        write, error = clean.total - corrupt.total, clean.error - corrupt.error
        delta = clean.activations - corrupt.activations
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

    def _strongest(self, layer: int) -> list[Feature]:
        sizes = self._kappa(layer).abs()
        numbers = sizes.topk(min(N_RANKED, int(sizes.count_nonzero()))).indices
        return [self._feature(layer, number) for number in numbers.tolist()]

    def _feature(self, layer: int, number: int) -> Feature:
        clean, corrupt = (float(write.activations[number]) for write in self._writes[layer])
        delta, beta = clean - corrupt, float(self._writes[layer][0].beta[number])
        role = "opposed" if delta * beta <= 0 else "driver" if delta > 0 else "suppressor"
        return Feature(layer, number, clean, corrupt, delta, beta, delta * beta, role)

    @torch.no_grad()
    def _activity(self, layer: int) -> Tensor:
        norms = self.transcoders.formula(layer).decoder_rows(slice(None)).norm(dim=1).float().cpu()
        return sum(write.activations.abs() for write in self._writes[layer]) * norms

    def _add_control_for(self, feature: Feature, activity: Tensor) -> None:
        """The unranked feature of its layer whose mean activation times decoder norm is closest."""
        layer = feature.layer
        distance = (activity.log() - activity[feature.feature].log()).abs()
        taken = (*self.ranked, *self.controls.values())
        distance[[other.feature for other in taken if other.layer == layer]] = torch.inf
        if distance.min() < torch.inf:
            self.controls[feature] = self._feature(layer, int(distance.argmin()))
