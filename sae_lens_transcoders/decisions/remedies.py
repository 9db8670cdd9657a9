"""The three kinds of fix, as edits of a turn's last token and as hooks, and their harm to text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.data.contexts import ContextStream, Layout
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.decisions.ablations import random_like
from sae_lens_transcoders.decisions.branches import Part, Trace, Variant, adding
from sae_lens_transcoders.decisions.vector import Vector, add_vector
from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.points import Hook
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.replacement.interventions import amounts_by_layer, scale_features, steer
from sae_lens_transcoders.replacement.layer_state import FeatureEdit
from sae_lens_transcoders.replacement.model import ReplacementModel, hooked
from sae_lens_transcoders.replacement.positions import Positions

CONTEXT_SIZE = 128


class VectorFix:
    def __init__(self, replacement: ReplacementModel, vector: Vector) -> None:
        vector.require_own_model(replacement.adapter)
        _require_some(vector.values)
        self._model, self._vector = replacement.adapter.model, vector
        self.name, self.first_layer = f"the vector at layer {vector.layer}", vector.layer

    def variants(self, trace: Trace, strength: float, n_controls: int) -> list[Variant]:
        """The fix, and then random pushes of the same length."""
        values = self._vector.values.float().cpu()
        pushes = torch.cat([values[None], random_like(values, n_controls)])
        return [Variant({self.first_layer: adding(strength * push)}) for push in pushes]

    def hooks(self, strength: float, positions: Positions) -> list[Hook]:
        return add_vector(self._model, self._vector, strength, positions)


class FeatureFix:
    """With amounts, it adds strength x amount. Without, it scales activations by 1 + strength."""

    def __init__(self, replacement: ReplacementModel, fix: Any) -> None:
        self._model, self._transcoders = replacement.adapter.model, replacement.transcoders
        if not self._transcoders:
            raise ValueError("A fix is a `Vector`, or features, which need their transcoders.")
        self._amounts = amounts_by_layer(self._transcoders, fix) if _has_amounts(fix) else None
        self._numbers = self._transcoders.features(self._amounts or fix)
        names = [f"{n}:{number}" for n, own in self._numbers.items() for number in own.tolist()]
        _require_some(torch.cat([torch.zeros(1), *map(self._offsets, self._numbers)]))
        self.name = f"{'steering' if self._amounts else 'scaling'} {', '.join(names[:6])}"
        self.name += f" and {len(names) - 6} more" * (len(names) > 6)
        self.first_layer = min(self._numbers)

    def variants(self, trace: Trace, strength: float, n_controls: int) -> list[Variant]:
        """The fix, and then random pushes of the lengths that it has on this turn."""
        edits, writes = {}, dict[int, Tensor]()
        for layer, numbers in self._numbers.items():
            formula = self._transcoders.formula(layer, hooks=False)
            change = strength * self._offsets(layer)
            edits[layer] = FeatureEdit(numbers, None, change)
            if self._amounts is None:
                edits[layer] = FeatureEdit(numbers, 1 + change, torch.zeros(()))
                change = change * formula.activations(trace.x[layer, -1:], numbers)[0].cpu()
            for into, rows in self._transcoders.writes(layer, numbers):
                writes[into] = writes.get(into, 0) + change.float() @ rows.cpu()
        controls = [dict[Part, Callable[[Tensor], Tensor]]() for _ in range(n_controls)]
        for layer, write in writes.items():
            for control, push in zip(controls, random_like(write, n_controls, layer), strict=True):
                control[Part("mlp", layer)] = adding(push * (1 if strength > 0 else -1))
        return [Variant(features=edits), *(Variant(parts=control) for control in controls)]

    def hooks(self, strength: float, positions: Positions) -> list[Hook]:
        edit, base = (scale_features, 1) if self._amounts is None else (steer, 0)
        values = {
            layer: dict(zip(own.tolist(), base + strength * self._offsets(layer), strict=True))
            for layer, own in self._numbers.items()
        }
        return edit(self._model, self._transcoders, values, positions)

    def _offsets(self, layer: int) -> Tensor:
        if self._amounts is None:
            return torch.ones(len(self._numbers[layer]))
        return torch.tensor(list(map(float, self._amounts[layer].values())))


Fix = VectorFix | FeatureFix


def fix_of(replacement: ReplacementModel, fix: Any) -> Fix:
    return (VectorFix if isinstance(fix, Vector) else FeatureFix)(replacement, fix)


def _has_amounts(fix: Any) -> bool:
    """{17: -4.0} and {26: {17: -4.0}} do. [17] and {26: [17]} do not."""
    values = fix.values() if isinstance(fix, Mapping) else ()
    return any(isinstance(one, Mapping) or not isinstance(one, Iterable) for one in values)


def _require_some(values: Tensor) -> None:
    if not 0 < values.float().norm() < torch.inf:
        raise ValueError("The fix is empty, zero or not finite.")


def ordinary_text(model: ModelAdapter, source: Source, n_tokens: int) -> list[list[int]]:
    size = min(CONTEXT_SIZE, model.max_positions, max(3, n_tokens))
    layout = Layout.from_settings({"context_size": size}, model.tokenizer, model.max_positions)
    contexts = islice(ContextStream(source, layout), -(-n_tokens // size))
    if not (found := [one.tokens[:size] for one in contexts if len(one.tokens) > 2]):
        raise ValueError(f"{source} has no text to measure the harm on.")
    return found


@torch.no_grad()
def harm(model: ModelAdapter, fix: Fix, strengths: Sequence[float], context: list[int]) -> Tensor:
    """(strengths, 2): the sums of the KL and of the added loss, with the fix at every token."""
    tokens = torch.tensor([context])

    def log_probabilities(strength: float) -> Tensor:
        with hooked(model.model, fix.hooks(strength, slice(1, None))):
            hidden = model.hidden(partial(model.logits, tokens))
        return model.readout(hidden[:, 1:-1])[0].float().log_softmax(-1).cpu()

    with model.exclusive_eval(), lower_blocks_once(model, fix.first_layer):
        p, sums = log_probabilities(0), []
        for q in map(log_probabilities, strengths):
            kl = F.kl_div(q, p, log_target=True, reduction="sum")
            sums.append([kl, F.nll_loss(q - p, tokens[0, 2:], reduction="sum")])
    return torch.tensor(sums)
