"""Parse Glaive's format: the whole conversation is one string, `chat`; tools are in `system`."""

import re
from dataclasses import replace
from typing import Any

from sae_lens_transcoders.data.conversation import (
    Conversation,
    Message,
    merged_calls,
    merged_tools,
    read_calls,
    read_tools,
)
from sae_lens_transcoders.data.literals import json_values

_ROLES = {"USER": "user", "ASSISTANT": "assistant", "A": "assistant", "FUNCTION RESPONSE": "tool"}
_END, _CALL = "<|endoftext|>", "<functioncall>"
# A role label starts a turn only at the start, after <|endoftext|>, or after a blank line (two, for
# "A:"). Anywhere else it may be part of the text.
TURN = re.compile(rf"(?:\A\s*+|\n\n(?!A:)|\n\n\n|{re.escape(_END)}\s*+)({'|'.join(_ROLES)}):")
_QUOTED_ARGUMENTS = re.compile(r"""\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*'(.*)'\s*\}""", re.S)


def read_chat(chat: str) -> list[Message]:
    _, *parts = TURN.split(chat)
    turns = zip(parts[::2], parts[1::2], strict=True)
    messages = [{"role": _ROLES[mark], "content": text.strip()} for mark, text in turns]
    if any(_END in m["content"] for m in messages if m["role"] != "assistant"):
        raise ValueError("its `chat` has an answer that does not start after a blank line")
    return messages


def is_glaive(conversation: Conversation) -> bool:
    """Detect Glaive's markers, which remain in copies of the data set in other formats."""
    first = conversation.messages[0]
    if first["role"] == "system" and first["content"].startswith("SYSTEM:"):
        return True
    said = (m["content"].rstrip() for m in conversation.messages if m["role"] == "assistant")
    return any(_CALL in text and text.endswith(("}", _END)) for text in said)


def structured(conversation: Conversation) -> Conversation:
    """Move the tools and the calls out of the text, into `tools` and `tool_calls`."""
    messages, listed = list(conversation.messages), []
    if messages[0]["role"] == "system":
        text, brace, listing = messages[0]["content"].strip().partition("\n{")
        try:
            listed = read_tools([tool for tool, _ in json_values(brace + listing)])
        except (RecursionError, ValueError) as error:
            raise ValueError(f"the tools in its `system` are not valid JSON: {error}") from None
        text = text.removeprefix("SYSTEM:").strip().removesuffix("-").strip()
        messages[:1] = [{"role": "system", "content": text}] if text else []
    turns = [_with_calls(m) if m["role"] == "assistant" else m for m in messages]
    return replace(conversation, messages=turns, tools=merged_tools(conversation.tools, listed))


def _with_calls(message: Message) -> Message:
    said, *written = message["content"].strip().removesuffix(_END).split(_CALL)
    calls = merged_calls(message.get("tool_calls", []), read_calls(list(map(_call, written))))
    return message | {"content": said.strip()} | ({"tool_calls": calls} if calls else {})


def _call(text: str) -> Any:
    """Glaive puts a call's JSON arguments in single quotes, and may not escape those inside."""
    if quoted := _QUOTED_ARGUMENTS.fullmatch(text.strip()):
        return {"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")}
    return text
