"""Which tokens of a forward pass a hook is to act on, whatever the padding and the cache."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from sae_lens_transcoders.models.parts import Model, config_of, underlying_model

Positions = Literal["all", "last", "prompt_end"] | int | slice | Sequence[int] | Tensor
"""Indices count each row's real tokens, negative ones from its end. A boolean tensor is a mask of
shape (batch, position) over the sequence as padded."""


class PositionMask:
    """Watches the model's inputs for as long as it lives, since a hook sees only activations."""

    def __init__(self, model: Model, positions: Positions) -> None:
        self._positions = _checked(positions)
        self._prompt_only = isinstance(positions, str) and positions == "prompt_end"
        self._inputs = _Inputs(model)
        if self._positions is not None:
            for handle in self._inputs.watch(model):
                weakref.finalize(self, handle.remove)

    def __call__(self, activations: Tensor) -> Tensor:
        """(batch, position), for the activations of the pass that is under way."""
        n_rows, n_new = activations.shape[:2]
        is_generating = self._inputs.n_cached > 0 and n_new == 1
        if self._positions is None or (self._prompt_only and is_generating):
            return activations.new_full((n_rows, n_new), self._positions is None, dtype=torch.bool)
        real = self._inputs.real_tokens(n_rows, n_new)
        chosen = _chosen(self._positions, real, self._inputs.n_cached == 0)
        return chosen[:, -n_new:].to(activations.device)


def _checked(positions: Positions) -> slice | list[int] | Tensor | None:
    match positions:
        case str() if positions in ("all", "last", "prompt_end"):
            return None if positions == "all" else [-1]
        case Tensor(dtype=torch.bool, ndim=2) | slice():
            return positions
    if not isinstance(positions, str | None):
        indices = torch.as_tensor(positions)
        if indices.ndim < 2 and (
            not indices.numel() or indices.dtype in (torch.int64, torch.int32)
        ):
            return indices.flatten().tolist()
    raise ValueError(
        'positions must be "all", "last", "prompt_end", an index, a slice, a list of indices or a '
        f"boolean (batch, position) mask, not {positions!r}."
    )


def _chosen(positions: slice | list[int] | Tensor, real: Tensor, is_first_pass: bool) -> Tensor:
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
        if is_first_pass and len(inside) < len(positions):
            raise ValueError(f"Row {row} has {len(places)} tokens, too few for {positions}.")
        chosen[row, places[inside]] = True
    return chosen


class _Inputs:
    def __init__(self, model: Model) -> None:
        self.tokens: Tensor | None = None
        self.mask: Any = None
        self.n_cached = 0
        self._model_ids = special_ids(model)

    def watch(self, model: Model) -> list[Any]:
        if (plain := underlying_model(model)) is not None:
            return [plain.base_model.register_forward_pre_hook(self._of_model, with_kwargs=True)]
        return [
            model.embed.register_forward_pre_hook(self._of_embedding),
            model.blocks[0].register_forward_pre_hook(self._of_first_block, with_kwargs=True),
        ]

    def _of_embedding(self, _: Any, args: Any) -> None:
        self.tokens = args[0]

    def _of_first_block(self, _: Any, args: Any, kwargs: Any) -> None:
        self.mask, cache = kwargs.get("attention_mask"), kwargs.get("past_kv_cache_entry")
        self.n_cached = 0 if cache is None else cache.past_keys.shape[1]

    def _of_model(self, _: Any, args: Any, kwargs: Any) -> None:
        self.tokens = args[0] if args else kwargs.get("input_ids")
        self.mask, cache = kwargs.get("attention_mask"), kwargs.get("past_key_values")
        self.n_cached = 0 if cache is None else int(cache.get_seq_length())

    def real_tokens(self, n_rows: int, n_new: int) -> Tensor:
        """(batch, cached and new positions)"""
        shape = n_rows, self.n_cached + n_new
        if isinstance(self.mask, Tensor) and self.mask.shape == shape:
            return self.mask.bool().cpu()
        if self.mask is not None:
            raise ValueError(
                "Positions need a (batch, position) attention mask, and so no static cache."
            )
        if self.n_cached or self.tokens is None:
            return torch.ones(shape, dtype=torch.bool)
        return before_padding(self.tokens, *self._model_ids)


def special_ids(model: Model) -> tuple[int | None, int | None]:
    """The pad and EOS ids. A model without a pad token is padded with EOS."""
    config = config_of(model)
    owner = getattr(model, "tokenizer", None) or (config and config.get_text_config())
    pad, eos = (getattr(owner, f"{name}_token_id", None) for name in ("pad", "eos"))
    eos = eos[0] if isinstance(eos, list) else eos
    return eos if pad is None else pad, eos


def before_padding(tokens: Tensor, pad: int | None, eos: int | None) -> Tensor:
    """(batch, position). Right padding needs no mask to give right logits, so it often has none."""
    trailing = (tokens.cpu() == (-1 if pad is None else pad)).flip(1).cummin(1).values.flip(1)
    trailing[:, 0] = False
    if pad == eos and trailing.sum(1).min() == 1:  # every row ends in it, so the first one is real
        trailing &= trailing.cumsum(1) > 1
    return ~trailing
