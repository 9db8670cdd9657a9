"""The state after one sequence of tokens, from which any prompt that starts like it continues."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from transformers import DynamicCache, DynamicLayer

from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.models.adapter import ModelAdapter


class SharedPrefix:
    """Keys and values can be cut back to any length. A recurrent state serves only whole."""

    def __init__(self, model: ModelAdapter, tokens: list[int]) -> None:
        self._model, self.tokens = model, tokens

    @cached_property
    def can_cut(self) -> bool:
        plain: Any = self._model.hugging_face
        return all(
            type(layer) is DynamicLayer for layer in DynamicCache(config=plain.config).layers
        )

    def n_reused(self, tokens: list[int]) -> int:
        n_common = prefix.common_length([self.tokens, tokens])
        return n_common if n_common == len(self.tokens) or self.can_cut else 0

    @contextmanager
    def state_after(self, tokens: list[int]) -> Iterator[Any]:
        """For a while, and one at a time."""
        if (n_reused := self.n_reused(tokens)) < len(self.tokens):
            yield self.moved_to(tokens)._state
            return
        with prefix.borrowed(self._state) as state:
            yield prefix.extended(self._model, state, tokens[n_reused:])

    def moved_to(self, tokens: list[int]) -> SharedPrefix:
        """Another, for which only the tokens that differ are run. This one stays as it is."""
        moved, n_reused = SharedPrefix(self._model, tokens), self.n_reused(tokens)
        state = self._copy(n_reused) if n_reused else None
        moved._state = prefix.extended(self._model, state, tokens[n_reused:])
        return moved

    @cached_property
    def _state(self) -> Any:
        return prefix.extended(self._model, None, self.tokens)

    def _copy(self, length: int) -> Any:
        if not self.can_cut:
            return copy.deepcopy(self._state)
        own = copy.copy(self._state)
        own.layers = list(map(copy.copy, own.layers))
        for layer in own.layers:  # views will do, since extending them makes new tensors
            layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
        return own
