"""Which tokens of a forward pass an edit acts on, whatever the padding and the cache."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from sae_lens_transcoders.data.prompts import unpadded
from sae_lens_transcoders.models.adapter import CallInputs, ModelAdapter

Positions = Literal["all", "last", "prompt_end"] | int | slice | Sequence[int] | Tensor
"""Indices count each row's real tokens, negative ones from its end. A boolean tensor is a mask of
shape (batch, position) over the sequence as padded."""


class PositionRule:
    """Chooses tokens as if the prompt ran in one pass, and each new token in one of its own."""

    def __init__(self, model: ModelAdapter, positions: Positions) -> None:
        self._positions, self._special_ids = _checked(positions), model.special_ids
        self._is_prompt_only = isinstance(positions, str) and positions == "prompt_end"

    def mask(self, inputs: CallInputs | None, shape: torch.Size) -> Tensor:
        """(batch, position), on the CPU, for the activations of one pass."""
        n_rows, n_new = shape[:2]
        if self._positions is None:
            return torch.ones(n_rows, n_new, dtype=torch.bool)
        if inputs is None:
            raise ValueError("Positions can be counted only in a call of the whole model.")
        real = self._real_tokens(inputs, n_new).expand(n_rows, -1)
        start, end = inputs.n_cached, inputs.n_cached + n_new
        n_prompt = inputs.prompt_length or (start if start and n_new == 1 else end)
        real = torch.cat([real, real.new_ones(len(real), max(0, n_prompt - end))], dim=1)
        chosen = torch.zeros_like(real)
        if start < n_prompt:
            chosen[:, :n_prompt] = _chosen(self._positions, real[:, :n_prompt], must_fit=not start)
        for new in () if self._is_prompt_only else range(max(start, n_prompt), end):
            chosen[:, new] = _chosen(self._positions, real[:, : new + 1], must_fit=False)[:, new]
        return chosen[:, start:end]

    def _real_tokens(self, inputs: CallInputs, n_new: int) -> Tensor:
        """(batch or 1, cached and new positions)"""
        mask, length = inputs.attention_mask, inputs.n_cached + n_new
        if isinstance(mask, Tensor) and mask.shape[1:] == (length,):
            return mask.bool().cpu()
        if mask is not None:
            raise ValueError(
                "Positions need a (batch, position) attention mask, and so no static cache."
            )
        if inputs.n_cached or inputs.prompt_length or inputs.tokens is None:
            return torch.ones(1, length, dtype=torch.bool)
        return unpadded(inputs.tokens, *self._special_ids)


def _checked(positions: Positions) -> slice | list[int] | Tensor | None:
    match positions:
        case str() if positions in ("all", "last", "prompt_end"):
            return None if positions == "all" else [-1]
        case Tensor(dtype=torch.bool, ndim=2) | slice():
            return positions
    if not isinstance(positions, str | None):
        indices = torch.as_tensor(positions)
        is_whole = not indices.numel() or indices.dtype in (torch.int64, torch.int32)
        if indices.ndim < 2 and is_whole:
            return indices.flatten().tolist()
    raise ValueError(
        'positions must be "all", "last", "prompt_end", an index, a slice, a list of indices or a '
        f"boolean (batch, position) mask, not {positions!r}."
    )


def _chosen(positions: slice | list[int] | Tensor, real: Tensor, must_fit: bool) -> Tensor:
    chosen = torch.zeros_like(real)
    if isinstance(positions, Tensor):
        # In generation the sequence outgrows the mask, and the new tokens are left alone.
        if len(positions) not in (1, len(real)) or positions.shape[1] > real.shape[1]:
            raise ValueError(
                f"The mask is {tuple(positions.shape)}, the tokens {tuple(real.shape)}."
            )
        chosen[:, : positions.shape[1]] = positions
        return chosen
    for row, is_real in enumerate(real):
        places = is_real.nonzero()[:, 0]
        if isinstance(positions, slice):
            chosen[row, places[positions]] = True
            continue
        inside = [index for index in positions if -len(places) <= index < len(places)]
        if must_fit and len(inside) < len(positions):
            raise ValueError(f"Row {row} has {len(places)} tokens, too few for {positions}.")
        chosen[row, places[inside]] = True
    return chosen
