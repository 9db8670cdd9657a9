"""Tokenize a source's next rows while the model runs, with each rank taking a share of them.

This only saves time. A stream's position moves when a row is used, and whatever is wrong with a row
is found then, so checkpoints and errors are those of a stream that never looked ahead.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice

from sae_lens_transcoders.data.documents import Document
from sae_lens_transcoders.data.rows import Row
from sae_lens_transcoders.ops.ranks import Ranks

_N_THREADS = 4
"""Tokenizers release the interpreter's lock, though templates do not."""

Key = tuple[str, int]
"""A row's place and checksum. Ranks that were given different rows must not hide that."""


def checksum(row: Row | None) -> int:
    return zlib.crc32(ascii(row and row.fields).encode())


class ReadAhead:
    """An iterator over `rows`. `document` gives what `tokenize` would."""

    def __init__(self, rows: Iterator[Row], tokenize: Callable[[Row], Document]) -> None:
        self._rows, self._tokenize = rows, tokenize
        self._waiting: deque[Row] = deque()
        self._error: Exception | None = None
        self._documents: dict[Key, Document] = {}

    def __iter__(self) -> Iterator[Row]:
        return self

    def __next__(self) -> Row:
        if self._waiting:
            return self._waiting.popleft()
        if self._error:
            raise self._error
        return next(self._rows)

    def document(self, row: Row) -> Document:
        ready = self._documents.pop((row.place, checksum(row)), None) if self._documents else None
        return ready or self._tokenize(row)

    @contextmanager
    def in_background(self, n_rows: int, ranks: Ranks) -> Iterator[None]:
        """Get the next `n_rows` ready during the block, which must not use this iterator."""
        with ThreadPoolExecutor(1 + _N_THREADS) as threads:
            own = threads.submit(self._own_documents, n_rows, ranks, threads)
            yield
            documents = ranks.on_all(own.result)
        places = {row.place for row in self._waiting}
        self._documents = {
            key: document
            for share in (self._documents, *ranks.all_gather_object(documents))
            for key, document in share.items()
            if key[0] in places
        }

    def _own_documents(
        self, n_rows: int, ranks: Ranks, threads: ThreadPoolExecutor
    ) -> dict[Key, Document]:
        documents, n_before = {}, len(self._waiting)
        try:
            self._waiting.extend(islice(self._rows, max(0, n_rows - n_before)))
        except Exception as error:
            self._error = error

        def add(row: Row) -> None:
            with suppress(ValueError):
                documents[row.place, checksum(row)] = self._tokenize(row)

        list(threads.map(add, islice(self._waiting, n_before + ranks.rank, None, ranks.size)))
        return documents
