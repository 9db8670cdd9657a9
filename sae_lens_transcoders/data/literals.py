"""Parse values that a data set stores as strings: JSON, Python literals, or a mix of the two."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_JSON_NAMES = {"true": True, "false": False, "null": None}
# About invalid escapes in what is parsed here. `catch_warnings` would not be safe among threads.
warnings.filterwarnings("ignore", category=SyntaxWarning, module=__name__)


def parse_json(text: str | bytes, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}.") from None


def parse_literal(text: str, what: str) -> Any:
    """Parse JSON or a Python literal, without executing anything. `what` names it in errors."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        tree = ast.parse(text.strip(), mode="eval", module=__name__)
        return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(tree))))
    except MemoryError, RecursionError, SyntaxError, TypeError, ValueError:
        raise ValueError(f"{what} is not valid JSON: {text.strip()!r:.80}") from None


def decoded(value: Any, what: str) -> Any:
    """Parse a value for as long as it is a string, since some are encoded twice. Blank is None."""
    while isinstance(value, str):
        value = parse_literal(value, what) if value.strip() else None
    return value


def json_values(text: str, start: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield each of a series of concatenated JSON values, with the offset at which it ends."""
    decoder = json.JSONDecoder(strict=False)
    while (start := json.decoder.WHITESPACE.match(text, start).end()) < len(text):  # type: ignore[attr-defined]
        value, start = decoder.raw_decode(text, start)
        yield value, start


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class _JsonNames(ast.NodeTransformer):
    """Lets a Python literal contain JSON's `true`, `false` and `null`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node
