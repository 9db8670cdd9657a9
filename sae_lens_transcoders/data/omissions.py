"""Find the parts of a conversation that a chat template silently drops.

We insert a unique marker into every turn, call, tool and document, and render the conversation
again. A part whose marker is missing from the output does not reach the model. One extra rendering
checks all the parts.
"""

import re
from collections.abc import Callable
from typing import Any

from sae_lens_transcoders.data.conversation import Conversation, Message, Tool

_MARK = "Zq{}qZ"
"""Only letters and digits, so that it is also valid in a function name."""


def omitted_parts(conversation: Conversation, render: Callable[[Conversation], str]) -> list[str]:
    marks = _Marks()
    options = dict(conversation.options)
    if documents := options.get("documents"):
        options["documents"] = [marks.document(document) for document in documents]
    messages = [marks.message(number, m) for number, m in enumerate(conversation.messages, 1)]
    text = render(Conversation(messages, list(map(marks.tool, conversation.tools)), options))
    shown = set(re.findall(_MARK.format(r"(\d+)"), text))
    return [part for number, part in enumerate(marks.parts) if str(number) not in shown]


class _Marks:
    """Inserts the markers. `parts[i]` describes the part that got marker i."""

    def __init__(self) -> None:
        self.parts: list[str] = []

    def message(self, number: int, message: Message) -> Message:
        marked = dict(message)
        # Mark the end: the start may be earlier reasoning, which many templates drop on purpose.
        if message["content"]:
            marked["content"] += self._new(f"turn {number} ({message['role']})")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return marked

    def tool(self, tool: Tool) -> Tool:
        if (function := tool.get("function")) is None:
            return tool | {"name": self._new(f"the tool {tool.get('type')}")}
        name = self._new(f"the tool {function['name']}") + function["name"]
        return tool | {"function": function | {"name": name}}

    def document(self, document: dict[str, Any]) -> dict[str, Any]:
        mark = self._new("a document")
        texts = [key for key, value in document.items() if isinstance(value, str)]
        longest = max(texts, key=lambda key: len(document[key]), default="text")
        key = "text" if "text" in texts else longest
        return document | {key: f"{document.get(key, '')}{mark}"}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        marked_name = self._new(f"the call of {name}") + name
        arguments = arguments | {"mark": self._new(f"the arguments of {name}")}
        return call | {"function": {"name": marked_name, "arguments": arguments}}

    def _new(self, part: str) -> str:
        self.parts.append(part)
        return _MARK.format(len(self.parts) - 1)
