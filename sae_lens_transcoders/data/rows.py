"""Rows of a corpus, streamed, each with the place that an error should name."""

import glob
import json
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from pyarrow import ArrowException

MAX_ROW_CHARACTERS = 10_000_000
MAX_LINE_CHARACTERS = 7 * MAX_ROW_CHARACTERS
"""JSON may spell a character with six."""
MAX_JSON_BYTES = 256 * 2**20
"""A .json file has to be parsed whole."""

_FILE_TYPES = (".jsonl", ".ndjson", ".json", ".parquet", ".txt")
_SPLITS = (datasets.DatasetDict, datasets.IterableDatasetDict)

Data = str | Path | Iterable[Any]
"""A local file or folder, a hub data set's name, a `datasets` object, or a list of rows."""


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]
    """By lower-case name, without those that are null."""

    @classmethod
    def of(cls, place: str, value: Any) -> "Row":
        """From an object, or from a bare text, list of messages or list of token ids."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"messages" if value and isinstance(value[0], dict) else "tokens": value}
        elif not isinstance(value, Mapping):
            raise ValueError(f"{place} is {value!r:.40}, not an object, a text or a list.")
        return cls(place, {str(k).strip().lower(): v for k, v in value.items() if v is not None})


@dataclass(frozen=True)
class Source:
    data: Data
    subset: str | None = None
    split: str = "train"
    streaming: bool = True

    def __post_init__(self) -> None:
        data = self.data
        if hasattr(data, "keys") and not isinstance(data, _SPLITS):
            raise ValueError(
                f"A {type(data).__name__} would be read as its keys. Pass a list of rows, or a "
                "`datasets.Dataset`."
            )
        if isinstance(data, list | tuple) and any(map(_names_a_file, data[:1])):
            raise ValueError("A list is read as rows of text, so it cannot name files.")

    def __str__(self) -> str:
        return str(self.data) if isinstance(self.data, str | Path) else "the data passed in"

    def __iter__(self) -> Generator[Row]:
        if not isinstance(self.data, str | Path):
            return self._table_rows(self.data)
        path = Path(self.data).expanduser()
        if path.is_file():
            return self._file_rows(path)
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return self._table_rows(datasets.load_from_disk(str(path)))
        if path.suffix.lower() in (*_FILE_TYPES, ".csv", ".gz") or (
            path.is_absolute() and not path.exists()
        ):
            raise FileNotFoundError(f"There is no file {self}.")
        name = str(path) if path.exists() else str(self.data)
        return self._table_rows(
            datasets.load_dataset(name, self.subset, split=self.split, streaming=self.streaming)
        )

    def try_reading(self) -> None:
        """So that a wrong path does not have to wait for a model."""
        next(iter(self), None)

    def _table_rows(self, table: Any) -> Generator[Row]:
        if isinstance(table, _SPLITS):
            table = table[self.split]
        from_arrow = isinstance(table, datasets.Dataset | datasets.IterableDataset)
        for number, value in enumerate(table, 1):
            yield Row.of(f"{self}, row {number}", _without_nulls(value) if from_arrow else value)

    def _file_rows(self, path: Path) -> Generator[Row]:
        try:
            match path.suffix.lower():
                case ".parquet":
                    yield from self._table_rows(_parquet_rows(path))
                case ".txt":
                    yield from (Row.of(place, line) for place, line in _lines(path))
                case ".jsonl" | ".ndjson":
                    yield from (
                        Row.of(place, parse_json(line, place)) for place, line in _lines(path)
                    )
                case ".json":
                    yield from self._table_rows(_json_values(path))
                case _:
                    raise ValueError(f"{path} is not one of {', '.join(_FILE_TYPES)}.")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: {error}.") from None
        except ArrowException as error:
            raise ValueError(f"{path} is not a whole Parquet file: {error}") from None


def parse_json(text: str | bytes, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}.") from None


def _names_a_file(item: Any) -> bool:
    return isinstance(item, Path) or (isinstance(item, str) and os.path.isfile(item))  # noqa: PTH113


def _parquet_rows(path: Path) -> Iterable[Any]:
    if not path.stat().st_size:
        return []
    files = glob.escape(str(path.absolute()))
    return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    # Not through `datasets`. Its text builder reads a line of any length, and its JSON builder
    # merges the schemas of all rows, which changes the tools that a chat template renders.
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise ValueError(
                    f"{path}, line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters "
                    "in a row: split it."
                )
            if line.strip():
                yield f"{path}, line {number}", line.removesuffix("\n")


def _json_values(path: Path) -> Iterator[Any]:
    """The rows of an array, or of one value after another, as `Dataset.to_json` writes them."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB: save it as .jsonl instead.")
    text, end = path.read_text(encoding="utf-8-sig"), 0
    while start := re.compile(r"\S").search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from None
        yield from value if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others, as nulls that the data never had."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(item) for item in value]
    return value
