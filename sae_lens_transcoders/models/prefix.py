"""Keep the model's state after a prefix, so that many contexts can continue from it.

The state is Hugging Face's cache: keys and values, or a recurrent layer's memory. A prefix always
runs in the same chunks of tokens, so its state is the same, bit for bit, whether it was kept or is
computed again. That is why a resumed run needs none of it.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.points import Point, StopForward, stop

MAX_EXTENSION = 512
"""Tokens in one pass that extends a state. Such a pass needs a mask of size tokens x all tokens."""
MAX_BYTES = 2**30
MIN_STATES = 3
"""Always kept: a prefix's final state, and those at the two chunk boundaries before it."""

Prefix = tuple[int, ...]


def common_length(prompts: Sequence[list[int]]) -> int:
    """How many tokens all the prompts have in common at their start."""
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


@torch.no_grad()
def extended(
    model: ModelAdapter, state: Any, tokens: Sequence[int], last_layer: int | None = None
) -> Any:
    """The state after some more tokens. `state` is changed in place; None is the empty one."""
    plain: Any = model.hugging_face
    for start in range(0, len(tokens), MAX_EXTENSION):
        state = DynamicCache(config=plain.config) if state is None else state
        ids = torch.tensor([tokens[start : start + MAX_EXTENSION]], device=model.device)
        last_block = Point(model.block_modules[-1 if last_layer is None else last_layer])
        with last_block.attach(stop), suppress(StopForward):
            plain(ids, past_key_values=state, use_cache=True)
    return state


@contextmanager
def borrowed(state: Any) -> Iterator[Any]:
    """A state to extend for a while. Keys and values are not copied, but cut back afterwards."""
    if state is None:
        yield None
        return
    own, length = copy.copy(state), state.get_seq_length()
    shared: list[Any] = [layer for layer in state.layers if type(layer) is DynamicLayer]
    own.layers = [layer if layer in shared else copy.deepcopy(layer) for layer in state.layers]
    try:
        yield own
    finally:
        for layer in shared:
            layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]


def logits_after(model: ModelAdapter, state: Any, tokens: Tensor) -> Tensor:
    """Continue every row of tokens (batch, position) from one state, which stays as it is.

    Only the block that is running has a copy of the state for each row.
    """
    plain: Any = model.hugging_face
    if state is None:
        return model.logits(tokens)
    cache = copy.copy(state)
    cache.layers = list(state.layers)
    # Nothing reads the new recurrent state, and writing it in place would spoil gradients.
    cache.update_recurrent_state = lambda new, *_, **__: new

    def copy_for_rows(layer: int, hidden: Tensor) -> None:
        cache.layers[layer] = copy.deepcopy(state.layers[layer])
        cache.layers[layer].reorder_cache(torch.zeros(len(hidden), dtype=torch.long))

    def drop_copies(layer: int, _: Tensor) -> None:
        cache.layers[layer] = state.layers[layer]

    with ExitStack() as stack:
        for layer, block in enumerate(model.block_modules):
            stack.enter_context(Point(block, "input").attach(partial(copy_for_rows, layer)))
            stack.enter_context(Point(block).attach(partial(drop_copies, layer)))
        return plain(tokens.to(model.device), past_key_values=cache, use_cache=True).logits


def can_run_in_parts(model: ModelAdapter) -> bool:
    """Not with a user's hooks, which may count positions and would count those of a part."""
    if model.hugging_face is None or model.has_hooks:
        return False
    return model.remembered("runs_in_parts", partial(_parts_equal_whole, model))


@torch.no_grad()
def _parts_equal_whole(model: ModelAdapter) -> bool:
    """Try it, also with a row that joins in mid-pass. Some caches are silently wrong at this."""
    tokens = torch.arange(1, 8)[None]
    whole = model.hidden(partial(model.logits, tokens))[:, 5:]
    try:
        state = extended(model, None, tokens[0, :5].tolist())
        with Point(model.block_modules[-1], "input").attach(lambda hidden: hidden.repeat(2, 1, 1)):
            parts = model.hidden(partial(logits_after, model, state, tokens[:, 5:]))
    except AttributeError, IndexError, RuntimeError, TypeError, ValueError:
        return False
    tolerance = max(1e-4, 8 * torch.finfo(model.dtype).eps)
    return bool((parts - whole).float().norm() <= tolerance * parts.float().norm())


class PrefixCache:
    """The states after recent prefixes, within a budget of memory."""

    def __init__(self, model: ModelAdapter, last_layer: int | None = None) -> None:
        """With `last_layer`, the states serve only passes that stop in that block."""
        self._model, self._last_layer = model, last_layer
        on_cpu = model.device.type == "cpu"
        self._chunk_size = 64 if on_cpu else 512
        self.max_attended = 2**12 if on_cpu else 2**16
        """Rows x (prefix + tokens) in a pass, since each row has a copy of one layer's state."""
        self._states: OrderedDict[Prefix, tuple[DynamicCache, int]] = OrderedDict()
        self._has_hooks = model.has_hooks

    @cached_property
    def pass_cost(self) -> float:
        """About how many tokens one more pass is worth. Infinite if contexts must run whole."""
        return self._chunk_size if can_run_in_parts(self._model) else torch.inf

    def forward(self, prefix: Prefix, tokens: Tensor, mask: Tensor) -> Callable[[], Tensor]:
        """The pass that gives the logits of right-padded tokens (batch, position) after a prefix.

        Call this before adding hooks, which would also see the prefix being run.
        """
        if prefix:
            return partial(logits_after, self._model, self._state_after(prefix), tokens)
        # The model is faster without the mask, which only hooks that count positions need.
        return partial(self._model.logits, tokens, mask if self._has_hooks else None)

    def _state_after(self, prefix: Prefix) -> DynamicCache:
        ends = [*range(self._chunk_size, len(prefix), self._chunk_size), len(prefix)]
        done = next((end for end in reversed(ends) if prefix[:end] in self._states), 0)
        state: Any = None
        if done:
            self._states.move_to_end(prefix[:done])
            state = self._states[prefix[:done]][0]
        for end in (end for end in ends if end > done):
            state = copy.deepcopy(state) if prefix[:done] in self._states else state
            state = extended(self._model, state, prefix[done:end], self._last_layer)
            if (done := end) in ends[-MIN_STATES:]:  # other prefixes branch off near the end
                self._keep(prefix[:end], state)
        return state

    def _keep(self, prefix: Prefix, state: DynamicCache) -> None:
        self._states[prefix] = state, sum(_n_bytes(vars(layer)) for layer in state.layers)
        while len(self._states) > MIN_STATES and self._total_bytes() > MAX_BYTES:
            self._states.popitem(last=False)

    def _total_bytes(self) -> int:
        return sum(n_bytes for _, n_bytes in self._states.values())


def _n_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_n_bytes, value.values()))
    return value.nbytes if isinstance(value, Tensor) else 0
