"""How much of the gap a few units close, when a corrupt prompt gets their clean activations."""

from dataclasses import dataclass
from itertools import product

import torch

from sae_lens_transcoders.decisions.attribution import Attribution, Unit, best_units, by_layer
from sae_lens_transcoders.decisions.branches import Part, Trace, Variant, replacing
from sae_lens_transcoders.decisions.causal import Effect, effect
from sae_lens_transcoders.decisions.contrast import Edits, Observation
from sae_lens_transcoders.replacement.layer_state import FeatureEdit

COUNTS, SCOPES = (5, 20, 50), ("any_layer", "before_vector")


@dataclass(frozen=True)
class Swap:
    scope: str
    """"any_layer" that has a transcoder, or those "before_vector"."""
    kind: str
    """"features", "neurons" of the same MLPs, or the features' matched "controls"."""
    count: int
    units: list[Unit]
    """Fewer than `count`, if no more are estimated to help."""
    effect: Effect


class Swaps:
    def __init__(self, attribution: Attribution, vector_layer: int) -> None:
        self._transcoders = attribution.transcoders
        self._units: dict[tuple[str, str, int], list[Unit]] = {}
        ranked = [(feature.layer, feature.feature) for feature in attribution.ranked]
        for scope, count in product(SCOPES, COUNTS):
            end = vector_layer if scope == "before_vector" else None
            features = best_units(attribution.effects, count, end)
            kinds = {
                "features": features,
                "neurons": best_units(attribution.neuron_effects, count, end),
                "controls": list(attribution.matched(features, features + ranked).values()),
            }
            self._units |= {(scope, kind, count): own for kind, own in kinds.items() if own}

    def edits(self, clean: Trace) -> Edits:
        layers = {
            n for (_, kind, _), own in self._units.items() if kind != "neurons" for n, _ in own
        }
        codes = {}
        for layer in layers:
            formula = self._transcoders.formula(layer, hooks=False)
            codes[layer] = formula.encode(formula.chunks(clean.x[layer, -1:])[0])
        edits = {}
        for name, units in self._units.items():
            features, parts = {}, {}
            for layer, numbers in by_layer(units).items():
                if name[1] == "neurons":
                    part = Part("neurons", layer)
                    parts[part] = replacing(clean.parts[part], numbers)
                else:
                    numbers = numbers.to(self._transcoders.at(layer).device)
                    features[layer] = FeatureEdit(
                        numbers, torch.zeros(()), codes[layer].of(numbers)
                    )
            edits[name] = Variant(features=features, parts=parts)
        return edits

    def results(self, seen: Observation) -> list[Swap]:
        """`seen` is the result of running the held-out pairs with `edits`."""
        return [
            Swap(*name, own, effect(seen, seen.corrupt, name)) for name, own in self._units.items()
        ]


def gap_closed(swaps: list[Swap]) -> dict[str, dict[str, float | None]]:
    """By scope and count, the share of the margin's gap that the features close."""
    shares = {(s.scope, s.count): s.effect.margin.value for s in swaps if s.kind == "features"}
    return {scope: {str(n): shares.get((scope, n)) for n in COUNTS} for scope in SCOPES}
