"""The places in a conversation at which the assistant decides whether to call a tool."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.conversation import Conversation, Message, read_call
from sae_lens_transcoders.data.documents import naming, read_content, read_document
from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.data.rows import Data, Row, Source
from sae_lens_transcoders.data.shapes.columns import read_conversation
from sae_lens_transcoders.data.spans import find_spans
from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.models.prefix import common_length


class Turn(NamedTuple):
    number: int
    """Among the assistant's turns, from 1."""
    called: bool | None
    """Whether it is recorded to start with a call. None for the turn that is still to come."""
    prompt: Callable[[], list[int]]
    """Renders all that the model has read by then."""
    follows_user: bool
    """And not a tool's result."""
    has_call: bool
    """Also after some words."""


def call_token(template: ChatTemplate, given: str | int | None = None) -> int:
    """By default, the first token in which the model's form of a call differs from an answer."""
    if given is not None:
        return token_id(template.tokenizer, given)
    call, tools = (
        read_call({"name": "f", "id": "abcdefghi"}),
        [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}],
    )
    endings: list[dict[str, Any]] = [{"content": "", "tool_calls": [call]}, {"content": "Yes"}]
    try:
        calling, answering = (
            template.tokens(
                Conversation(
                    [{"role": "user", "content": "Hi"}, {"role": "assistant"} | one], tools
                )
            )
            for one in endings
        )
    except ValueError as error:
        raise ValueError(
            f"Name the token to explain: this model has no form for a tool call ({error})."
        ) from None
    after = calling[common_length([calling, answering]) :]
    return next(token for token in after if template.tokenizer.decode([token]).strip())


def turns_of(row: Row, template: ChatTemplate, token: int) -> list[Turn]:
    """Plain text has one, at its end. An assistant's opening greeting is counted, but left out."""
    with naming(row):
        value = read_content(row, template.tokenizer).value
        if not isinstance(value, Conversation):
            return _in_tokens(read_document(row, template).tokens, template, token)

    def rendered(end: int) -> list[int]:
        with naming(row):
            return template.tokens(replace(value, messages=value.messages[:end]))

    roles = [message["role"] for message in value.messages]
    starts = [
        at
        for at, role in enumerate([*roles, "assistant"])
        if role == "assistant" and roles[max(0, at - 1) : at] != [role]
    ]
    return [
        Turn(
            number,
            _starts_with_call(value.messages[at]) if at < len(roles) else None,
            partial(rendered, at),
            roles[at - 1] != "tool",
            any(message.get("tool_calls") for message in value.messages[at : at + 1]),
        )
        for number, at in enumerate(starts, 1)
        if "user" in roles[:at]
    ]


def _starts_with_call(message: Message) -> bool:
    return (
        bool(message.get("tool_calls")) and not message["content"].rpartition("</think>")[2].strip()
    )


def _in_tokens(tokens: list[int], template: ChatTemplate, token: int) -> list[Turn]:
    ends = [at + 1 for at in template.turn_starts(tokens)] or [len(tokens)] * bool(tokens)
    spans, turns = find_spans(Vocabulary(template.tokenizer).in_context(tokens)), []
    for number, end in enumerate(ends, 1):
        earlier = [span.kind for span in spans if span.start < end and span.kind != "assistant"]
        answer = tokens[end : next(span.end for span in spans if span.end >= end)]
        called = tokens[end] == token if end < len(tokens) else None
        prompt = partial(list[int], tokens[:end])
        turns.append(Turn(number, called, prompt, earlier[-1:] != ["result"], token in answer))
    return turns


def chosen_turn(turns: list[Turn], number: int | None = None) -> Turn:
    """By default the answer that the user awaits, or else the last call, or else the last turn."""
    if not turns:
        raise ValueError("The conversation has no turn of the user's for the assistant to answer.")
    if number is None:
        if turns[-1].called is None and turns[-1].follows_user:
            return turns[-1]
        return next((turn for turn in reversed(turns) if turn.has_call), turns[-1])
    wanted = number if number >= 0 else turns[-1].number + 1 + number
    if found := next((turn for turn in turns if turn.number == wanted), None):
        return found
    raise ValueError(
        f"The assistant's turns are {turns[0].number} to {turns[-1].number}, not {number}."
    )


def last_answer(turns: list[Turn]) -> Turn:
    """The turn to come, or else the first answer to the user's last message."""
    return chosen_turn([one for one in turns if one.follows_user or one.called is None], -1)


def rows_with(data: Data | Source, system: str | None, tools: list[Any] | None) -> Iterator[Row]:
    """A source's rows, with a system prompt and tools for those that have none."""
    for row in Source.of(data):
        shared = {"system": system, "tools": tools}
        with suppress(RecursionError, ValueError):  # a bad row is named when it is read
            if (system or tools) and (found := read_conversation(row.fields)):
                has_system = any(m["role"] in ("system", "developer") for m in found[1].messages)
                shared = {
                    "system": None if has_system else system,
                    "tools": None if found[1].tools else tools,
                }
        yield row._replace(fields={name: one for name, one in shared.items() if one} | row.fields)
