"""Tell a row's shape by its columns, and gather all of them that change the prompt."""

import re
from dataclasses import replace
from typing import Any

from sae_lens_transcoders.data.conversation import Conversation, linked, read_calls, read_tools
from sae_lens_transcoders.data.literals import decoded
from sae_lens_transcoders.data.schemas import with_json_schema
from sae_lens_transcoders.data.shapes import glaive, hermes, toolace
from sae_lens_transcoders.data.shapes.turns import read_turns, text_of

Fields = dict[str, Any]

TURN_COLUMNS = ("messages", "conversation", "conversations", "traj", "chat")
_SYSTEM_COLUMNS = ("system", "system_prompt", "instructions")
_TOOL_COLUMNS = ("tools", "functions", "available_tools")
CONTEXT_COLUMNS = (*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, "documents", "chat_template_kwargs")
"""Those that add to the turns, whatever their shape."""


def read_conversation(fields: Fields) -> tuple[str, Conversation] | None:
    """The name of the row's shape and its conversation, or None if it holds none."""
    if (found := _turns(fields)) is None:
        return None
    shape, conversation = found
    if not conversation.messages:
        return found
    conversation = _with_context(
        conversation, fields | {"system": None} if shape == "Glaive" else fields
    )
    if toolace.is_toolace(conversation):
        shape, conversation = "ToolACE", toolace.structured(conversation)
    elif hermes.is_hermes(conversation):
        shape, conversation = "Hermes", hermes.structured(conversation)
    elif shape in ("Berkeley", "xLAM"):
        conversation = replace(conversation, tools=list(map(with_json_schema, conversation.tools)))
    return shape, replace(conversation, messages=linked(conversation.messages))


def is_list_of_turns(value: Any) -> bool:
    """Also as JSON in a text, which is how a table's cell holds it."""
    if isinstance(value, str):
        return bool(re.match(r"""\s*\[\s*\{\s*["'](role|content|from|type)["']""", value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _turns(fields: Fields) -> tuple[str, Conversation] | None:
    # In a request to OpenAI, `conversation` is an id.
    column = next(
        (name for name in ("messages", "input", *TURN_COLUMNS) if _has_turns(fields, name)), None
    )
    match fields:
        case {"chat": str(chat)} if glaive.TURN.match(chat):
            return "Glaive", glaive.read(text_of(fields.get("system", "")), chat)
        case {"input": given} if column == "input":
            turns = _as_turns(given, "user") + _as_turns(fields.get("output"), "assistant")
            return "OpenAI responses", Conversation(turns)
        case _ if column:
            return "messages", Conversation(read_turns(fields[column]))
        case {"question": question, "function": functions}:
            return "Berkeley", Conversation(_berkeley_turns(question), read_tools(functions))
        case {"question": _, "involved_classes": _}:
            raise ValueError("it names classes for its tools: add their schemas as `function`")
        case {"query": query, "answers": answers, "tools": _}:
            calls = read_calls(answers)
            turns = [{"role": "assistant", "content": "", "tool_calls": calls}] if calls else []
            return "xLAM", Conversation(_as_turns(query, "user") + turns)
        case {"prompt": prompt} if is_list_of_turns(prompt):
            turns = read_turns(prompt) + _as_turns(fields.get("completion"), "assistant")
            return "prompt and completion", Conversation(turns)
    return None


def _has_turns(fields: Fields, column: str) -> bool:
    if column != "input" or not fields.get(column):
        return bool(fields.get(column))
    # Other data sets have an `input` too.
    is_request = "text" not in fields and bool({"instructions", "tools"} & set(fields))
    return is_list_of_turns(fields[column]) or (isinstance(fields[column], str) and is_request)


def _as_turns(value: Any, role: str) -> list[Any]:
    if not value:
        return []
    is_text = isinstance(value, str) and not is_list_of_turns(value)
    return read_turns([{"role": role, "content": value}] if is_text else value)


def _berkeley_turns(question: Any) -> list[Any]:
    """A list of rounds, each a list of turns; in early versions, a text."""
    if isinstance(question, list) and all(isinstance(turns, list) for turns in question):
        question = [turn for turns in question for turn in turns]
    return _as_turns(question, "user")


def _with_context(conversation: Conversation, fields: Fields) -> Conversation:
    messages = list(conversation.messages)
    for name in reversed(_SYSTEM_COLUMNS):
        if not (system := text_of(fields.get(name) or "")):
            continue
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif system not in messages[0]["content"]:
            messages[0] = messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}
    options = decoded(fields.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(options, dict):
        raise ValueError("`chat_template_kwargs` is not an object")
    tools = list(conversation.tools)
    for listed in (
        read_tools(own.get(name)) for own in (fields, options) for name in _TOOL_COLUMNS
    ):
        tools += [tool for tool in listed if tool not in tools]
    options = {name: value for name, value in options.items() if name not in _TOOL_COLUMNS}
    if documents := decoded(fields.get("documents") or options.get("documents"), "`documents`"):
        if not isinstance(documents, list):
            raise ValueError("`documents` is not a list")
        options["documents"] = [
            one if isinstance(one, dict) else {"text": one} for one in documents
        ]
    return Conversation(messages, tools, options)
