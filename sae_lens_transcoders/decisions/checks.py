"""Check an attribution's strongest features by editing them on the held-out pairs."""

from dataclasses import dataclass, replace

import torch

from sae_lens_transcoders.decisions.attribution import Attribution, Feature
from sae_lens_transcoders.decisions.branches import Trace, Variant
from sae_lens_transcoders.decisions.causal import Effect, effect
from sae_lens_transcoders.decisions.contrast import Edits, Observation
from sae_lens_transcoders.replacement.layer_state import FeatureEdit


@dataclass(frozen=True)
class Check:
    """What editing one feature, the top five or their controls does."""

    name: str
    features: list[tuple[int, int]]
    """(layer, feature)"""
    ablate_clean: Effect
    ablate_corrupt: Effect
    swap: Effect
    """The corrupt prompt, with these features' activations taken from the clean one."""
    steer_clean: Effect
    """Subtracts each feature's delta. A control is pushed as far as the feature that it matches."""
    steer_corrupt: Effect
    """Adds the same."""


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
        self._ranked = attribution.ranked

    def edits(self, clean: Trace | None) -> Edits:
        """The edits of a clean prompt or, given the clean one's trace, of a corrupt prompt."""
        kinds = ("ablate", "steer") if clean is None else ("ablate", "steer", "swap")
        groups = {(kind, name): own for kind in kinds for name, own in self._pushes.items()}
        groups |= {("steer", f"{f.layer}/{f.feature}"): {f: f.delta} for f in self._ranked}
        return {
            name: Variant(features={f.layer: self._edit(name[0], f.layer, own, clean) for f in own})
            for name, own in groups.items()
        }

    def confirmed(self, seen: Observation) -> list[Feature]:
        """The ranked features. Each keeps its role only if steering works on both sides."""
        found = []
        for feature in self._ranked:
            name = "steer", f"{feature.layer}/{feature.feature}"
            raised, lowered = (
                float((side.edited[name].margin - side.scores.margin).mean())
                for side in (seen.corrupt, seen.clean)
            )
            role = (
                feature.role if raised > 0 > lowered or feature.role == "opposed" else "unconfirmed"
            )
            found.append(
                replace(feature, role=role, steered=effect(seen, seen.corrupt, name).margin.value)
            )
        return found

    def results(self, seen: Observation) -> list[Check]:
        """`seen` is the result of running the held-out pairs with `edits`."""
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
        formula = self._transcoders.formula(layer, hooks=False)
        pushes = {f.feature: push for f, push in group.items() if f.layer == layer}
        numbers = torch.tensor(list(pushes), device=formula.W_dec.device)
        if kind == "steer":
            sign = -1 if clean is None else 1
            return FeatureEdit(numbers, None, sign * torch.tensor(list(pushes.values())))
        values = torch.zeros(len(numbers))
        if kind == "swap" and clean is not None:
            values = formula.activations(clean.x[layer, -1:], numbers)
        return FeatureEdit(numbers, torch.zeros(()), values)

    @torch.no_grad()
    def _norm(self, feature: Feature) -> float:
        number = slice(feature.feature, feature.feature + 1)
        writes = self._transcoders.writes(feature.layer, number)
        return float(torch.cat([rows for _, rows in writes]).norm())
