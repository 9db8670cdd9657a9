"""What an index was made from and how far it has read. It is JSON in its table's metadata."""

import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from sae_lens_transcoders.data.contexts import Context
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.files import require_known_version
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.transcoders.fingerprint import is_same

FORMAT_VERSION = 1
KEY = "sae_lens_transcoders"
Contexts = Iterator[tuple[Context, Tensor]]


@dataclass
class IndexedLayer:
    layer: int
    n_features: int
    fingerprint: str
    n_tokens: list[int]
    """By source, without the layer's attention sinks."""


@dataclass
class IndexedSource:
    """A source is recognised by its first context, so its file may be renamed, or grow."""

    name: str
    opening: tuple[int, int]
    """The length and the checksum of that context."""
    path_hashes: list[str]
    """Of the paths that a local file has had, to notice one whose start has changed."""
    n_tokens: int = 0
    """The tokens that were tallied, attention sinks included."""
    n_read: int = 0
    checksum: int = 0
    """Of the `n_read` tokens so far, counted or not."""
    is_complete: bool = False

    def unread(self, contexts: Contexts, max_tokens: int | None) -> Contexts:
        """Skip what the index has, and keep count of the rest as it is taken."""
        n_left, checksum = self.n_read, 0

        def is_enough() -> bool:
            return max_tokens is not None and self.n_tokens >= max_tokens

        for context, counted in contexts:
            old, new = context.tokens[:n_left], context.tokens[n_left:]
            checksum, n_left = _checksum(old, checksum), n_left - len(old)
            if old and not n_left and checksum != self.checksum:
                raise self._changed()
            if new and not is_enough():
                counted[: len(old)] = False
                self.n_read, self.checksum = self.n_read + len(new), _checksum(new, self.checksum)
                self.n_tokens += int(counted.sum())
                yield from [(context, counted)] if counted.any() else ()
            if not n_left and is_enough():
                return
        if n_left:
            raise self._changed()

    def is_start_of(self, contexts: Contexts) -> bool:
        tokens, checksum = (
            islice((t for context, _ in contexts for t in context.tokens), self.n_read),
            0,
        )
        while some := list(islice(tokens, 4096)):
            checksum = _checksum(some, checksum)
        return checksum == self.checksum

    def _changed(self) -> ValueError:
        return ValueError(
            f"The data starts like {self.name}, which the index has read, but goes on otherwise. "
            "Index just the new rows, or name another folder."
        )


@dataclass
class Manifest:
    model: dict[str, str | None]
    """A `ModelIdentity`, as in a transcoder's metadata."""
    layers: list[IndexedLayer]
    """The table has their features in this order."""
    n_contexts: int
    context_size: int
    sources: list[IndexedSource] = field(default_factory=list)
    passage_files: list[dict[str, Any]] = field(default_factory=list)
    next_passage: int = 0

    def source_of(self, data: Source, read: Callable[[], Contexts]) -> tuple[int, Contexts]:
        """The number of the source that has these contexts, which is added if it is new."""
        name, paths = public_name(data), []
        if data.is_local:
            paths.append(sha256(bytes(Path(str(data)).expanduser().absolute())).hexdigest()[:16])
        if (first := next(contexts := read(), None)) is None:
            raise ValueError(f"{name} has no tokens to read.")
        tokens, contexts = first[0].tokens, chain([first], contexts)
        for number, source in enumerate(self.sources):
            if _checksum(tokens[: source.opening[0]]) == source.opening[1]:
                # Another file may have been moved, or may just have the same header.
                is_other_file = not set(paths) <= set(source.path_hashes)
                if not is_other_file or source.is_start_of(read()):
                    source.path_hashes += paths if is_other_file else []
                    return number, contexts
        if any(set(paths) & set(source.path_hashes) for source in self.sources):
            raise ValueError(
                f"{name} has changed since the index read it, and would be counted twice. "
                "Give just the new rows, in a file of another name, or name another folder."
            )
        if any(source.name == name for source in self.sources):
            name = f"{name} ({len(self.sources) + 1})"
        self.sources.append(IndexedSource(name, (len(tokens), _checksum(tokens)), paths))
        for layer in self.layers:
            layer.n_tokens.append(0)
        return len(self.sources) - 1, contexts

    def layer(self, layer: int) -> IndexedLayer:
        if found := next((one for one in self.layers if one.layer == layer), None):
            return found
        layers = [one.layer for one in self.layers]
        raise ValueError(f"The index has no layer {layer!r}, only {layers}.")

    def require_transcoder(self, layer: int, fingerprint: str) -> None:
        if not is_same(self.layer(layer).fingerprint, fingerprint):
            raise ValueError(f"The index was made with another transcoder for layer {layer}.")

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: bytes) -> Manifest:
        saved = json.loads(text)
        require_known_version(saved.pop("format_version"), FORMAT_VERSION, "it")
        saved["layers"] = [IndexedLayer(**one) for one in saved["layers"]]
        saved["sources"] = [IndexedSource(**one) for one in saved["sources"]]
        return cls(**saved)


def _checksum(tokens: list[int], so_far: int = 0) -> int:
    return zlib.crc32(np.array(tokens, "<i4").tobytes(), so_far)
