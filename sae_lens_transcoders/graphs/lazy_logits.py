"""Logits for a user's metric, of which only the positions that it indexes are ever computed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class LazyLogits(Tensor):
    """(batch, position, vocabulary). Any use but `logits[row, position]` computes all of it."""

    _hidden: Tensor
    _readout: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, hidden: Tensor, readout: Callable[[Tensor], Tensor]) -> Tensor:
        lazy = readout(hidden[:, -1:]).detach().expand(*hidden.shape[:2], -1).as_subclass(cls)
        vars(lazy).update(_hidden=hidden, _readout=readout)
        return lazy

    def __getitem__(self, index: Any) -> Tensor:
        front = index[:2] if isinstance(index, tuple) else ()
        if len(front) < 2 or not all(type(one) in (int, slice) for one in front):
            return self._readout(self._hidden)[index]
        hidden = self._hidden[front]
        logits = self._readout(hidden.reshape(1, -1, hidden.shape[-1])).view(*hidden.shape[:-1], -1)
        return logits[(*[slice(None)] * (hidden.ndim - 1), *index[2:])]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _computed(args), {key: _computed(v) for key, v in (kwargs or {}).items()}
        return func(*args, **kwargs)


def _computed(value: Any) -> Any:
    if isinstance(value, LazyLogits):
        return value._readout(value._hidden)
    return type(value)(map(_computed, value)) if type(value) in (list, tuple) else value
