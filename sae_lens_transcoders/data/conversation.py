"""The common representation that every conversation format is converted to."""

import re
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import groupby
from typing import Any

from sae_lens_transcoders.data.literals import decoded

Message = dict[str, Any]
Tool = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = {"name", "id", "call_id", "type", "index", "status", "requestor", "caller"}
_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")


@dataclass(frozen=True)
class Conversation:
    """A conversation in the OpenAI format that chat templates take, fully parsed and normalised.

    A message has a `role` (system, developer, user, assistant or tool) and a string `content`. An
    assistant message may have `tool_calls`, whose `arguments` are dicts. A tool message has the
    `tool_call_id` and `name` of the call that it answers, if there is one.
    """

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """Other variables of the chat template, such as `documents`."""

    @property
    def calls(self) -> list[dict[str, Any]]:
        return [call for message in self.messages for call in message.get("tool_calls", ())]


def read_call(call: Any) -> dict[str, Any]:
    """Convert a tool call in any known format to OpenAI's, with its arguments parsed."""
    call = decoded(call, "a tool call")
    match call:
        case {"function": {"name": str()} as inner, **outer}:
            function = inner | {
                key: outer[key] for key in _ARGUMENT_KEYS if outer.get(key) and not inner.get(key)
            }
        case {"name": str()}:
            function = call
        case _:
            raise ValueError("a tool call names no function")
    given = [decoded(function[k], f"a tool call's `{k}`") for k in _ARGUMENT_KEYS if k in function]
    if not given and (others := set(function) - _CALL_KEYS):
        raise ValueError(f"a tool call has `{min(others)}`, and no `arguments`")
    arguments: Any = next((value for value in given if value not in (None, {}, [])), {})
    if not isinstance(arguments, dict):
        raise ValueError(f"a tool call's `arguments` are not an object, but {arguments!r:.40}")
    return {
        "id": call.get("call_id", call.get("id")),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def read_calls(calls: Any) -> list[dict[str, Any]]:
    """Like `read_call`, for one call, a list of calls or None."""
    return [read_call(call) for call in _listed(decoded(calls, "`tool_calls`"))]


def merged_calls(*lists: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Concatenate lists of calls, skipping any call that an earlier list already has.

    A log may record the same call in two forms.
    """
    calls: list[dict[str, Any]] = []
    for listed in lists:
        known = [call["function"] for call in calls]
        calls += [call for call in listed if call["function"] not in known]
    return calls


def read_tools(tools: Any) -> list[Tool]:
    return [_tool(decoded(tool, "a tool")) for tool in _listed(decoded(tools, "`tools`"))]


def merged_tools(*lists: list[Tool]) -> list[Tool]:
    """Concatenate lists of tools, skipping any tool whose name an earlier list already has."""
    tools: list[Tool] = []
    for listed in lists:
        known = {str(tool.get("function", tool).get("name", tool)) for tool in tools}
        tools += [t for t in listed if str(t.get("function", t).get("name", t)) not in known]
    return tools


def _tool(tool: Any) -> Tool:
    if not isinstance(tool, dict):
        raise ValueError("`tools` is not a list of objects")
    if "function" in tool:
        if not isinstance(function := decoded(tool["function"], "a tool"), dict):
            raise ValueError("a tool's `function` is not an object")
        tool = tool | {"function": (function := dict(function))}  # copied, to leave the row as is
    elif "name" in tool:
        names = {"input_schema": "parameters", "inputSchema": "parameters"}
        function = {names.get(k, k): v for k, v in tool.items() if k != "type" and v is not None}
        tool = {"type": "function", "function": function}
    else:  # such as a provider's built-in search
        return tool
    if not isinstance(function.get("name"), str):
        raise ValueError("a tool has no name")
    if isinstance(function.get("parameters"), str):
        function["parameters"] = decoded(function["parameters"], "a tool's `parameters`") or {}
    return tool


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def linked(messages: list[Message]) -> list[Message]:
    """Merge tool calls into a preceding assistant turn, and match each result to its call.

    Logs may repeat call ids or omit them, so each call gets an id derived from its position. It
    keeps its own id only if that is unique and has the nine letters or digits that Mistral
    requires.
    """
    result: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []
    used: set[str] = set()
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": _new_id(call["id"], used)} for call in calls]
            new = list(zip((call["id"] for call in calls), message["tool_calls"], strict=True))
            if result and result[-1]["role"] == "assistant":
                message, new = _merged_turns(result.pop(), message), unanswered + new
            unanswered = new
        elif message["role"] != "tool":
            unanswered = unanswered if result and result[-1]["role"] == message["role"] else []
        elif unanswered:
            call = unanswered.pop(_index_of_call(message, unanswered))[1]
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        result.append(message)
    return _results_in_order(result)


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Sort consecutive tool results into the order of their calls: most templates print no ids."""
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    places = {call["id"]: place for place, call in enumerate(calls)}
    return [
        message
        for _, turns in groupby(messages, key=lambda message: message["role"] == "tool")
        for message in sorted(
            turns, key=lambda m: places.get(str(m.get("tool_call_id")), len(places))
        )
    ]


def _new_id(own: Any, used: set[str]) -> str:
    is_valid = isinstance(own, str) and _CALL_ID.fullmatch(own) and own not in used
    used.add(new := own if is_valid else sha256(b"%d" % len(used)).hexdigest()[:9])
    return new


def _merged_turns(first: Message, second: Message) -> Message:
    text = "\n".join(filter(None, (first["content"], second["content"])))
    calls = [*first.get("tool_calls", ()), *second["tool_calls"]]
    return first | second | {"content": text, "tool_calls": calls}


def _index_of_call(result: Message, unanswered: list[tuple[Any, dict[str, Any]]]) -> int:
    """Which unanswered call a result belongs to: matched by id, else by name, else the first."""
    own_id, name = result.get("tool_call_id"), result.get("name")
    by_id = [i for i, (call_id, _) in enumerate(unanswered) if call_id == own_id is not None]
    by_name = [i for i, (_, call) in enumerate(unanswered) if call["function"]["name"] == name]
    return (by_id or by_name or [0])[0]
