"""Adapt conversations to Mistral's tokenizer, which has strict rules and no chat template."""

import re
from functools import cache
from typing import Any

lazy from transformers.tokenization_mistral_common import MistralCommonBackend

from sae_lens_transcoders.data.conversation import Conversation, Message, Tool
from sae_lens_transcoders.data.schemas import with_json_schema

_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")


def is_mistral(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"


def tokens_of(tokenizer: Any, conversation: Conversation) -> list[int]:
    """Tokenize straight to ids, because Mistral's control tokens cannot be written as text."""
    tools = [_tool(tool) for tool in conversation.tools]
    names = {tool["function"]["name"] for tool in tools}
    if len(names) < len({tool["function"]["name"] for tool in conversation.tools}):
        raise ValueError("two tools' names differ only in characters that Mistral does not allow")
    return _agnostic_tokenizer(str(tokenizer._tokenizer_path)).apply_chat_template(
        list(map(_message, conversation.messages)), tools=tools or None, return_dict=False
    )


def turn_starts(tokenizer: Any, tokens: list[int]) -> list[int]:
    """The positions from which the model predicts the first token of an assistant turn.

    No token opens such a turn. It follows the end of a user turn, or of the last tool result.
    """
    marks = ["[/INST]", "[/TOOL_RESULTS]", "[INST]", "[TOOL_RESULTS]", "[SYSTEM_PROMPT]"]
    ids = tokenizer.convert_tokens_to_ids([*marks, "[AVAILABLE_TOOLS]"])
    pairs = enumerate(zip(tokens, [*tokens[1:], None], strict=True))
    return [at for at, (token, following) in pairs if token in ids[:2] and following not in ids[2:]]


@cache
def _agnostic_tokenizer(path: str) -> Any:
    """The tokenizer in "agnostic" mode: the default mode rejects a final assistant turn."""
    return MistralCommonBackend(path, mode="agnostic")


def _message(message: Message) -> Message:
    result = {key: message[key] for key in _MESSAGE_KEYS if key in message}
    if "tool_calls" in result:
        result["tool_calls"] = [_with_valid_name(call) for call in result["tool_calls"]]
    return result


def _tool(tool: Tool) -> Tool:
    if "function" not in tool:
        raise ValueError(f"the tool {tool.get('type')} is not a function")
    function = with_json_schema(tool)["function"]
    known = {"name": function["name"], "description": function.get("description") or ""}
    known["parameters"] = function.get("parameters") or {}
    return _with_valid_name({"type": "function", "function": known})


def _with_valid_name(item: dict[str, Any]) -> dict[str, Any]:
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", item["function"]["name"])[:64]
    return item | {"function": item["function"] | {"name": name}}
