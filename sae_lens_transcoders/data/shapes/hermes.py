"""Parse the format of Hermes and Qwen: tools, calls and results are in the text, in XML tags."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sae_lens_transcoders.data.conversation import (
    Conversation,
    Message,
    Tool,
    merged_calls,
    merged_tools,
    read_calls,
    read_tools,
)
from sae_lens_transcoders.data.literals import as_text, parse_literal

# Prose may mention these tags, so <tools> and <tool_call> count only if their payload follows.
_OPENINGS = {
    "tools": re.compile(r"<tools>\s*+(?=\[?\s*+\{|\[\])"),
    "tool_call": re.compile(r"<tool_call>(?:\s|\\n)*+(?=[\[{]|<function=)"),
    "tool_response": re.compile(r"<tool_response>"),
}
_HOW_TO_CALL = re.compile(
    r"(?<![^.\n])[^.\n]{0,200}<tools> ?</tools>[^.\n]{0,200}[.:]|Here are the available tools:"
    r"|(?:Use the following pydantic[^\n]{0,400}?)?For each (?:extraction )?function call"
    r",? return[^.\n]{0,300}\.?"
    r"(?:\s{0,9}<tool_call>[^\n]{0,9}\n[^\n]{0,200}\n</tool_call>)?"
)
"""The data set's instructions on call syntax. We remove them: they contradict the model's own."""


def is_hermes(conversation: Conversation) -> bool:
    first = conversation.messages[0]
    if first["role"] == "system" and _OPENINGS["tools"].search(first["content"]):
        return True
    uses_tools = conversation.tools or any(m["role"] == "tool" for m in conversation.messages)
    said = (m["content"].rstrip() for m in conversation.messages if m["role"] == "assistant")
    return any(
        _OPENINGS["tool_call"].search(text) and (uses_tools or text.endswith("</tool_call>"))
        for text in said
    )


def structured(conversation: Conversation) -> Conversation:
    """Move the tools, calls and results out of the text, into structured fields and turns."""
    first, *messages = conversation.messages
    tools, opening = conversation.tools, [first]
    if first["role"] == "system" and _OPENINGS["tools"].search(first["content"]):
        listings, text = _blocks(first["content"], "tools")
        tools = merged_tools(tools, *map(_listed_tools, listings))
        text = _HOW_TO_CALL.sub("", text).strip()
        opening = [first | {"content": text}] if text else []
    turns = [part for message in opening + messages for part in _parts(message, tools)]
    return replace(conversation, messages=turns, tools=tools)


def _blocks(text: str, tag: str) -> tuple[list[str], str]:
    """The contents of each `<tag>` block, and the text outside the blocks."""
    outside, *opened = _OPENINGS[tag].split(text)
    blocks, rest = [], [outside]
    for piece in opened:
        block, is_closed, after = piece.partition(f"</{tag}>")
        if not is_closed:
            raise ValueError(f"a <{tag}> is not closed")
        # Some rows have a literal backslash-n instead of a line break.
        blocks.append(block.strip().removesuffix("\\n"))
        rest.append("" if after.strip() == "\\n" else after)
    return blocks, "".join(rest).strip()


def _listed_tools(text: str) -> list[Any]:
    """Parse a list of tools, or one tool on each line."""
    return read_tools(text if text.startswith("[") else re.split(r"(?<=\})\s*+(?=\{)", text))


def _parts(message: Message, tools: list[Tool]) -> Iterator[Message]:
    role, text = message["role"], message["content"]
    thoughts, end, answer = text.rpartition("</think>")
    if role == "assistant" and _OPENINGS["tool_call"].search(answer):
        blocks, rest = _blocks(answer, "tool_call")
        written = [call for block in blocks for call in _calls(block, tools)]
        calls = merged_calls(message.get("tool_calls", []), written)
        said = "\n\n".join(filter(None, (thoughts + end, rest)))
        yield message | {"content": said, "tool_calls": calls}
    elif role in ("tool", "user") and text.lstrip().startswith("<tool_response>"):
        blocks, rest = _blocks(text, "tool_response")
        yield from map(_result, blocks)
        yield from [message | {"content": rest}] if rest else ()
    else:
        yield message


def _calls(block: str, tools: list[Tool]) -> list[dict[str, Any]]:
    if block.startswith("<function="):
        return read_calls(_xml_call(block, tools))
    match call := parse_literal(block, "a <tool_call>"):
        case {"arguments": {"name": name, **arguments}} if "name" not in call:
            call = {"name": name, "arguments": arguments}
    return read_calls(call)


def _xml_call(block: str, tools: list[Tool]) -> dict[str, Any]:
    """Parse Qwen3.5's XML call. Values are unquoted, so only the schema says which are strings."""
    head, *parameters = block.removesuffix("</function>").split("<parameter=")
    function, arguments = head.removeprefix("<function=").partition(">")[0], dict[str, Any]()
    for parameter in parameters:
        name, _, value = parameter.partition("</parameter>")[0].partition(">")
        arguments[name] = value = value.removeprefix("\n").removesuffix("\n")
        if not any(_takes_text(tool, function, name) for tool in tools):
            with suppress(ValueError):
                arguments[name] = parse_literal(value, "an argument")
    return {"name": function, "arguments": arguments}


def _takes_text(tool: Tool, function: str, parameter: str) -> bool:
    match tool.get("function"):
        case {"name": name, "parameters": {"properties": {**schemas}}} if name == function:
            return isinstance(own := schemas.get(parameter), dict) and own.get("type") == "string"
    return False


def _result(block: str) -> Message:
    with suppress(ValueError):
        match parse_literal(block, "a result"):
            case {"name": name, "content": content, **others} if not others:
                return {"role": "tool", "name": name, "content": as_text(content)}
    return {"role": "tool", "content": block}
