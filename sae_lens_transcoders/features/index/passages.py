"""The text that the features' contexts point into. Its files are only ever added to.

A passage is one context of the corpus. Of a prefix that an earlier conversation had too, it holds
just the end, so its first token is at position `start`.
"""

import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from sae_lens_transcoders.data.batches import Continuation
from sae_lens_transcoders.data.spans import find_spans
from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.features.index.columns import tensor
from sae_lens_transcoders.features.index.tally import TOKENS_AFTER, TOKENS_BEFORE
from sae_lens_transcoders.files import staged_file

FOLDER, PATTERN = "passages", "sae_lens_transcoders-*.parquet"
TOKENS_PER_FILE = 2**18
_SCHEMA = pa.schema(
    {
        "passage": pa.int64(),
        "source": pa.string(),
        "start": pa.int32(),
        "tokens": pa.list_(pa.string()),
        "token_ids": pa.list_(pa.int32()),
        "spans": pa.list_(pa.string()),
    }
)


class PassageWriter:
    def __init__(self, index_folder: Path, vocabulary: Vocabulary) -> None:
        self._folder, self._vocabulary = index_folder / FOLDER, vocabulary
        self._rows: list[dict[str, Any]] = []
        self._files: list[dict[str, Any]] = []
        self._n_tokens = 0

    def add(self, passage: int, source: str, row: Continuation) -> None:
        ids, spans = [*row.prefix, *row.tokens], None
        start = max(0, len(row.prefix) + int(row.counted.nonzero()[0]) - TOKENS_BEFORE)
        texts = self._vocabulary.in_context(ids[start:])
        if row.is_conversation:
            found = find_spans([self._vocabulary[token] for token in ids[:start]] + texts)
            spans = [span.name for span in found for _ in range(max(start, span.start), span.end)]
        values = passage, source, start, texts, ids[start:], spans
        self._rows.append(dict(zip(_SCHEMA.names, values, strict=True)))
        self._n_tokens += len(texts)
        if self._n_tokens >= TOKENS_PER_FILE:
            self._write()

    def flush(self) -> list[dict[str, Any]]:
        """The files since the last call, each with its first and last passage."""
        if self._rows:
            self._write()
        files, self._files = self._files, []
        return files

    def _write(self) -> None:
        name = PATTERN.replace("*", uuid.uuid4().hex[:12])
        with staged_file(self._folder / name) as file:
            table = pa.Table.from_pylist(self._rows, _SCHEMA)
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)
        first, last = (self._rows[end]["passage"] for end in (0, -1))
        self._files.append({"name": name, "first": first, "last": last})
        self._rows, self._n_tokens = [], 0


class Passages:
    def __init__(self, index_folder: Path, files: Sequence[dict[str, Any]]) -> None:
        self._folder, self._files = index_folder / FOLDER, files

    def tables(self, columns: list[str], wanted: np.ndarray | None = None) -> Iterator[pa.Table]:
        """One for each file, with `passage`, `start` and these columns."""
        for file in self._files:
            if wanted is None or ((file["first"] <= wanted) & (wanted <= file["last"])).any():
                path = self._folder / Path(file["name"]).name
                try:
                    opened = pq.ParquetFile(path, page_checksum_verification=True)
                    table = opened.read(["passage", "start", *columns])
                except (OSError, pa.ArrowException) as error:
                    raise ValueError(f"The index's {path} is missing or damaged: {error}") from None
                is_wanted = None if wanted is None else np.isin(table["passage"], wanted)
                yield table if is_wanted is None else table.filter(is_wanted)

    def excerpts(self, places: np.ndarray) -> list[tuple[list[str], int, str, str | None]]:
        """For each passage and position: the tokens around it, its place in them, source, span."""
        found: list[Any] = [None] * len(places)
        for table in self.tables(["source", "tokens", "spans"], places[:, 0]):
            ids, starts = table["passage"].to_numpy(), table["start"].to_pylist()
            sources, tokens, spans = (table[name] for name in ("source", "tokens", "spans"))
            for i in np.isin(places[:, 0], ids).nonzero()[0].tolist():
                row = int(ids.searchsorted(places[i, 0]))
                at = int(places[i, 1]) - starts[row]
                first = max(0, at - TOKENS_BEFORE)
                texts = tokens[row].values[first : at + TOKENS_AFTER + 1].to_pylist()
                span = spans[row].values[at].as_py() if spans[row].is_valid else None
                found[i] = texts, at - first, sources[row].as_py(), span
        return found


class PassageTokens:
    """All passages' token ids, mapped from a temporary file. Memory holds where each starts."""

    def __init__(self, passages: Passages, folder: Path, vocabulary_size: int) -> None:
        self.counts, parts = torch.zeros(vocabulary_size), [torch.tensor([[-1], [0], [1]])]
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(np.int32(-1).tobytes())  # stands for all that lies outside a passage
            for table in passages.tables(["token_ids"]):
                ids, lengths = table["token_ids"], pc.list_value_length(table["token_ids"])
                file.write((flat := tensor(ids)).numpy().tobytes())
                self.counts += flat.bincount(minlength=vocabulary_size)
                columns = table["passage"], table["start"], lengths
                parts.append(torch.stack([tensor(column).long() for column in columns]))
            file.flush()
            self._ids = np.memmap(file, np.int32, "r")
        numbers, starts, lengths = torch.cat(parts, 1)
        self._numbers, order = numbers.sort()
        self._places = torch.stack([starts, lengths, lengths.cumsum(0) - lengths])[:, order]

    def windows(self, passages: Tensor, positions: Tensor) -> Tensor:
        """(..., window): the ids around each place, and -1 outside its passage or in passage -1."""
        starts, lengths, firsts = self._places[:, torch.searchsorted(self._numbers, passages), None]
        at = positions[..., None] - starts + torch.arange(-TOKENS_BEFORE, TOKENS_AFTER + 1)
        addresses = (firsts + at) * ((at >= 0) & (at < lengths))
        return torch.from_numpy(self._ids[addresses.numpy()]).long()
