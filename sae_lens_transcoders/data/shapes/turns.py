"""Parse lists of turns: OpenAI messages and response items, Anthropic blocks, and ShareGPT."""

import re
from collections.abc import Iterator
from typing import Any

from sae_lens_transcoders.data.conversation import Message, merged_calls, read_call, read_calls
from sae_lens_transcoders.data.literals import as_text, decoded

_SPELLINGS = {
    "system": "",
    "developer": "",
    "user": "human",
    "assistant": "gpt model function_call tool_call",
    "tool": "function ipython observation function_response tool_response",
}
_ROLES = {name: role for role, names in _SPELLINGS.items() for name in (role, *names.split())}
_ID_KEYS = ("tool_call_id", "toolcallid", "call_id", "id")
_TEXT_BLOCKS = (None, "text", "input_text", "output_text", "refusal")


def read_turns(turns: Any) -> list[Message]:
    turns = decoded(turns, "`messages`")
    if not isinstance(turns := [turns] if isinstance(turns, dict) else turns, list):
        raise ValueError("`messages` is not a list of messages")
    return [message for turn in turns for message in _messages(decoded(turn, "a message"))]


def _messages(turn: Any) -> Iterator[Message]:
    if not isinstance(turn, dict):
        raise ValueError("a message is not an object")
    is_empty = any(turn.get(key, "") is None for key in ("content", "value"))
    turn = {str(key).lower(): value for key, value in turn.items() if value is not None}
    if (spelled := turn.pop("role", None) or turn.pop("from", None)) is None:
        yield from _response_item(turn)
        return
    if (role := _ROLES.get(spelled := str(spelled).strip().lower())) is None:
        raise ValueError(f"a message's role is {spelled!r}, not one of {', '.join(_SPELLINGS)}")
    content = turn.pop("content", turn.pop("value", turn.get("refusal")))
    more = turn.get("additional_kwargs")  # LangChain's
    calls = _take_calls(turn) or _take_calls(dict(more) if isinstance(more, dict) else {})
    if content is None and not calls and not is_empty:
        raise ValueError(f"a message has {list(turn)}, but neither `content` nor `tool_calls`")
    if spelled in ("function_call", "tool_call"):
        content, calls = "", read_calls(content)
    # In tau2 the user has tools too, whose calls and results the assistant never sees.
    if turn.get("requestor") == "user" or (role == "user" and calls and not content):
        return
    calls = [] if role == "user" else calls
    if role == "tool":
        yield turn | _result(content, next(filter(None, map(turn.get, _ID_KEYS)), None))
    else:
        message = {"role": role, "content": ""} | ({"tool_calls": calls} if calls else {})
        yield from _with_content(turn | message, "" if content is None else content)


def _take_calls(fields: dict[str, Any]) -> list[dict[str, Any]]:
    keys = [key for key in fields if re.fullmatch(r"(tool|function)_?(calls?|uses)", key)]
    return merged_calls(*(read_calls(fields.pop(key)) for key in keys))


def _response_item(item: dict[str, Any]) -> Iterator[Message]:
    match item.get("type"):
        case "function_call":
            yield {"role": "assistant", "content": "", "tool_calls": [read_call(item)]}
        case "function_call_output":
            yield _result(item.get("output"), item.get("call_id"))
        case "reasoning":  # skipped: it is encrypted, or a summary that the model did not write
            return
        case None:
            raise ValueError(f"a message has {list(item)}, but needs `role` and `content`")
        case kind:
            raise ValueError(f"it has an item of type {kind!r}, which a chat template cannot show")


def _with_content(message: Message, content: Any) -> Iterator[Message]:
    """Yield the message with its content filled in, after any tool results found in the content.

    Anthropic puts tool calls in the assistant's content blocks, and results in the user's.
    """
    blocks, has_results = content if isinstance(content, list) else [content], False
    for block in blocks:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_result":
            has_results = True
            yield _result(block.get("content"), block.get("tool_use_id"))
        elif kind in ("tool_use", "tool_call"):
            message.setdefault("tool_calls", []).extend(read_calls(block.get("value", block)))
        elif kind in ("thinking", "reasoning"):
            thought = block.get("thinking", block.get("value", block.get("text", "")))
            message["reasoning_content"] = message.get("reasoning_content", "") + str(thought)
        elif kind != "redacted_thinking":
            message["content"] += text_of(block)
    if "tool_calls" in message and message["role"] != "assistant":
        raise ValueError(f"a {message['role']} turn has tool calls")
    if message["content"] or not has_results:
        yield message


def text_of(content: Any, separator: str = "") -> str:
    """The text of a string, a text block, or a list of either."""
    if isinstance(content, list):
        return separator.join(map(text_of, content))
    if not isinstance(content, dict):
        return as_text(content)
    if not _is_text_block(content):
        raise ValueError(f"a message's content is {content.get('type', 'an object')}, not text")
    return str(content.get("text", content.get("value", content.get("refusal"))))


def _is_text_block(block: Any) -> bool:
    has_text = isinstance(block, dict) and {"text", "value", "refusal"} & set(block)
    return bool(has_text) and block.get("type") in _TEXT_BLOCKS


def _result(content: Any, call_id: Any) -> Message:
    """Build a tool message. Content blocks give their text; other objects and lists become JSON."""
    kinds = (*_TEXT_BLOCKS[1:], "image", "image_url", "input_image")
    is_blocks = (
        isinstance(content, list)
        and content
        and all(isinstance(block, dict) and block.get("type") in kinds for block in content)
    )
    text = text_of(content) if is_blocks else "" if content is None else as_text(content)
    return {"role": "tool", "content": text} | ({"tool_call_id": call_id} if call_id else {})
