"""Check an attribution's strongest features by editing them on the held-out pairs."""

from dataclasses import dataclass

import torch

from sae_lens_transcoders.decisions.attribution import Attribution, Feature
from sae_lens_transcoders.decisions.causal import Effect, effect
from sae_lens_transcoders.decisions.contrast import Edits, Observation
from sae_lens_transcoders.models.prefix import Trace, Variant
from sae_lens_transcoders.replacement.codes import activations_of, decoder_rows
from sae_lens_transcoders.replacement.interventions import FeatureEdit


@dataclass(frozen=True)
class Check:
    """What editing one feature, the top five or their controls does."""

    name: str
    features: list[tuple[int, int]]
    """(layer, feature)"""
    ablate_clean: Effect
    ablate_corrupt: Effect
    swap: Effect
    """The corrupt prompt, with its clean twin's activations."""
    steer_clean: Effect
    """Less the training pairs' delta; for a control, a push as long as its partner's."""
    steer_corrupt: Effect
    """Plus it."""


class Checks:
    def __init__(self, attribution: Attribution) -> None:
        self._transcoders, top = attribution.transcoders, attribution.checked
        controls = {
            control: feature.delta * self._norm(feature) / self._norm(control)
            for feature, control in attribution.controls.items()
        }
        groups = {f"{f.layer}/{f.feature}": {f: f.delta} for f in top}
        groups |= {"top": {f: f.delta for f in top}, "controls": controls}
        self._pushes = {name: group for name, group in groups.items() if group}

    def edits(self, clean: Trace | None) -> Edits:
        """For the clean prompts or, given a pair's clean trace, for its corrupt one."""
        kinds = ("ablate", "steer") if clean is None else ("ablate", "steer", "swap")
        return {
            (kind, name): Variant(
                mlp={f.layer: self._edit(kind, f.layer, group, clean) for f in group}
            )
            for kind in kinds
            for name, group in self._pushes.items()
        }

    def results(self, seen: Observation) -> list[Check]:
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
            for name, group in self._pushes.items()
        ]

    @torch.no_grad()
    def _edit(
        self, kind: str, layer: int, group: dict[Feature, float], clean: Trace | None
    ) -> FeatureEdit:
        transcoder = self._transcoders[layer]
        pushes = {f.feature: push for f, push in group.items() if f.layer == layer}
        numbers = torch.tensor(list(pushes), device=transcoder.device)
        if kind == "steer":
            sign = -1 if clean is None else 1
            return FeatureEdit(
                transcoder, numbers, None, sign * torch.tensor(list(pushes.values()))
            )
        values = torch.zeros(len(numbers))
        if kind == "swap" and clean is not None:
            values = activations_of(transcoder, clean.x[layer, -1:], numbers)
        return FeatureEdit(transcoder, numbers, torch.zeros(()), values)

    @torch.no_grad()
    def _norm(self, feature: Feature) -> float:
        number = slice(feature.feature, feature.feature + 1)
        return float(decoder_rows(self._transcoders[feature.layer], number).float().norm())
