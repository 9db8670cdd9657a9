"""Places in a forward pass where activations can be read or replaced, on any kind of model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint

Hook = tuple[str, Callable[..., Tensor | None]]
"""A TransformerLens hook: a name, and a function of `(activations, hook)`."""
PointSide = Literal["input", "output"]
Callback = Callable[[Tensor], Tensor | None]
"""Is given the activations at a point, and may return new ones."""

# `set_stance` is process-wide, so the last `uncompiled` context to close restores it.
_STANCE_LOCK, _stance, _open_contexts = threading.Lock(), ExitStack(), list[None]()


class StopForward(Exception):
    """Raised by a hook to skip the rest of the model."""


@dataclass(frozen=True)
class Point:
    """A module's first input or first output."""

    module: nn.Module
    side: PointSide = "output"
    name: str | None = field(default=None, compare=False)
    """What a list of hooks calls this point, if it can name it."""

    def attach(self, callback: Callback, all_threads: bool = False) -> RemovableHandle:
        """Run `callback` after the hooks that are already here, by default in this thread only."""
        hook = _TorchHook(callback, None if all_threads else threading.get_ident())
        if self.side == "input":
            return self.module.register_forward_pre_hook(hook.on_input, with_kwargs=True)
        return self.module.register_forward_hook(hook.on_output)


@dataclass(frozen=True)
class _TorchHook:
    callback: Callback
    thread: int | None

    def on_input(self, _: nn.Module, args: Any, kwargs: Any = None) -> Any:
        if self.thread not in (None, threading.get_ident()):
            return None
        if args:
            return (self._call(args[0]), *args[1:]), kwargs
        key = next((key for key, value in kwargs.items() if isinstance(value, Tensor)), None)
        return args, kwargs | ({key: self._call(kwargs[key])} if key else {})

    def on_output(self, _: nn.Module, __: Any, output: Any) -> Any:
        if self.thread not in (None, threading.get_ident()):
            return None
        if type(output) in (tuple, list):
            return type(output)([self._call(output[0]), *output[1:]])
        return self._call(output)

    def _call(self, value: Any) -> Any:
        new = self.callback(value) if isinstance(value, Tensor) else None
        return value if new is None else new


def stop(_: Tensor) -> None:
    raise StopForward


def capture(forward: Callable[[], object], points: Sequence[Point]) -> list[Tensor]:
    """The activations at these points. The pass stops once it has reached them all."""
    seen: dict[Point, Tensor] = {}

    def record(point: Point, activations: Tensor) -> None:
        seen[point] = activations
        if len(seen) == len(set(points)):
            raise StopForward

    with ExitStack() as stack:
        for point in points:
            stack.enter_context(point.attach(partial(record, point)))
        try:
            forward()
        except StopForward:
            if len(seen) < len(set(points)):  # someone else has stopped it
                raise
    return [seen[point] for point in points]


@contextmanager
def uncompiled() -> Iterator[None]:
    """Code that torch has compiled ignores hooks that are added later, so run it as written."""
    with _STANCE_LOCK:
        if not _open_contexts:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _open_contexts.append(None)
    try:
        yield
    finally:
        with _STANCE_LOCK:
            _open_contexts.pop()
            if not _open_contexts:
                _stance.close()


def users_hooks(root: nn.Module) -> Iterator[tuple[dict[int, Any], int]]:
    """Each hook that a user has placed at or below `root`, as torch's dict and its key there."""
    for module in root.modules():
        # Both libraries add hooks of their own. TransformerLens wraps a user's, at a hook point.
        libraries = () if isinstance(module, HookPoint) else ("transformers", "transformer_lens")
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                is_internal = getattr(getattr(hook, "__self__", None), "thread", None)
                author = str(getattr(hook, "func", hook).__module__).partition(".")[0]
                if not is_internal and author not in libraries:
                    yield hooks, key


@contextmanager
def without_users_hooks(root: nn.Module) -> Iterator[None]:
    found = list(users_hooks(root))
    originals = [(hooks, hooks.copy()) for hooks, _ in found]
    try:
        for hooks, key in found:
            del hooks[key]
        yield
    finally:
        for hooks, original in originals:
            hooks.clear()  # so that they return in their order
            hooks.update(original)
