"""Run the same tokens again with a later layer changed, without repeating the earlier ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from sae_lens_transcoders.models.architectures import ARCHITECTURES
from sae_lens_transcoders.models.parts import Model, blocks_of, underlying_model


@contextmanager
def lower_blocks_once(model: Model, layer: int) -> Iterator[None]:
    """After the first pass, the blocks below `layer` give what the last of them gave in that one.

    In the mapped architectures, that output is all that they pass on. Other models run in full.
    """
    plain, recorded = underlying_model(model), list[Tensor]()
    is_mapped = plain is not None and plain.config.model_type in ARCHITECTURES
    blocks = blocks_of(plain)[:layer] if plain is not None and is_mapped else []

    def once(forward: Callable[..., Any], is_last: bool, *args: Any, **kwargs: Any) -> Any:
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
