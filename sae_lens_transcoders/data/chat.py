"""Conversations in the OpenAI shape, rendered by the model's own chat template."""

import re
import warnings
from typing import Any

from sae_lens_transcoders.data import mistral
from sae_lens_transcoders.data.rows import parse_json

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def read_messages(messages: Any) -> list[dict[str, Any]]:
    """Messages as chat templates expect them: text content, and call arguments as objects."""
    messages = _parsed(messages, "`messages`")
    if not isinstance(messages, list) or not messages:
        raise ValueError("`messages` is not a list of messages")
    return [_message(message) for message in messages]


def render(
    tokenizer: Any, messages: list[dict[str, Any]], tools: Any = None, **options: Any
) -> list[int]:
    """Token ids. If the model is to speak next, they end where its answer would start."""
    tools = _parsed(tools or [], "`tools`")
    tools = [_parsed(tool, "a tool") for tool in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("`tools` is not a list of objects")
    if not (tokenizer.chat_template or mistral.is_mistral(tokenizer)):
        raise ValueError("it is a conversation, but the model's tokenizer has no chat template")
    try:
        if mistral.is_mistral(tokenizer):
            tokenizer = mistral.for_any_conversation(tokenizer)
            (messages, tools), options = mistral.conforming(messages, tools), {}
        tokens = tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            return_dict=False,
            **options,
        )
    except Exception as error:  # a template can raise anything
        raise ValueError(f"the chat template refuses it ({error})") from None
    _warn_of_omissions(tokenizer.decode(tokens), messages, tools)
    return tokens


def _warn_of_omissions(text: str, messages: list[dict[str, Any]], tools: list[Any]) -> None:
    """A template skips in silence what its model was not trained to read."""
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    parts = [("tools", tool.get("function", tool).get("name", "")) for tool in tools]
    parts += [("tool calls", call["function"]["name"]) for call in calls]
    # Not the assistant's text: many templates drop its earlier reasoning on purpose.
    parts += [(f"{m['role']} turns", m["content"]) for m in messages if m["role"] != "assistant"]
    for kind, part in parts:
        if (word := re.search(r"[A-Za-z]+", str(part))) and word[0] not in text:
            warnings.warn(f"The model's chat template leaves out {kind}.", stacklevel=1)


def user_turn_pattern(tokenizer: Any) -> re.Pattern[str] | None:
    """Finds the user's turns in rendered text, by the marks that the template puts around them."""
    turns = [{"role": r, "content": f"@{i}@"} for i, r in enumerate(["user", "assistant", "user"])]
    if mistral.is_mistral(tokenizer):
        tokenizer = mistral.for_any_conversation(tokenizer)
    try:
        two, three = (
            tokenizer.decode(tokenizer.apply_chat_template(turns[:n], return_dict=False))
            for n in (2, 3)
        )
    except Exception:  # no template, so nothing was rendered by one
        return None
    answer_end = two.partition("@1@")[2].strip()
    between, _, closing = three.partition("@1@")[2].partition("@2@")
    opening = between.strip().removeprefix(answer_end).strip()
    if not opening:
        return None
    ending = re.escape(closing.split()[0]) if closing.strip() else "$"
    return re.compile(f"{re.escape(opening)}(.*?)(?:{ending}|$)", re.DOTALL)


def _parsed(value: Any, name: str) -> Any:
    return parse_json(value, name) if isinstance(value, str) else value


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError("a message is not an object")
    message = {key.lower(): value for key, value in message.items() if value is not None}
    if "role" not in message:
        raise ValueError(f"a message has {list(message)}, but needs `role` and `content`")
    if "function_call" in message:
        message.setdefault("tool_calls", [message.pop("function_call")])
    role = str(message.get("role")).strip().lower()
    if role not in _ROLES:
        raise ValueError(f"a message's role is {message.get('role')!r}, not one of {_ROLES}")
    calls = _parsed(message.pop("tool_calls", None) or [], "`tool_calls`")
    if "content" not in message and not calls:
        raise ValueError("a message has neither `content` nor `tool_calls`")
    message |= {"role": role, "content": _text(message.get("content", ""))}
    return message | ({"tool_calls": [_call(call) for call in calls]} if calls else {})


def _text(content: Any) -> str:
    match content:
        case str():
            return content
        case list() if all(isinstance(part, dict) and "text" in part for part in content):
            return "".join(str(part["text"]) for part in content)
    raise ValueError("a message's content is not text")


def _call(call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            outer = call
        case {"name": str()}:
            outer, function = {"type": "function"}, call
        case _:
            raise ValueError("a tool call names no function")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's `arguments`")
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's `arguments` are not an object")
    return {**outer, "function": {**function, "arguments": arguments}}
