"""Logits for a user's metric, of which only the positions that it indexes are ever computed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
}


class LazyLogits(Tensor):
    """(..., vocabulary). Indexing rows and positions keeps it lazy; any other use computes it."""

    _hidden: Tensor
    _readout: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, hidden: Tensor, readout: Callable[[Tensor], Tensor]) -> Tensor:
        """`readout` takes (1, tokens, d_model)."""
        last = readout(hidden.reshape(1, -1, hidden.shape[-1])[:, -1:])[0, 0]
        logits = last.expand(*hidden.shape[:-1], -1)
        if hidden.shape[:-1].numel() > 1:
            logits = logits.detach().as_subclass(cls)
            vars(logits).update(_hidden=hidden, _readout=readout)
        return logits

    def __getitem__(self, index: Any) -> Tensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        if parts[0] is Ellipsis:
            parts[:1] = [slice(None)] * (self.ndim - len(parts) + 1)
        front, rest = tuple(parts[: self.ndim - 1]), parts[self.ndim - 1 :]
        is_basic = all(type(one) in (int, slice) or getattr(one, "ndim", 1) == 0 for one in front)
        if not is_basic or not (hidden := self._hidden[front]).numel():
            return _computed(self)[index]
        logits = LazyLogits.of(hidden, self._readout)
        return _computed(logits)[(..., *rest)] if rest else logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        return func(*_computed(args), **{key: _computed(v) for key, v in (kwargs or {}).items()})


def _computed(value: Any) -> Any:
    if isinstance(value, LazyLogits):
        hidden = value._hidden
        return value._readout(hidden.reshape(1, -1, hidden.shape[-1])).view(value.shape)
    return type(value)(map(_computed, value)) if type(value) in (list, tuple) else value
