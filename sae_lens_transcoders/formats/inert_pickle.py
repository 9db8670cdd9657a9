"""Unpickle untrusted bytes into inert values, in time and memory bounded by the input's size.

Nothing that the pickle names is imported or called. Shared references let a small pickle describe a
huge nested tuple, which would take for ever to hash or copy. So only strings are hashed (sets are
emptied, and other dict keys dropped), and a shared value is never copied for each reference.
"""

import io
import pickle
import pickletools
from typing import Any, ClassVar

MAX_INSTRUCTIONS = 2_000_000
_MAX_CLASSES, _MAX_ARGUMENTS = 1000, 32


class Inert(dict[Any, Any]):
    """A placeholder for any pickled object: its class name, arguments and state, but no code."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Inert:
        if len(arguments) + len(keywords) > _MAX_ARGUMENTS:
            raise ValueError(f"an object has over {_MAX_ARGUMENTS} arguments")
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> Inert:
        return Inert(*arguments)

    append = extend = __call__

    def __setstate__(self, state: Any) -> None:
        self.state = state


def fields_of(value: Any) -> dict[str, Any] | None:
    """A dict's items or an object's attributes. None if they are in a form that we cannot read."""
    if not isinstance(value, Inert):
        return value if isinstance(value, dict) else None
    # An object with `__slots__` has a pair as its state: (its dict, its slots).
    parts = value.state[:2] if isinstance(value.state, tuple) else [value.state]
    if not all(isinstance(part, dict | None) for part in parts):
        return None
    return {key: item for part in (value, *parts) for key, item in (part or {}).items()}


def unpickle(data: bytes) -> Any:
    # This scan also rejects a length field that exceeds the data, before anything is allocated.
    for count, (instruction, _, _) in enumerate(pickletools.genops(data)):
        if count == MAX_INSTRUCTIONS:
            raise ValueError(f"it is over the limit of {MAX_INSTRUCTIONS:,} instructions")
        if instruction.name == "PUT":  # its memo index is unbounded, so hashes could collide
            raise ValueError("it has protocol 0")
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle._Unpickler):  # the C one allocates whatever size a memo index claims
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    pop_mark: Any

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        if name not in self._classes:
            if len(self._classes) == _MAX_CLASSES:
                raise ValueError(f"it names over {_MAX_CLASSES} classes")
            self._classes[name] = type(name[:100], (Inert,), {"name": name[:100]})
        return self._classes[name]

    def persistent_load(self, storage: Any) -> Any:
        return storage

    def _set(self, items: list[Any]) -> None:
        pairs = zip(items[::2], items[1::2], strict=True)
        dict.update(self.stack[-1], ((key, value) for key, value in pairs if type(key) is str))

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set([key, value])

    def _set_items(self) -> None:
        self._set(self.pop_mark())

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set(items)

    def _empty_set(self) -> None:
        self.stack.append(())

    def _frozen_set(self) -> None:
        self.pop_mark()
        self._empty_set()

    def _skip_items(self) -> None:
        self.pop_mark()

    dispatch |= {
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
        pickle.DICT[0]: _dict,
        pickle.EMPTY_SET[0]: _empty_set,
        pickle.FROZENSET[0]: _frozen_set,
        pickle.ADDITEMS[0]: _skip_items,
    }
