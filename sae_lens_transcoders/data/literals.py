"""Values that a data set wrote as text: JSON, or Python's spelling of it, or a mixture."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_JSON_NAMES = {"true": True, "false": False, "null": None}


def parse_json(text: str | bytes, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON: {error}.") from None


def parse_literal(text: str, what: str) -> Any:
    """Nothing in the text is run."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            tree = ast.parse(text.strip(), mode="eval")
        return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(tree))))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise ValueError(f"{what} is not valid JSON: {text.strip()!r:.80}") from None


def decoded(value: Any, what: str) -> Any:
    """A value that may have been encoded as text, even twice. Empty text is None."""
    while isinstance(value, str):
        value = parse_literal(value, what) if value.strip() else None
    return value


def json_values(text: str, start: int = 0) -> Iterator[tuple[Any, int]]:
    """One value after another, each with the place where it ends."""
    decoder = json.JSONDecoder(strict=False)
    while (start := json.decoder.WHITESPACE.match(text, start).end()) < len(text):  # type: ignore[attr-defined]
        value, start = decoder.raw_decode(text, start)
        yield value, start


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node
