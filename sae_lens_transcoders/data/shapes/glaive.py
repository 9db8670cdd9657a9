"""Glaive has a whole conversation in one text, `chat`, and its tools in another, `system`."""

import re
from typing import Any

from sae_lens_transcoders.data.conversation import Conversation, Message, read_calls, read_tools
from sae_lens_transcoders.data.literals import json_values

_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_END = "<|endoftext|>"
# After a single line break, the same word may be part of the text.
TURN = re.compile(rf"(?:\A\s*|\n\n|{re.escape(_END)}\s*)({'|'.join(_ROLES)}):")
_QUOTED_ARGUMENTS = re.compile(r"""\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*'(.*)'\s*\}""", re.S)


def read(system: str, chat: str) -> Conversation:
    text, brace, listing = system.strip().removeprefix("SYSTEM:").partition("\n{")
    try:
        tools = read_tools([tool for tool, _ in json_values(brace + listing)])
    except (RecursionError, ValueError) as error:
        raise ValueError(f"the tools in its `system` are not valid JSON: {error}") from None
    text = text.strip().removesuffix("-").strip()
    _, *parts = TURN.split(chat)
    turns = [_turn(_ROLES[mark], said) for mark, said in zip(parts[::2], parts[1::2], strict=True)]
    return Conversation([{"role": "system", "content": text}] * bool(text) + turns, tools)


def _turn(role: str, text: str) -> Message:
    text = text.strip().removesuffix(_END).strip()
    said, *calls = text.split("<functioncall>") if role == "assistant" else [text]
    message: Message = {"role": role, "content": said.strip()}
    return message | ({"tool_calls": read_calls(list(map(_call, calls)))} if calls else {})


def _call(text: str) -> Any:
    """Its arguments are JSON between single quotes, with or without escapes for those inside."""
    if quoted := _QUOTED_ARGUMENTS.fullmatch(text.strip()):
        return {"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")}
    return text
