"""Stream the rows of a corpus from files, the hub or memory, each with its location for errors."""

import glob
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from sae_lens_transcoders.data.files import (
    FILE_TYPES,
    Unreadable,
    Values,
    file_type,
    read_file,
    without_nulls,
)

_SPLITS = (datasets.DatasetDict, datasets.IterableDatasetDict)
_SPLIT_WORDS = {"train", "test", "dev", "val", "valid", "validation", "eval", "heldout", "held"}
_OPTIONS = re.compile(r"(.+)#(\w+=[^#,]*(?:,\w+=[^#,]*)*)")
_NOT_DATA = re.compile(
    r"readme(\.txt)?|licen[cs]e(-\w+)?(\.txt)?|notice|dataset_infos?\.json|.*\.(md|py|ya?ml|png|jpe?g|pdf)",
    re.I,
)

Data = str | Path | Iterable[Any]
"""A local file, folder or glob, a hub data set's name, a `datasets` object, or a list of rows."""


class Row(NamedTuple):
    """One row of a source. `place` locates it in error messages, as in "a.jsonl, line 3"."""

    place: str
    fields: dict[str, Any]
    """The columns, with snake_case names and without nulls. A null `text` becomes ""."""
    problem: str | None = None
    """Why the row cannot be read, if it cannot."""

    @property
    def readable_fields(self) -> dict[str, Any]:
        if self.problem:
            raise ValueError(self.problem)
        return self.fields

    @classmethod
    def of(cls, place: str, value: Any) -> Row:
        """Build from a mapping, or from a bare string, list of messages or list of token ids."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Unreadable):
            return cls(place, {}, value.cause)
        if isinstance(value, str) or _is_null(value):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"messages" if value and isinstance(value[0], dict) else "tokens": value}
        elif not isinstance(value, Mapping):
            return cls(place, {}, f"it is {value!r:.40}, not an object, a text or a list")
        fields = {
            re.sub("[ -]", "_", str(key).strip().lower()): item for key, item in value.items()
        }
        empty = {"text": ""} if {"text", "request"} & set(fields) else {}
        return cls(place, empty | {key: item for key, item in fields.items() if not _is_null(item)})


@dataclass(frozen=True)
class Source:
    """An iterable of `Row`s: where the data is, and how to read it.

    `Source.of` parses options at the end of a name, as in
    `org/name#subset=chat,split=test,bad_rows=skip`.
    """

    data: Data
    subset: str | None = None
    split: str | None = None
    bad_rows: str = "refuse"
    """What to do with a row that cannot be read or rendered: "refuse" (raise) or "skip"."""
    streaming: bool = True
    by_line: bool = False
    """Whether each line of a .txt file is a row. By default each paragraph is."""

    @classmethod
    def of(cls, data: Data | Source, **settings: Any) -> Source:
        if isinstance(data, Source):
            return replace(data, **settings)
        named = _OPTIONS.fullmatch(str(data)) if isinstance(data, str | Path) else None
        if not named or os.path.exists(named[0]):  # noqa: PTH110 - pathlib raises on a long name
            return cls(data, **settings)
        options: dict[str, Any] = dict(option.split("=", 1) for option in named[2].split(","))
        if unknown := set(options) - {"subset", "split", "bad_rows"}:
            raise ValueError(
                f"A source's options are subset, split and bad_rows, not {min(unknown)}."
            )
        return cls(named[1], **settings | options)

    def __post_init__(self) -> None:
        data = self.data
        if hasattr(data, "keys") and not isinstance(data, _SPLITS):
            raise ValueError(
                f"A {type(data).__name__} would be read as its keys. Pass a list of rows, or a "
                "`datasets.Dataset`."
            )
        if isinstance(data, list | tuple) and any(map(names_a_file, data[:1])):
            raise ValueError("A list is read as rows of text, so it cannot name files.")
        if self.bad_rows not in ("refuse", "skip"):
            raise ValueError(f"bad_rows must be refuse or skip, not {self.bad_rows}.")

    def __str__(self) -> str:
        name = str(self.data) if isinstance(self.data, str | Path) else "the data passed in"
        choice = ",".join(f"{key}={value}" for key, value in self._selection().items())
        return f"{name}#{choice}" if choice else name

    def __iter__(self) -> Generator[Row]:
        if not isinstance(self.data, str | Path):
            return self._table_rows(self.data)
        path = Path(self.data).expanduser()
        if any((path / name).exists() for name in ("dataset_dict.json", "state.json")) and any(
            path.rglob("*.arrow")
        ):
            return self._table_rows(datasets.load_from_disk(str(path)))
        return self._local_rows(path) if self.is_local else self._hub_rows(str(self.data))

    @property
    def is_local(self) -> bool:
        """Whether it names a local path, which is assumed small enough to read to the end."""
        if not isinstance(self.data, str | Path):
            return False
        path = Path(self.data).expanduser()
        looks_local = path.is_absolute() or file_type(path.name) in FILE_TYPES
        return looks_local or bool(re.search(r"[*?\[]", str(path))) or path.exists()

    def try_reading(self) -> None:
        """Read the first row, so that a wrong path fails before a model is loaded."""
        row = next(iter(self), None)
        if row is not None and row.problem and self.bad_rows == "refuse":
            raise ValueError(f"{row.place}: {row.problem}.")

    def _selection(self) -> dict[str, str]:
        return {key: str(value) for key in ("subset", "split") if (value := getattr(self, key))}

    def _local_rows(self, path: Path) -> Generator[Row]:
        """Select a subset or split by file name, or by a column if no file name matches."""
        files, by_column = _files(path), {}
        if not files:
            raise FileNotFoundError(f"There is no file {self.data}.")
        root = path if path.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
        names = {file: file.relative_to(root).parts for file in files}
        for key, value in self._selection().items():
            is_named = _matches_split if key == "split" else _matches_subset
            if named := [file for file in files if is_named(names[file], value.lower())]:
                files = named
            else:
                by_column[key] = value
        values = (value for file in files for value in read_file(str(file), self.by_line))
        has_splits = any(_split_of(names[file]) for file in files)
        return self._filtered(values, by_column, None if has_splits else "train")

    def _hub_rows(self, name: str) -> Generator[Row]:
        split = self.split or "train"
        table = datasets.load_dataset(name, self.subset, split=split, streaming=self.streaming)
        if table.info.builder_name != "json" or not self.streaming:
            return self._filtered(self._numbered(table), {})
        files = datasets.load_dataset_builder(name, self.subset).config.data_files[split]
        if not all(file_type(file) in FILE_TYPES for file in files):
            return self._filtered(self._numbered(table), {})
        return self._filtered((value for file in files for value in read_file(file)), {})

    def _table_rows(self, table: Any) -> Generator[Row]:
        by_column = self._selection()
        if isinstance(table, _SPLITS):
            if (split := by_column.pop("split", "train")) not in table:
                raise ValueError(f"{self} has no split {split}, only {', '.join(map(str, table))}.")
            table = table[split]
        return self._filtered(self._numbered(table), by_column)

    def _numbered(self, table: Any) -> Values:
        from_arrow = isinstance(table, datasets.Dataset | datasets.IterableDataset)
        for number, value in enumerate(table, 1):
            yield f"{self}, row {number}", without_nulls(value) if from_arrow else value

    def _filtered(
        self, values: Values, by_column: dict[str, str], default_split: str | None = "train"
    ) -> Generator[Row]:
        """Keep the rows that match `by_column`. A row without a split is in `default_split`."""
        is_found = not by_column
        for row in (Row.of(*value) for value in values):
            own = {"split": default_split} | row.fields if by_column else {}
            if row.problem or all(
                str(own.get(k)).strip().lower() == v.lower() for k, v in by_column.items()
            ):
                is_found = True
                yield row
        if not is_found:
            raise ValueError(f"{self}: no file is named so, and no row has that in a column.")


def _matches_subset(parts: tuple[str, ...], subset: str) -> bool:
    return any(part.lower() == subset or part.lower().startswith(f"{subset}.") for part in parts)


def _matches_split(parts: tuple[str, ...], split: str) -> bool:
    wanted = set(_words(split))
    is_other = any(word != _split_of(parts) for word in wanted & _SPLIT_WORDS)
    return wanted <= set(_words("/".join(parts))) and not is_other


def _split_of(parts: tuple[str, ...]) -> str | None:
    """The split that a file's path names, if any.

    A folder named only for a split wins, so test/train-fares is "test". Next comes the file's name,
    and then any word in a folder's name.
    """
    *folders, name = map(_words, parts)
    words = [*(one[0] for one in folders if len(one) == 1), *name, *chain(*folders)]
    return next((word for word in words if word in _SPLIT_WORDS), None)


def _words(name: str) -> list[str]:
    return [
        re.sub(r"(?<=...)(ing|set)$", "", word) for word in re.findall(r"[a-z]+|\d+", name.lower())
    ]


def _files(path: Path) -> list[Path]:
    """The data files at a path or glob, sorted. Skips a folder's hidden files and documentation."""
    if path.is_file():
        return [path]
    found = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = {file for one in found for file in (_walk(one) if one.is_dir() else [one])}
    return sorted(file for file in files if not _NOT_DATA.fullmatch(file.name))


def _walk(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if not entry.name.startswith((".", "__")):
            yield from _walk(entry) if entry.is_dir() else [entry]


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def names_a_file(item: Any) -> bool:
    return isinstance(item, Path) or (isinstance(item, str) and os.path.isfile(item))  # noqa: PTH113
