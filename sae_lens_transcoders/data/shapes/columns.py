"""Detect a row's conversation format from its columns, and read all that affect the prompt."""

import re
from dataclasses import replace
from typing import Any

from sae_lens_transcoders.data.conversation import (
    Conversation,
    Message,
    linked,
    merged_tools,
    read_calls,
    read_tools,
)
from sae_lens_transcoders.data.literals import decoded
from sae_lens_transcoders.data.schemas import with_json_schema
from sae_lens_transcoders.data.shapes import glaive, hermes, toolace
from sae_lens_transcoders.data.shapes.turns import read_turns, text_of

Fields = dict[str, Any]

TURN_COLUMNS = ("messages", "conversation", "conversations", "traj", "chat")
_SYSTEM_COLUMNS = ("system", "system_prompt", "instructions")
_TOOL_COLUMNS = ("tools", "functions", "available_tools")
CONTEXT_COLUMNS = (*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, "documents", "chat_template_kwargs")
"""The columns that add to the prompt in every format, besides the turns."""


def read_conversation(fields: Fields) -> tuple[str, Conversation] | None:
    """The name of the row's shape and its conversation, or None if it holds none."""
    if (found := _turns(fields)) is None:
        return None
    shape, messages = found
    if not messages:
        return shape, Conversation([])
    fields = fields | {"functions": fields["function"]} if shape == "Berkeley" else fields
    conversation = _with_context(messages, fields)
    if shape == "Glaive" or glaive.is_glaive(conversation):
        shape, conversation = "Glaive", glaive.structured(conversation)
    elif toolace.is_toolace(conversation):
        shape, conversation = "ToolACE", toolace.structured(conversation)
    elif hermes.is_hermes(conversation):
        shape, conversation = "Hermes", hermes.structured(conversation)
    elif shape in ("Berkeley", "xLAM"):
        conversation = replace(conversation, tools=list(map(with_json_schema, conversation.tools)))
    return shape, replace(conversation, messages=linked(conversation.messages))


def is_list_of_turns(value: Any) -> bool:
    """Whether it looks like a list of messages, or like one as a string, as in a CSV cell."""
    if isinstance(value, str):
        return bool(
            re.match(r"""\s*+\[\s*+\{.{0,200}?["'](role|content|from|type)["']""", value, re.S)
        )
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def answer_in(fields: Fields) -> Any:
    """The row's `completion` or `response`, as text or as turns. "" if it has none."""
    match fields.get("completion", fields.get("response", fields)):
        case {"choices": [{"message": answer}, *_]}:  # as OpenAI's server gives it
            return answer
        case str() | int() | float() as answer:
            return str(answer)
        case answer if answer is not fields and _holds_turns(answer):
            return answer
    if completion := fields.get("completion"):
        raise ValueError(f"its `completion` is {completion!r:.40}, not a text or turns")
    return ""


def _turns(fields: Fields) -> tuple[str, list[Message]] | None:
    # In a row with `input` or `text`, a column such as `conversation` may hold only an id.
    must_hold_turns = not (fields.get("text") or fields.get("input"))
    columns = (name for name in TURN_COLUMNS if fields.get(name))
    column = next((c for c in columns if must_hold_turns or _holds_turns(fields[c])), None)
    answer = answer_in(fields) if column or "prompt" in fields else ""
    match fields:
        case {"chat": str(chat)} if glaive.TURN.match(chat):
            return "Glaive", glaive.read_chat(chat)
        case _ if column:
            turns = read_turns(fields[column])
            awaits_answer = turns and turns[-1]["role"] != "assistant"
            return "messages", turns + (_as_turns(answer, "assistant") if awaits_answer else [])
        case {"question": question, "function": _} if not fields.get("text"):
            return "Berkeley", _berkeley_turns(question)
        case {"question": _, "involved_classes": _}:
            raise ValueError("it names classes for its tools: add their schemas as `function`")
        case {"query": query, "answers": answers, "tools": _}:
            calls = read_calls(answers)
            turns = [{"role": "assistant", "content": "", "tool_calls": calls}] if calls else []
            return "xLAM", _as_turns(query, "user") + turns
        case {"prompt": prompt} if is_list_of_turns(prompt) or _holds_turns(answer):
            return "prompt and completion", _as_turns(prompt, "user") + _as_turns(
                answer, "assistant"
            )
        case {"input": given} if _is_openai_responses(fields):
            turns = _as_turns(given, "user") + _as_turns(fields.get("output"), "assistant")
            return "OpenAI responses", turns
    return None


def _holds_turns(value: Any) -> bool:
    return is_list_of_turns(value) or (isinstance(value, dict) and "role" in value)


def _is_openai_responses(fields: Fields) -> bool:
    """Tell OpenAI's Responses format from other data that has `input` and `output` columns."""
    if is_list_of_turns(fields["input"]):
        return True
    has_signs = bool({"instructions", "tools"} & set(fields)) or is_list_of_turns(
        fields.get("output")
    )
    return has_signs and not (fields.get("text") or fields.get("instruction"))


def _as_turns(value: Any, role: str) -> list[Message]:
    if not value:
        return []
    is_text = isinstance(value, str) and not is_list_of_turns(value)
    return read_turns([{"role": role, "content": value}] if is_text else value)


def _berkeley_turns(question: Any) -> list[Message]:
    """`question` is a list of rounds, each a list of turns. In early versions it is a string."""
    if isinstance(question, list) and all(isinstance(turns, list) for turns in question):
        question = [turn for turns in question for turn in turns]
    return _as_turns(question, "user")


def _with_context(messages: list[Message], fields: Fields) -> Conversation:
    options = decoded(fields.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(options, dict):
        raise ValueError("`chat_template_kwargs` is not an object")
    holders = (fields, options, *messages)
    tools = merged_tools(*(read_tools(one.get(name)) for one in holders for name in _TOOL_COLUMNS))
    options = {name: value for name, value in options.items() if name not in _TOOL_COLUMNS}
    if documents := decoded(fields.get("documents") or options.get("documents"), "`documents`"):
        if not isinstance(documents, list):
            raise ValueError("`documents` is not a list")
        options["documents"] = [
            one if isinstance(one, dict) else {"text": one} for one in documents
        ]
    for name in reversed(_SYSTEM_COLUMNS):
        messages = _with_system(messages, text_of(fields.get(name) or "", "\n"))
    return Conversation(messages, tools, options)


def _with_system(messages: list[Message], system: str) -> list[Message]:
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": system}, *messages] if system else messages
    if system in first["content"]:
        return messages
    return [first | {"content": f"{system}\n\n{first['content']}"}, *messages[1:]]
