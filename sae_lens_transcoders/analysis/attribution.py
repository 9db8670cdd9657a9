"""Attribute a vector to features, and check the strongest of them by editing them.

With u the vector's direction and s the residual multiplier, a feature's difference in mean
activation is delta, its write along the vector is beta = s <W_dec[f], u>, and its part in the
vector is kappa = delta x beta (Gong et al., arXiv 2610.09624).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.analysis.causal import Effect, effect
from sae_lens_transcoders.analysis.codes import activations_of, decoder_rows, sparse_code
from sae_lens_transcoders.analysis.contrast import Edits, Observation
from sae_lens_transcoders.analysis.interventions import FeatureEdit
from sae_lens_transcoders.analysis.vector import Vector
from sae_lens_transcoders.models.prefix import Trace, Variant
from sae_lens_transcoders.transcoder import predict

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
    transcoder: Transcoder, x: Tensor, y: Tensor, direction: Tensor, residual_scale: float = 1.0
) -> Write:
    """For x and y (tokens, d_model), and a direction (d_model,) in the residual stream."""
    readout = residual_scale * direction.float().cpu()

    def along(rows: Tensor) -> Tensor:
        return torch.cat(
            [part.float() @ readout.to(part.device) for part in rows.split(8192)]
        ).cpu()

    activations = sparse_code(transcoder, x).float().sum(0).to_dense().cpu() / len(x)
    beta = along(decoder_rows(transcoder, slice(None)))
    total, bias = float(along(y).mean()), float(along(transcoder.b_dec[None]))
    skip = 0.0
    if hasattr(transcoder, "W_skip"):
        skip = float(along(x.to(transcoder.W_skip) @ transcoder.W_skip.T).mean())
    error = total - float(along(predict(transcoder, x)).mean())
    return Write(total, activations * beta, bias, skip, error, activations, beta)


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
    """One MLP's write along the vector, clean less corrupt: features + skip + error."""

    layer: int
    write: float
    features: float
    skip: float
    error: float
    unexplained: float | None
    """error / write"""
    k_clean: float
    """The sum of |kappa| over the features that are more active on clean prompts."""
    k_corrupt: float


class Attribution:
    """Features ranked on the training pairs, with a control for each of the strongest."""

    def __init__(
        self, seen: Observation, vector: Vector, transcoders: Mapping[int, Transcoder], scale: float
    ) -> None:
        self._transcoders = transcoders
        self._writes = {
            layer: [
                split_write(transcoder, side.x[:, layer], side.y[:, layer], vector.direction, scale)
                for side in (seen.clean, seen.corrupt)
            ]
            for layer, transcoder in sorted(transcoders.items())
        }
        self.layers = [self._shares(layer) for layer in self._writes]
        # Later layers write after the vector is read, so they cannot have formed it.
        sources = [layer for layer in self._writes if layer < vector.layer] or list(self._writes)
        strongest = [feature for layer in sources for feature in self._strongest(layer)]
        self.ranked = sorted(strongest, key=lambda feature: -abs(feature.kappa))[:N_RANKED]
        self.checked = self.ranked[:N_CHECKED]
        self.controls: list[Feature] = []
        for feature in self.checked:
            self.controls += self._control_for(feature)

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
    def _control_for(self, feature: Feature) -> list[Feature]:
        """The feature of its layer that writes the nearest amount, in any direction."""
        layer = feature.layer
        norms = decoder_rows(self._transcoders[layer], slice(None)).norm(dim=1).float().cpu()
        activity = sum(write.activations.abs() for write in self._writes[layer]) * norms
        distance = (activity.log() - activity[feature.feature].log()).abs()
        distance[[f.feature for f in self.checked + self.controls if f.layer == layer]] = torch.inf
        return [self._feature(layer, int(distance.argmin()))] if distance.min() < torch.inf else []

    def _groups(self) -> dict[str, list[Feature]]:
        groups = {f"{f.layer}/{f.feature}": [f] for f in self.checked}
        groups |= {"top": self.checked, "controls": self.controls}
        return {name: group for name, group in groups.items() if group}

    def edits(self, clean: Trace | None) -> Edits:
        """For the clean prompts or, given a pair's clean trace, for its corrupt one."""
        sign = -1 if clean is None else 1

        def ablation(layer: int, numbers: Tensor, _: Sequence[Feature]) -> tuple[Tensor, Tensor]:
            return torch.zeros(()), torch.zeros(len(numbers))

        def steering(layer: int, _: Tensor, group: Sequence[Feature]) -> tuple[None, Tensor]:
            return None, torch.tensor([sign * feature.delta for feature in group])

        def swap(layer: int, numbers: Tensor, _: Sequence[Feature]) -> tuple[Tensor, Tensor]:
            assert clean is not None
            return torch.zeros(()), activations_of(
                self._transcoders[layer], clean.x[layer], numbers
            )

        kinds = {"ablate": ablation, "steer": steering} | ({} if clean is None else {"swap": swap})
        return {
            (kind, name): self._variant(group, settings)
            for kind, settings in kinds.items()
            for name, group in self._groups().items()
        }

    @torch.no_grad()
    def _variant(self, group: list[Feature], settings: Callable[..., Any]) -> Variant:
        by_layer = defaultdict(list)
        for feature in group:
            by_layer[feature.layer].append(feature)
        edits = {}
        for layer, features in by_layer.items():
            transcoder = self._transcoders[layer]
            numbers = torch.tensor([f.feature for f in features], device=transcoder.device)
            edits[layer] = FeatureEdit(transcoder, numbers, *settings(layer, numbers, features))
        return Variant(mlp=edits)

    def checks(self, seen: Observation) -> list["Check"]:
        """`seen` is the held-out pairs under `edits`."""
        return [
            Check(
                name,
                [(feature.layer, feature.feature) for feature in group],
                ablate_clean=effect(seen, seen.clean, ("ablate", name)),
                ablate_corrupt=effect(seen, seen.corrupt, ("ablate", name)),
                swap=effect(seen, seen.corrupt, ("swap", name)),
                steer_clean=effect(seen, seen.clean, ("steer", name)),
                steer_corrupt=effect(seen, seen.corrupt, ("steer", name)),
            )
            for name, group in self._groups().items()
        ]


@dataclass(frozen=True)
class Check:
    """What editing one feature, the top five or their controls does to the held-out pairs."""

    name: str
    features: list[tuple[int, int]]
    """(layer, feature)"""
    ablate_clean: Effect
    ablate_corrupt: Effect
    swap: Effect
    """The corrupt prompt, with its clean twin's activations."""
    steer_clean: Effect
    """Less the training pairs' delta."""
    steer_corrupt: Effect
    """Plus it."""
