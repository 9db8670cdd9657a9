"""Stream the rows of one data file, each with its location for error messages.

Only Parquet goes through Arrow. `datasets` would merge the schemas of all JSON rows, which reorders
their keys and turns 5 into 5.0, and so changes what the model reads.
"""

import csv
import io
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow
import pyarrow.parquet

from sae_lens_transcoders.data.literals import json_values

MAX_ROW_CHARACTERS = 10_000_000
MAX_LINE_CHARACTERS = 7 * MAX_ROW_CHARACTERS
"""Leaves room for JSON's escapes, which take six characters for one."""
MAX_JSON_CHARACTERS = 2**29
"""A .json file has to be parsed whole."""
MAX_PARAGRAPH_CHARACTERS = 100_000

FILE_TYPES = (".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".csv", ".tsv")
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

Values = Iterator[tuple[str, Any]]


class Unreadable(NamedTuple):
    """Yielded instead of a row that cannot be parsed, so that reading can continue."""

    cause: str


def file_type(name: str) -> str:
    """The file's suffix in lower case, ignoring any compression suffix such as `.gz`."""
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in _CODECS else path).suffix


def read_file(name: str, by_line: bool = False) -> Values:
    """Yield (location, value) for each row. `name` may be a URL.

    A row of a .txt file is a paragraph, or with `by_line` a line.
    """
    if (kind := file_type(name)) not in FILE_TYPES:
        raise ValueError(f"{name} is not one of {', '.join(FILE_TYPES)}, plain or compressed.")
    with fsspec.open(name, expand=False).open() if "://" in name else open(name, "rb") as raw:  # noqa: PTH123
        try:
            if kind == ".parquet":
                yield from _parquet_rows(raw, name)
                return
            codec = _CODECS.get(PurePath(name).suffix.lower())
            stream = pyarrow.CompressedInputStream(raw, codec) if codec else raw
            yield from _text_values(io.TextIOWrapper(stream, "utf-8-sig"), name, kind, by_line)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} is not UTF-8 text: {error}.") from None
        except (OSError, pyarrow.ArrowException) as error:
            what = "Parquet" if kind == ".parquet" else PurePath(name).suffix
            raise ValueError(f"{name} is not a whole {what} file: {error}") from None


def without_nulls(value: Any) -> Any:
    """Drop null fields, except `text` and `content`.

    Arrow gives all rows one schema, so it fills the keys that a row never had with nulls.
    """
    if isinstance(value, dict):
        return {
            key: without_nulls(item)
            for key, item in value.items()
            if item is not None or key in ("text", "content")
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(item) for item in value]
    return value


def _parquet_rows(raw: IO[bytes], name: str) -> Values:
    if not raw.read(1):
        return
    batches = pyarrow.parquet.ParquetFile(raw).iter_batches(batch_size=256)
    for number, value in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
        yield f"{name}, row {number}", without_nulls(value)


def _text_values(file: IO[str], name: str, kind: str, by_line: bool) -> Values:
    if kind == ".json":
        return _json_rows(file, name)
    if kind in (".csv", ".tsv"):
        return _table_rows(_lines(file, name), name)
    lines = ((f"{name}, line {n}", line) for n, line in enumerate(_lines(file, name), 1))
    if kind == ".txt" and not by_line:
        return _paragraphs(lines)
    return (
        (place, line.removesuffix("\n") if kind == ".txt" else _json_line(line))
        for place, line in lines
        if line.strip()
    )


def _json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except (RecursionError, ValueError) as error:
        return Unreadable(f"it is not valid JSON: {error}")


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise ValueError(
                f"{name}, line {number} is over the limit of {MAX_ROW_CHARACTERS:,} characters "
                "in a row: split it."
            )
        yield line


def _paragraphs(lines: Values) -> Values:
    first_place, text = "", ""
    for place, line in chain(lines, [("", "")]):
        if text and (not line.strip() or len(text) > MAX_PARAGRAPH_CHARACTERS):
            yield first_place, text.removesuffix("\n")
            text = ""
        if line.strip():
            first_place, text = first_place if text else place, text + line


def _json_rows(file: IO[str], name: str) -> Values:
    """Read a JSON array, or concatenated JSON values. A file of one object a line is streamed."""
    text = file.readline(MAX_LINE_CHARACTERS)
    if text.startswith("{") and isinstance(_json_line(text), dict):
        for number, line in enumerate(chain([text], _lines(file, name)), 1):
            rows = _rows_in(_json_line(line)) if line.strip() else []
            yield from ((f"{name}, line {number}", row) for row in rows)
        return
    if len(text := text + file.read(MAX_JSON_CHARACTERS)) > MAX_JSON_CHARACTERS:
        raise ValueError(f"{name} is over {MAX_JSON_CHARACTERS >> 20} MiB: save it as .jsonl.")
    try:
        values = chain.from_iterable(_rows_in(value) for value, _ in json_values(text))
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(values, 1))
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None


def _rows_in(value: Any) -> list[Any]:
    match value:
        case [{"role": _} | {"from": _, "value": _}, *_]:  # one conversation
            return [value]
        case {"simulations": [*runs], "info": {"environment_info": {"policy": policy} as world}}:
            shared = {"system": policy, "tools": world.get("tool_defs")}  # tau2's results
            return [shared | run if isinstance(run, dict) else run for run in runs]
    return value if isinstance(value, list) else [value]


def _table_rows(lines: Iterator[str], name: str) -> Values:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    n_blank, header = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    # Spreadsheets in many countries save "comma-separated" files with semicolons.
    separator = "\t" if file_type(name) == ".tsv" else max(",;\t", key=header.count)
    layout: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in header}
    reader = csv.reader(chain([header], lines), strict=True, **layout)
    try:
        names = next(reader, [])
        for cells in filter(lambda cells: "".join(cells).strip(), reader):
            place = f"{name}, line {n_blank + reader.line_num}"
            if any(cells[len(names) :]):
                yield place, Unreadable("it has more cells than the header: quote its text")
                continue
            yield place, {key: cell or None for key, cell in zip(names, cells, strict=False)}
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {n_blank + reader.line_num}: {error}. "
            "Quote a cell that has a quote, and double those inside."
        ) from None
