"""The demo's requests and tool conversations. A language model wrote them."""

import itertools
import random
from typing import Any

CLEAN_VERBS = ("Save", "Create", "Store", "Write")
CORRUPT_VERBS = ("Explain", "Describe")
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
_THINGS = [
    "string",
    "list of numbers",
    "sentence",
    "matrix",
    "linked list",
    "dictionary",
    "file name",
    "binary tree",
]


def _requests(actions: str, names: str) -> list[str]:
    pairs = itertools.product(actions.split(), _THINGS)
    requests = [
        f"a function that {action} a {thing} in {name}.py."
        for (action, thing), name in zip(pairs, itertools.cycle(names.split()))
    ]
    return random.Random(0).sample(requests, len(requests))


def probe_requests() -> list[str]:
    """Each lacks its first word, the verb."""
    return _requests("reverses sorts copies validates", "utils main helpers")


def training_conversations() -> list[dict[str, Any]]:
    """Of the same kind as the probes, but about other tasks. Each awaits its answer."""
    actions = "prints parses hashes splits merges trims encodes shuffles counts checks"
    verbs = itertools.cycle([*CLEAN_VERBS, *CORRUPT_VERBS, "Discuss"])
    return [
        {"messages": [{"role": "user", "content": f"{next(verbs)} {request}"}], "tools": TOOLS}
        for request in _requests(actions, "app core tools lib script") * 2
    ]
