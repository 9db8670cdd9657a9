"""The demo's requests and tool conversations. A language model wrote them."""

import itertools
import random
from typing import Any

CLEAN_VERBS = ("Save",)
CORRUPT_VERBS = ("Critique", "Consider", "Discuss")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "write_file",
            "description": "Write text to a file.",
            "parameters": {
                "type": "object",
                "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
                "required": ["path", "content"],
            },
        },
    }
]
_THINGS = ("list", "sentence", "matrix", "queue", "dictionary", "file name", "binary tree", "graph")


def _requests(*actions: str) -> list[str]:
    requests = [
        f"the Python code for {action} a {thing}." for action in actions for thing in _THINGS
    ]
    return random.Random(0).sample(requests, len(requests))


def probe_requests() -> list[str]:
    """Each lacks its first word, the verb."""
    return _requests("reversing", "sorting", "copying", "validating")


def training_conversations() -> list[dict[str, Any]]:
    """Of the same kind as the probes, but about other tasks. Each awaits its answer."""
    requests = _requests("printing", "parsing", "hashing", "splitting", "merging", "encoding")
    return [
        {"messages": [{"role": "user", "content": f"{verb} {request}"}], "tools": TOOLS}
        for request, other in zip(requests, itertools.cycle(CORRUPT_VERBS))
        for verb in (*CLEAN_VERBS, other)
    ]
