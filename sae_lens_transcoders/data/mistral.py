"""Mistral's own tokenizer has rules in the place of a chat template. This meets them."""

import re
from functools import cache
from hashlib import sha256
from typing import Any


def is_mistral(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"


def for_any_conversation(tokenizer: Any) -> Any:
    """By default it refuses a conversation that ends with the assistant's answer."""
    return _agnostic(str(tokenizer._tokenizer_path))


@cache
def _agnostic(path: str) -> Any:
    from transformers.tokenization_mistral_common import MistralCommonBackend  # a slow import

    return MistralCommonBackend(path, mode="agnostic")


def conforming(messages: list[Any], tools: list[Any]) -> tuple[list[Any], list[Any]]:
    """Names of letters, digits, `_` and `-`, and call ids of nine letters or digits."""
    result, unanswered = [], []
    for place, message in enumerate(messages):
        message = _renamed(message)
        if calls := message.get("tool_calls"):
            unanswered = [_id(call.get("id", (place, i))) for i, call in enumerate(calls)]
            pairs = zip(calls, unanswered, strict=True)
            message["tool_calls"] = [_renamed(call) | {"id": call_id} for call, call_id in pairs]
        elif "tool_call_id" in message:
            message["tool_call_id"] = _id(message["tool_call_id"])
        elif message["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        result.append(message)
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]
    return result, [_renamed(tool) for tool in tools]


def _renamed(item: dict[str, Any]) -> dict[str, Any]:
    item = dict(item)
    if "function" in item:
        item["function"] = _renamed(item["function"])
    if "name" in item:
        item["name"] = re.sub(r"[^a-zA-Z0-9_-]", "_", item["name"])[:64]
    return item


def _id(value: object) -> str:
    is_valid = isinstance(value, str) and re.fullmatch(r"[a-zA-Z0-9]{9}", value)
    return str(value) if is_valid else sha256(repr(value).encode()).hexdigest()[:9]
