"""Hooks that change features.

Each adds (new activation - old activation) x W_dec[f] to the MLP's real output. So what the
transcoder does not explain stays as it is, and an empty edit changes nothing. Lists of hooks can be
added together: a later edit starts from the activations that earlier ones have left.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from sae_lens_transcoders.models.points import Hook
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.layer_state import FeatureEdit
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.positions import PositionRule, Positions
from sae_lens_transcoders.replacement.reading import Features
from sae_lens_transcoders.transcoders.sets import FeatureNumbers, Transcoders, TranscoderSet

Amounts = Mapping[int, float | Tensor] | Mapping[int, Mapping[int, float | Tensor]]
"""By feature, or for a set by layer and then feature: a number, or a tensor (batch,)."""
EditOf = Callable[[Tensor], FeatureEdit]
"""Gives the edit for the tokens that a mask (batch, position) chooses."""
_ZERO = torch.zeros(())


class Units(Protocol):
    """A `FeatureIndex`."""

    def max_activations(
        self, transcoders: TranscoderSet, layer: int, features: list[int]
    ) -> Tensor: ...


def steer(
    model: nn.Module,
    transcoder: Transcoders,
    amounts: Amounts,
    positions: Positions = "all",
    *,
    units: Units | None = None,
) -> list[Hook]:
    """Add amount x W_dec[f] to the MLP's output, whether or not the feature is active.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`, or a set.
        amounts: As in `{17: -4.0}`, or by layer as in `{26: {17: -4.0}}`. An amount may also be a
            tensor (batch,), with one for each row.
        positions: "all"; "last"; "prompt_end", which in generation spares the new tokens; indices
            or a slice over each row's real tokens; or a boolean mask (batch, position).
        units: A `FeatureIndex`. An amount is then a multiple of the feature's largest activation.
    """
    return _by_amounts(
        model, transcoder, amounts, positions, units, lambda f, a: FeatureEdit(f, None, a)
    )


def set_features(
    model: nn.Module,
    transcoder: Transcoders,
    values: Amounts,
    positions: Positions = "all",
    *,
    units: Units | None = None,
) -> list[Hook]:
    """Give features these activations. The arguments are as for `steer`."""
    return _by_amounts(
        model, transcoder, values, positions, units, lambda f, a: FeatureEdit(f, _ZERO, a)
    )


def scale_features(
    model: nn.Module, transcoder: Transcoders, factors: Amounts, positions: Positions = "all"
) -> list[Hook]:
    """Multiply features' activations by these factors. The arguments are as for `steer`."""
    return _by_amounts(
        model, transcoder, factors, positions, None, lambda f, a: FeatureEdit(f, a, _ZERO)
    )


def ablate(
    model: nn.Module,
    transcoder: Transcoders,
    features: FeatureNumbers,
    positions: Positions = "all",
) -> list[Hook]:
    """Zero features: `[17, 40]`, or by layer `{26: [17, 40]}`. The rest is as for `steer`."""
    replacement = ReplacementModel(model, transcoder)
    edits = {
        layer: (numbers, lambda _, numbers=numbers: FeatureEdit(numbers, _ZERO, _ZERO))
        for layer, numbers in replacement.transcoders.features(features).items()
    }
    return _hooks(replacement, edits, positions)


def swap_features(
    model: nn.Module,
    transcoder: Transcoders,
    features: FeatureNumbers,
    source: Features | Mapping[int, Features],
    positions: Positions = "prompt_end",
) -> list[Hook]:
    """Give features the activations that `read_features` found in another run.

    Row by row, the tokens that were read are matched in order with `positions`, so the two runs may
    differ in length. The other arguments are as for `ablate`.
    """
    sources = source if isinstance(source, Mapping) else {source.layer: source}

    def swap(numbers: Tensor, values: Tensor, n_read: list[int], mask: Tensor) -> FeatureEdit:
        if (n_chosen := mask.sum(1).tolist()) != n_read:
            raise ValueError(
                f"The source has {n_read} tokens in its rows, and the edit {n_chosen}."
            )
        return FeatureEdit(numbers, _ZERO, values)

    replacement, edits = ReplacementModel(model, transcoder), {}
    for layer, numbers in replacement.transcoders.features(features).items():
        if (read := sources.get(layer)) is None:
            raise ValueError(f"The source was read at layers {list(sources)}, not at {layer}.")
        values, n_read = read.of(numbers.tolist()), read.mask.sum(1).tolist()
        edits[layer] = numbers, partial(swap, numbers, values, n_read)
    return _hooks(replacement, edits, positions)


def amounts_by_layer(transcoders: TranscoderSet, amounts: Amounts) -> dict[int, Any]:
    values = amounts.values() if isinstance(amounts, Mapping) else [None]
    named = transcoders.by_layer(amounts, all(isinstance(own, Mapping) for own in values))
    for own in named.values():
        if not isinstance(own, Mapping) or any(isinstance(a, Mapping) for a in own.values()):
            raise ValueError(f"Give a number for each feature, as in {{17: 4.0}}, not {own!r}.")
    return named


def _by_amounts(
    model: nn.Module,
    transcoders: Transcoders,
    amounts: Amounts,
    positions: Positions,
    units: Units | None,
    make: Callable[[Tensor, Tensor], FeatureEdit],
) -> list[Hook]:
    def edit_of(numbers: Tensor, layer: int, mask: Tensor) -> FeatureEdit:
        # A tensor is read in each pass, so that an optimiser can change it in place.
        has_tensors = any(isinstance(amount, Tensor) for amount in named[layer].values())
        table = _table(named[layer]) if has_tensors else tables[layer]
        if len(table) not in (1, len(mask)):
            raise ValueError(
                f"There are amounts for {len(table)} rows, but the batch has {len(mask)}. "
                "Beam search repeats each row."
            )
        table = table * scales[layer] if scales else table
        return make(numbers, table if len(table) == 1 else table[mask.nonzero()[:, 0]])

    replacement = ReplacementModel(model, transcoders)
    named = amounts_by_layer(replacement.transcoders, amounts)
    tables = {layer: _table(own) for layer, own in named.items()}
    scales = {
        layer: units.max_activations(replacement.transcoders, layer, list(own))
        for layer, own in named.items()
        if own and units is not None
    }
    edits = {
        layer: (numbers, partial(edit_of, numbers, layer))
        for layer, numbers in replacement.transcoders.features(named).items()
    }
    return _hooks(replacement, edits, positions)


def _table(amounts: Mapping[int, float | Tensor]) -> Tensor:
    """(1 or batch, features)"""
    columns = [torch.as_tensor(a, dtype=torch.float64).cpu().reshape(-1) for a in amounts.values()]
    return torch.stack(torch.broadcast_tensors(*columns), dim=1) if columns else torch.zeros(1, 0)


def _hooks(
    replacement: ReplacementModel, edits: Mapping[int, tuple[Tensor, EditOf]], positions: Positions
) -> list[Hook]:
    """An edit is made at its own layer, and written into every layer that its features reach."""
    rule = PositionRule(replacement.adapter, positions)

    def apply(
        source: int, edit_of: EditOf, layer: int, forward_pass: ForwardPass, y: Tensor
    ) -> Tensor:
        state = replacement.state(forward_pass, source)
        if layer == source and (mask := rule.mask(forward_pass.inputs, y.shape)).any():
            state.edit(edit_of(mask), mask)
        return forward_pass.write(state, layer, y)

    return replacement.hooks(
        (layer, partial(apply, source, edit_of, layer))
        for source, (numbers, edit_of) in edits.items()
        for layer in (replacement.transcoders.writes_to(source) if len(numbers) else ())
    )
