"""Parse ToolACE's format: tools are in the system prompt, and calls are `[name(key=value), ...]`.

The calls look like Python but need their own parser: names and keys may contain spaces, brackets or
any other character.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sae_lens_transcoders.data.conversation import (
    Conversation,
    Message,
    merged_tools,
    read_call,
    read_tools,
)
from sae_lens_transcoders.data.literals import as_text, json_values, parse_literal
from sae_lens_transcoders.data.schemas import with_json_schema

_BEFORE_TOOLS = re.compile(r"Here is a list of functions in JSON format that you can invoke[:.]\s*")
_HOW_TO_CALL = re.compile(
    r"^\.|Should you decide to return the func.*MUST be included\.", re.DOTALL
)
"""The data set's instructions on call syntax. We remove them: they contradict the model's own."""
_PIECES = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|.""", re.DOTALL)


def is_toolace(conversation: Conversation) -> bool:
    first = conversation.messages[0]
    return first["role"] == "system" and bool(_BEFORE_TOOLS.search(first["content"]))


def structured(conversation: Conversation) -> Conversation:
    """Move the tools, calls and results out of the text, into structured fields and turns."""
    system, *messages = conversation.messages
    before, listing = _BEFORE_TOOLS.split(system["content"], maxsplit=1)
    try:
        listed, end = next(json_values(listing))
    except RecursionError, StopIteration, ValueError:
        raise ValueError("the list of functions in its system prompt is not valid JSON") from None
    tools = merged_tools(conversation.tools, list(map(with_json_schema, read_tools(listed))))
    names = sorted((t["function"]["name"] for t in tools if "function" in t), key=len, reverse=True)
    text = f"{before.strip()}\n{_HOW_TO_CALL.sub('', listing[end:]).strip()}".strip()
    turns = [part for message in messages for part in _parts(message, names)]
    opening = [system | {"content": text}] if text else []
    return replace(conversation, messages=opening + turns, tools=tools)


def _parts(message: Message, names: list[str]) -> list[Message]:
    text = message["content"].strip()
    if message["role"] == "assistant" and text.startswith("[") and re.search(r"\)\s*\]$", text):
        return [message | {"content": "", "tool_calls": list(_calls(text[1:-1].strip(), names))}]
    if message["role"] == "tool":
        with suppress(KeyError, TypeError, ValueError):
            return [
                {"role": "tool", "name": result["name"], "content": as_text(result["results"])}
                for result in parse_literal(text, "a result")
            ] or [message]
    return [message]


def _calls(text: str, names: list[str]) -> Iterator[dict[str, Any]]:
    while text:
        name = next((one for one in names if text.startswith(f"{one}(")), text.partition("(")[0])
        arguments, text = _arguments(text[len(name) + 1 :])
        yield read_call({"name": name, "arguments": dict(map(_argument, arguments))})
        text = text.lstrip(", \n")


def _arguments(text: str) -> tuple[list[str], str]:
    """Split the arguments up to the call's closing parenthesis. Also returns the remaining text."""
    arguments, depth, start = [], 0, 0
    for piece in _PIECES.finditer(text):
        if depth == 0 and piece[0] in (",", ")"):
            arguments.append(text[start : piece.start()])
            start = piece.end()
            if piece[0] == ")":
                return [one for one in arguments if one.strip()], text[start:]
        depth += (piece[0] in ("(", "[", "{")) - (piece[0] in (")", "]", "}"))
    raise ValueError(f"a call is not closed: {text!r:.80}")


def _argument(text: str) -> tuple[str, Any]:
    key, is_named, value = text.partition("=")
    if not is_named:
        raise ValueError(f"a call's argument has no name: {text!r:.80}")
    return key.strip().strip("\"'"), parse_literal(value, "a call's argument")
