"""Data for the demo and the tutorials. A language model wrote the requests."""

import ast
import itertools
import random
import sysconfig
from pathlib import Path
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
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "lib2to3"}


def docstrings() -> list[str]:
    """The standard library's docstrings, in a fixed random order: a corpus without a download."""
    library = Path(sysconfig.get_path("stdlib"))
    folders = [library, *(f for f in library.iterdir() if f.name not in _NOT_THE_LIBRARY)]
    found = {
        text
        for folder in folders
        for file in folder.glob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, _DOCUMENTED) and len(text := ast.get_docstring(node) or "") > 100
    }
    return random.Random(0).sample(sorted(found), len(found))


def _requests(*actions: str) -> list[str]:
    requests = [
        f"the Python code for {action} a {thing}." for action in actions for thing in _THINGS
    ]
    return random.Random(0).sample(requests, len(requests))


def probe_requests() -> list[str]:
    """Requests for `build_pairs`. Each lacks its first word, the verb."""
    return _requests("reversing", "sorting", "copying", "validating")


def training_conversations() -> list[dict[str, Any]]:
    """Conversations like the probes but about other tasks. Each ends with the user's turn."""
    requests = _requests("printing", "parsing", "hashing", "splitting", "merging", "encoding")
    return [
        {"messages": [{"role": "user", "content": f"{verb} {request}"}], "tools": TOOLS}
        for request, other in zip(requests, itertools.cycle(CORRUPT_VERBS))
        for verb in (*CLEAN_VERBS, other)
    ]
