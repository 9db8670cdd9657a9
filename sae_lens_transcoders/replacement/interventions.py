"""Hooks that change features.

Each adds (new activation - old activation) x W_dec[f] to the MLP's real output. So what the
transcoder does not explain stays as it is, and an empty edit changes nothing. Add the lists of
several calls together to edit several layers.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.models.parts import Model
from sae_lens_transcoders.models.positions import (
    PositionMask,
    Positions,
    before_padding,
    special_ids,
)
from sae_lens_transcoders.models.running import Hook, as_batch, logits_of, mlp_inputs
from sae_lens_transcoders.models.sites import site_of
from sae_lens_transcoders.replacement.codes import (
    activations_of,
    checked_features,
    decoder_rows,
    sparse_code,
)
from sae_lens_transcoders.replacement.hooks import edit_mlp, edits_so_far, free_site

Amounts = Mapping[int, float | Tensor]
"""By feature: a number, or a tensor (batch,) with one for each row."""


@dataclass(frozen=True)
class FeatureEdit:
    """Each feature's activation a becomes `factor` x a + `offset`."""

    transcoder: Transcoder
    features: Tensor
    factor: Tensor | None
    """(features,) or (tokens, features), like `offset`. None leaves a alone, and unread."""
    offset: Tensor

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The new y, for x and y (tokens, d_model)."""
        change = self.offset.to(self.transcoder.W_dec)
        if self.factor is not None:
            activations = activations_of(self.transcoder, x, self.features)
            change = change + (self.factor.to(change) - 1) * activations
        written = change @ decoder_rows(self.transcoder, self.features)
        return (y + written.to(y.device)).to(y.dtype)


def steer(
    model: Model, transcoder: Transcoder, amounts: Amounts, positions: Positions = "all"
) -> list[Hook]:
    """Add amount x W_dec[f] to the MLP's output, whether or not the feature is active.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`.
        amounts: By feature, a number of either sign, or a tensor (batch,) with one for each row.
        positions: "all"; "last"; "prompt_end", which in generation spares the new tokens; indices
            or a slice over each row's real tokens; or a boolean mask (batch, position).
    """
    offsets = _table(amounts)
    return _hooks(model, transcoder, amounts, positions, lambda mask: (None, _rows(offsets, mask)))


def set_features(
    model: Model, transcoder: Transcoder, values: Amounts, positions: Positions = "all"
) -> list[Hook]:
    """Give features these activations. The arguments are as for `steer`."""
    offsets, zero = _table(values), torch.zeros(())
    return _hooks(model, transcoder, values, positions, lambda mask: (zero, _rows(offsets, mask)))


def scale_features(
    model: Model, transcoder: Transcoder, factors: Amounts, positions: Positions = "all"
) -> list[Hook]:
    """Multiply features' activations by these factors. The arguments are as for `steer`."""
    table, zeros = _table(factors), torch.zeros(len(factors))
    return _hooks(model, transcoder, factors, positions, lambda mask: (_rows(table, mask), zeros))


def ablate(
    model: Model,
    transcoder: Transcoder,
    features: Iterable[int] | int,
    positions: Positions = "all",
) -> list[Hook]:
    """Subtract a_f W_dec[f] from the MLP's output. The other arguments are as for `steer`."""
    zeros = dict.fromkeys(checked_features(transcoder, features).tolist(), 0.0)
    return scale_features(model, transcoder, zeros, positions)


class Features(NamedTuple):
    """Feature activations at the tokens that were read."""

    code: Tensor
    """Sparse COO, (tokens, d_sae); the tokens are in the order of `mask.nonzero()`."""
    mask: Tensor
    """(batch, position): which tokens those are."""
    layer: int

    def of(self, features: Iterable[int]) -> Tensor:
        """Dense, (tokens, len(features))."""
        numbers = torch.tensor(list(features), dtype=torch.long, device=self.code.device)
        return self.code.index_select(1, numbers).to_dense()


@torch.no_grad()
def read_features(
    model: Model,
    transcoder: Transcoder,
    tokens: Tensor,
    positions: Positions = "all",
    attention_mask: Tensor | None = None,
) -> Features:
    """Run tokens (batch, position) as far as the MLP, and return its features as a sparse code.

    The code is (chosen tokens, d_sae). Inside `hooked`, edits of earlier layers count. Left padding
    needs `attention_mask` (batch, position).
    """
    tokens, site = as_batch(tokens), site_of(model, transcoder)
    is_all = isinstance(positions, str) and positions == "all"
    choose = PositionMask(model, slice(None) if is_all else positions)
    if attention_mask is None:
        attention_mask = before_padding(tokens, *special_ids(model)).long()
    (seen,) = mlp_inputs(partial(logits_of, model, mask=attention_mask), [site], tokens)
    mask = choose(seen.x)
    return Features(sparse_code(transcoder, seen.x[mask]), mask.cpu(), site.layer)


def swap_features(
    model: Model,
    transcoder: Transcoder,
    features: Iterable[int] | int,
    source: Features,
    positions: Positions = "prompt_end",
) -> list[Hook]:
    """Give features the activations that `read_features` found in another run.

    Row by row, the tokens that were read are matched in order with `positions`, so the two runs may
    differ in length. `source.code` is (tokens read, d_sae), and its `mask` (batch, position).
    """
    numbers = checked_features(transcoder, features).tolist()
    if source.layer != (layer := site_of(model, transcoder).layer):
        raise ValueError(f"The source was read at layer {source.layer}, not at {layer}.")
    values, n_read = source.of(numbers), source.mask.sum(1).tolist()

    def settings(mask: Tensor) -> tuple[Tensor, Tensor]:
        if (n_chosen := mask.sum(1).tolist()) != n_read:
            raise ValueError(
                f"The source has {n_read} tokens in its rows, and the edit {n_chosen}."
            )
        return torch.zeros(()), values

    return _hooks(model, transcoder, numbers, positions, settings)


def _hooks(
    model: Model,
    transcoder: Transcoder,
    features: Iterable[int],
    positions: Positions,
    settings: Callable[[Tensor], tuple[Tensor | None, Tensor]],
) -> list[Hook]:
    """`settings` gives the factor and the offset for the tokens that a mask chooses."""
    site, numbers = free_site(model, transcoder), checked_features(transcoder, features)
    choose = PositionMask(model, positions)

    def edit(x: Tensor, y: Tensor) -> Tensor:
        if not (mask := choose(y)).any():
            return y
        feature_edit = FeatureEdit(transcoder, numbers, *settings(mask))
        for owner, earlier, where in edits_so_far(site) if feature_edit.factor is not None else ():
            # The activation is read from x, which knows nothing of an earlier edit.
            if (
                owner == id(transcoder)
                and torch.isin(numbers, earlier).any()
                and (mask & where).any()
            ):
                raise ValueError("A feature is edited twice at one token. Make that one edit.")
        edits_so_far(site).append((id(transcoder), numbers, mask))
        return y.index_put((mask,), feature_edit(x[mask], y[mask]))

    return edit_mlp(site, edit) if len(numbers) else []


def _table(amounts: Amounts) -> Tensor:
    """(1 or batch, features)"""
    if not isinstance(amounts, Mapping):
        raise ValueError(f"Give a number for each feature, as in {{17: 4.0}}, not {amounts!r}.")
    columns = [torch.as_tensor(a, dtype=torch.float64).cpu().reshape(-1) for a in amounts.values()]
    return torch.stack(torch.broadcast_tensors(*columns), dim=1) if columns else torch.zeros(1, 0)


def _rows(table: Tensor, mask: Tensor) -> Tensor:
    if len(table) not in (1, len(mask)):
        raise ValueError(f"There are amounts for {len(table)} rows, but the batch has {len(mask)}.")
    return table if len(table) == 1 else table[mask.nonzero()[:, 0].cpu()]
