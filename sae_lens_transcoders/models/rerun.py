"""Run the same tokens again with a later layer changed, without repeating the earlier ones."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from sae_lens_transcoders.models.adapter import ModelAdapter


@contextmanager
def lower_blocks_once(model: ModelAdapter, layer: int) -> Iterator[None]:
    """After the first pass, the blocks below `layer` just return what the last of them did."""
    blocks, recorded = list(model.block_modules)[:layer], list[Tensor]()
    thread = threading.get_ident()

    def once(forward: Callable[..., Any], is_last: bool, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return forward(*args, **kwargs)
        if recorded:
            return recorded[0].clone()  # since a hook may change it in place
        output = forward(*args, **kwargs)
        if is_last and isinstance(output, Tensor):
            recorded.append(output.clone())
        return output

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(
                _forward_as(block, partial(once, block.forward, block is blocks[-1]))
            )
        yield


@contextmanager
def _forward_as(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")  # which `device_map` sets
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
