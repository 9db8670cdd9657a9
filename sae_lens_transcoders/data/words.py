"""What can be taken out of a prompt without breaking its template: words, and a span's content."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from sae_lens_transcoders.data.spans import Span, find_spans, is_control_token, opens_turn

Role = Literal["system text", "tool schemas", "format text", "history", "request", "answer's start"]
ROLES: tuple[Role, ...] = Role.__args__  # type: ignore[attr-defined]


def content_of(tokens: Sequence[str], span: Span) -> list[int]:
    """Its positions but for control tokens, the role's name, and the breaks that close them."""
    start, end = max(1, span.start), span.end  # the first position is the attention sink
    marks = (at for at in range(span.start, min(end, span.start + 2)) if opens_turn(tokens[at]))
    if (mark := next(marks, None)) is not None:
        start = mark + 1
        while start < end and re.fullmatch(r"\w*", tokens[start]):
            start += 1
        start += tokens[start : start + 1] == ["\n"]
    if end - start > 1 and tokens[end - 1] == "\n" and is_control_token(tokens[end - 2]):
        end -= 1
    return [at for at in range(start, end) if not is_control_token(tokens[at])]


def words_of(tokens: Sequence[str], span: Span) -> list[list[int]]:
    """The positions of each word, number or identifier."""
    words: list[list[int]] = []
    text = ""
    # The first position cannot be removed, and so neither can a word that starts there.
    first = [0] if span.start == 0 and not is_control_token(tokens[0]) else []
    for at in first + content_of(tokens, span):
        # A token without text is the start of a character, which the next one ends.
        goes_on = re.search(r"\w\Z|\A\Z", text) and re.match(
            r"\w|\Z|['\u2019](t|s|re|ll|ve|m|d)\Z", tokens[at]
        )
        if words and words[-1][-1] == at - 1 and (goes_on or not tokens[at - 1]):
            words[-1].append(at)
            text += tokens[at]
        else:
            words.append([at])
            text = tokens[at]
    return [word for word in words if word[0] and re.search(r"[^\W_]", text_at(tokens, word))]


def text_at(tokens: Sequence[str], positions: Sequence[int]) -> str:
    return "".join(tokens[at] for at in positions).strip()


def spans_by_role(tokens: Sequence[str]) -> Iterator[tuple[Span, Role]]:
    """The parts that Gong et al. name. Format text is the system turn's, after the schemas."""
    spans = find_spans(tokens)
    request = next((span for span in reversed(spans) if span.kind in ("user", "text")), None)
    for place, span in enumerate(spans):
        before, after = ([one.kind for one in some] for some in (spans[:place], spans[place + 1 :]))
        is_bracket = span.kind == "system" and "schema" in before[-1:] + after[:1]
        if span.kind == "schema" or (is_bracket and not words_of(tokens, span)):
            yield span, "tool schemas"
        elif span.kind == "system":
            yield span, "format text" if before[-1:] == ["schema"] else "system text"
        elif span.kind == "assistant" and not after:
            yield span, "answer's start"
        else:
            yield span, "request" if span == request else "history"


def span_name(span: Span, role: Role) -> str:
    return role if span.kind == "system" else span.name


def without(ids: Sequence[int], positions: Sequence[int]) -> list[int]:
    removed = set(positions)
    return [token for at, token in enumerate(ids) if at not in removed]
