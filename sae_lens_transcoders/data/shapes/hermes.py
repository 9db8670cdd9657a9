"""Hermes writes tools, calls and results into the text, between XML tags."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sae_lens_transcoders.data.conversation import Conversation, Message, read_calls, read_tools
from sae_lens_transcoders.data.literals import as_text, parse_literal

# Its prompt also names the tags, with nothing between them.
_TOOLS = re.compile(r"<tools>\s*([\[{].*?)\s*</tools>", re.DOTALL)
_GAP = r"(?:\s|\\n)*"  # some rows have a backslash and an n
_CALL = re.compile(rf"<tool_call>{_GAP}(.*?){_GAP}</tool_call>", re.DOTALL)
_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>", re.DOTALL)
_HOW_TO_CALL = re.compile(
    r"[^.\n]*<tools> ?</tools>[^.\n]*[.:]|Here are the available tools:"
    r"|(Use the following pydantic|For each [\w ]*call,? return).*</tool_call>",
    re.DOTALL,
)
"""The set's instructions, which would contradict the model's own."""


def is_hermes(conversation: Conversation) -> bool:
    first = conversation.messages[0]
    if first["role"] == "system" and _TOOLS.search(first["content"]):
        return True
    said = (m["content"] for m in conversation.messages if m["role"] == "assistant")
    return any(text.rstrip().endswith("</tool_call>") for text in said)


def structured(conversation: Conversation) -> Conversation:
    messages, tools = list(conversation.messages), conversation.tools
    if messages[0]["role"] == "system" and (listed := _TOOLS.search(messages[0]["content"])):
        tools = tools or _listed_tools(listed[1])
        text = _HOW_TO_CALL.sub("", _TOOLS.sub("", messages[0]["content"])).strip()
        messages[:1] = [messages[0] | {"content": text}] if text else []
    turns = [part for message in messages for part in _parts(message)]
    return replace(conversation, messages=turns, tools=tools)


def _listed_tools(text: str) -> list[Any]:
    """A list, or one on each line."""
    return read_tools(text if text.startswith("[") else re.split(r"(?<=\})\s*\n(?=\{)", text))


def _parts(message: Message) -> Iterator[Message]:
    role, text = message["role"], message["content"]
    if role == "assistant" and "<tool_call>" in text:
        calls = [call for block in _CALL.findall(text) for call in _calls(block)]
        if "<tool_call>" in (rest := _CALL.sub("", text).strip()):
            raise ValueError("a <tool_call> is not closed")
        rest = "" if re.fullmatch(_GAP, rest) else rest
        yield message | {"content": rest, "tool_calls": [*message.get("tool_calls", ()), *calls]}
    elif role in ("tool", "user") and text.lstrip().startswith("<tool_response>"):
        yield from map(_result, _RESULT.findall(text))
        if rest := _RESULT.sub("", text).strip():
            yield message | {"content": rest}
    else:
        yield message


def _calls(block: str) -> list[dict[str, Any]]:
    match call := parse_literal(block, "a <tool_call>"):
        case {"arguments": {"name": name, **arguments}} if "name" not in call:
            call = {"name": name, "arguments": arguments}
    return read_calls(call)


def _result(block: str) -> Message:
    try:
        value = parse_literal(block, "a result")
    except ValueError:
        value = None
    match value:
        case {"name": name, "content": content} if len(value) == 2:
            return {"role": "tool", "name": name, "content": as_text(content)}
    return {"role": "tool", "content": block}
