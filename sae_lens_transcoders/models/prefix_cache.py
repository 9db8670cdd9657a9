"""Keep the model's state after a prefix, so that many contexts can continue from it.

The state is Hugging Face's cache: keys and values, or a recurrent layer's memory. A prefix always
runs in the same blocks of tokens, so its state is the same, bit for bit, whether it was kept or is
computed again. That is why a resumed run needs none of it.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers import DynamicCache, PreTrainedModel

from sae_lens_transcoders.models.architectures import ARCHITECTURES
from sae_lens_transcoders.models.parts import Model, blocks_of, device_of, underlying_model
from sae_lens_transcoders.models.running import StopForward, logits_of

MAX_BYTES = 2**30
MIN_STATES = 3
"""Kept whatever their size: those of one prefix, and of its last two blocks' starts."""

Prefix = tuple[int, ...]


class PrefixCache:
    def __init__(self, model: Model, last_layer: int | None = None) -> None:
        """With `last_layer`, the states serve only passes that stop in that block."""
        self._model, self._last_layer = model, last_layer
        self._plain: Any = underlying_model(model)
        on_cpu = device_of(model).type == "cpu"
        self._block_size = 64 if on_cpu else 512
        self.max_attended = 2**12 if on_cpu else 2**16
        """Rows x (prefix + tokens) in a pass, since each row has a copy of one layer's state."""
        self._states: OrderedDict[Prefix, tuple[DynamicCache, int]] = OrderedDict()
        self.pass_cost = self._block_size if _can_run_in_parts(self._plain) else torch.inf
        """About how many tokens one more pass is worth. Infinite if contexts must run whole."""

    def continuing(self, prefix: Prefix) -> Callable[[Tensor], Tensor]:
        """A function from the tokens (batch, position) after the prefix to their logits.

        Call this before adding hooks, which would also see the prefix being run.
        """
        if not prefix:
            return partial(logits_of, self._model)
        return partial(self._logits_after, self._state_after(prefix))

    def _logits_after(self, state: DynamicCache, tokens: Tensor) -> Tensor:
        with branching(self._plain, state) as cache:
            tokens = tokens.to(device_of(self._plain))
            return self._plain(tokens, past_key_values=cache, use_cache=True).logits

    @torch.no_grad()
    def _state_after(self, prefix: Prefix) -> DynamicCache:
        ends = [*range(self._block_size, len(prefix), self._block_size), len(prefix)]
        done = next((end for end in reversed(ends) if prefix[:end] in self._states), 0)
        state = DynamicCache(config=self._plain.config)
        if done:
            self._states.move_to_end(prefix[:done])
            state = self._states[prefix[:done]][0]
        for end in (end for end in ends if end > done):
            state = copy.deepcopy(state) if prefix[:done] in self._states else state
            self._extend(state, prefix[done:end])
            if (done := end) in ends[-MIN_STATES:]:  # other prefixes branch off near the end
                self._keep(prefix[:end], state)
        return state

    def _extend(self, state: DynamicCache, tokens: Prefix) -> None:
        with ExitStack() as stack, suppress(StopForward):
            if self._last_layer is not None:
                block = blocks_of(self._plain)[self._last_layer]
                stack.enter_context(block.register_forward_hook(_stop))
            ids = torch.tensor([tokens], device=device_of(self._plain))
            self._plain.base_model(ids, past_key_values=state, use_cache=True)

    def _keep(self, prefix: Prefix, state: DynamicCache) -> None:
        self._states[prefix] = state, sum(_n_bytes(vars(layer)) for layer in state.layers)
        while len(self._states) > MIN_STATES and self._total_bytes() > MAX_BYTES:
            self._states.popitem(last=False)

    def _total_bytes(self) -> int:
        return sum(n_bytes for _, n_bytes in self._states.values())


@contextmanager
def branching(model: PreTrainedModel, state: Any) -> Iterator[Any]:
    """A cache with which every row of a batch continues from one state, and leaves it unchanged.

    Only the block that is running has a copy for each row.
    """
    cache = copy.copy(state)

    def copy_for_rows(layer: int, _: Any, args: Any) -> None:
        cache.layers[layer] = copy.deepcopy(state.layers[layer])
        cache.layers[layer].reorder_cache(torch.zeros(len(args[0]), dtype=torch.long))

    def drop_copies(layer: int, *_: Any) -> None:
        cache.layers[layer] = state.layers[layer]

    with ExitStack() as stack:
        if state is not None:
            cache.layers = list(state.layers)
            for layer, block in enumerate(blocks_of(model)):
                stack.enter_context(block.register_forward_pre_hook(partial(copy_for_rows, layer)))
                stack.enter_context(block.register_forward_hook(partial(drop_copies, layer)))
        yield cache


def _can_run_in_parts(model: PreTrainedModel | None) -> bool:
    """A user's hook may count positions, which would then be those of a part."""
    if model is None or model.config.model_type not in ARCHITECTURES:
        return False
    modules = (module for block in blocks_of(model) for module in block.modules())
    return not any(map(_has_users_hooks, modules))


def _has_users_hooks(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    authors = {str(getattr(hook, "func", hook).__module__).partition(".")[0] for hook in hooks}
    # TransformerLens wraps a user's hook, but only at a hook point.
    own = set() if isinstance(module, HookPoint) else {"transformers", "transformer_lens"}
    return bool(authors - own)


def _n_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_n_bytes, value.values()))
    return value.nbytes if isinstance(value, Tensor) else 0


def _stop(*_: Any) -> None:
    raise StopForward
