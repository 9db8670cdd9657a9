"""Divide a rendered conversation into its turns and tool schemas, from its tokens' texts alone."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Literal, NamedTuple

Kind = Literal["text", "system", "schema", "user", "assistant", "result"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("system", "developer", "available_tools", "tools", "document"), "system"),
    **dict.fromkeys(("assistant", "model"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "ipython"), "result"),
    "user": "user",
}
_MISTRAL_MARKS: dict[str, Kind] = {
    "[SYSTEM_PROMPT]": "system",
    "[AVAILABLE_TOOLS]": "system",
    "[INST]": "user",
    "[/INST]": "assistant",
    "[TOOL_RESULTS]": "result",
    "[/TOOL_RESULTS]": "assistant",
}
_OPENS_TURN = re.compile(r"<\|?(im_start|start_of_role|start_of_turn|start_header_id|turn)\|?>")
_NAMES_ROLE = re.compile(r"<[|\uff5c](\w+)[|\uff5c]>")
_CONTROL_TOKEN = re.compile(r"<.+>|\[/?[A-Z_]+]")
_OPENS_SCHEMA = re.compile(r'\{\s*"(?:type|function|name|description|parameters)"\s*:')


class Span(NamedTuple):
    """Tokens from `start` up to `end`. A turn's span includes the template's marks around it."""

    start: int
    end: int
    kind: Kind
    name: str
    """Such as "system", "schema of get_weather" or "user turn 2"."""


def is_control_token(text: str) -> bool:
    return bool(_CONTROL_TOKEN.fullmatch(text))


def opens_turn(text: str) -> bool:
    """Whether a role's name follows this token."""
    return bool(_OPENS_TURN.fullmatch(text))


def find_spans(tokens: Sequence[str]) -> list[Span]:
    """They cover all tokens, in order. Plain text is one span."""
    openings = [(at, kind) for at in range(len(tokens)) if (kind := _turn_opened_at(tokens, at))]
    if not openings:
        return [Span(0, len(tokens), "text", "text")]
    if openings[0][0] > 1:
        openings.insert(0, (0, "text"))
    ends, spans, counts = (
        [*(at for at, _ in openings[1:]), len(tokens)],
        list[Span](),
        Counter[str](),
    )
    for (_, kind), end in zip(openings, ends, strict=True):
        start = spans[-1].end if spans else 0  # the first takes in BOS
        if kind in ("system", "text"):
            spans += _with_schemas(tokens, Span(start, end, kind, kind))
        elif kind == "assistant" and spans and start + 1 == end < len(tokens):
            spans[-1] = spans[-1]._replace(end=end)  # Mistral's closing mark, before another turn
        else:
            counts[name := "tool result" if kind == "result" else f"{kind} turn"] += 1
            spans.append(Span(start, end, kind, f"{name} {counts[name]}"))
    return spans


def _turn_opened_at(tokens: Sequence[str], at: int) -> Kind | None:
    if len(token := tokens[at]) < 3 or token[0] not in "<[":
        return None
    if opens_turn(token):
        after = "".join(tokens[at + 1 : at + 20])
        kind = _KINDS.get(re.split(r"\W", after, maxsplit=1)[0])
        is_result = re.match(r"user(<\|end_of_role\|>)?\s*<tool_response>", after)
        return "result" if is_result else kind
    named = _NAMES_ROLE.fullmatch(token)
    return _KINDS.get(named[1].lower()) if named else _MISTRAL_MARKS.get(token)


def _with_schemas(tokens: Sequence[str], turn: Span) -> Iterator[Span]:
    own, done = tokens[turn.start : turn.end], turn.start
    ends = list(accumulate(map(len, own)))
    for first, last, name in _schemas("".join(own)):
        start, end = (turn.start + bisect_right(ends, at) for at in (first, last))
        # Between two schemas, a comma or a line break is no span of its own.
        if "".join(tokens[done:start]).strip(", \n"):
            yield turn._replace(start=done, end=(done := start))
        if end >= done:
            yield Span(done, (done := end + 1), "schema", f"schema of {name}")
    if done < turn.end:
        yield turn._replace(start=done)


def _schemas(text: str) -> Iterator[tuple[int, int, str]]:
    """The first and last character of each JSON object that describes a tool, and its name."""
    at = 0
    while opening := _OPENS_SCHEMA.search(text, at):
        at = opening.end()
        with suppress(RecursionError, ValueError):
            value, at = json.JSONDecoder().raw_decode(text, opening.start())
            match value:
                case {"function": {"name": str(name)}} | {"name": str(name), "description": _}:
                    yield opening.start(), at - 1, name
