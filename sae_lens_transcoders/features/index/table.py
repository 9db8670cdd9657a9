"""`features.parquet`: one row for each feature, and the manifest.

It is the whole state of an index but for its passages, so one rename saves a consistent state.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sae_lens_transcoders.features.index.manifest import KEY, Manifest
from sae_lens_transcoders.files import staged_file

FILE = "features.parquet"
ROWS_PER_GROUP = 1024
"""A card reads its whole row group."""


def write_table(file: Path, manifest: Manifest, parts: Iterable[pa.Table]) -> None:
    first = next(parts := iter(parts))
    schema = first.schema.with_metadata({KEY: manifest.to_json()})
    options = {"compression": "zstd", "write_page_checksum": True}
    with (
        staged_file(file, overwrite=True) as staged,
        pq.ParquetWriter(staged, schema, write_statistics=["layer", "feature"], **options) as out,
    ):
        for part in chain([first], parts):
            out.write_table(part, row_group_size=ROWS_PER_GROUP)


class FeatureTable:
    """It keeps its file open, and so stays as it is while a writer replaces that."""

    def __init__(self, file: Path) -> None:
        self._path = file
        with self._naming_the_file():
            self._file = pq.ParquetFile(file, page_checksum_verification=True)
            self.manifest = Manifest.from_json(self._file.metadata.metadata[KEY.encode()])
        sizes = [one.n_features for one in self.manifest.layers]
        self.layer_starts = np.cumsum([0, *sizes])
        bounds = zip(self.layer_starts, self.layer_starts[1:], strict=False)
        self._group_starts = np.concatenate([np.arange(*pair, ROWS_PER_GROUP) for pair in bounds])

    def parts(
        self, columns: list[str] | None = None, size: int = 16
    ) -> Iterator[tuple[int, pa.Table]]:
        """All rows, `size` row groups at a time, each part with the number of its first row."""
        for start in range(0, len(self._group_starts), size):
            groups = range(start, min(start + size, len(self._group_starts)))
            yield int(self._group_starts[start]), self._read(groups, columns)

    def layer_parts(self, place: int) -> Iterator[tuple[int, pa.Table]]:
        """The rows of the layer at this place in the manifest, each part with its first feature."""
        start, end = self._group_starts.searchsorted(self.layer_starts[place : place + 2])
        for group in range(start, end):
            yield (group - start) * ROWS_PER_GROUP, self._read([group], None)

    def take(self, rows: np.ndarray, columns: list[str] | None = None) -> pa.Table:
        groups = self._group_starts.searchsorted(rows, side="right") - 1
        parts = [
            self._read([group], columns).take(rows[groups == group] - self._group_starts[group])
            for group in np.unique(groups).tolist()
        ]
        return pa.concat_tables(parts).take(groups.argsort(kind="stable").argsort())

    def _read(self, groups: Iterable[int], columns: list[str] | None) -> pa.Table:
        with self._naming_the_file():
            return self._file.read_row_groups(list(groups), columns)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot read {self._path} as an index: {error!s:.200}") from None
