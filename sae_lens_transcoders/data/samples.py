"""Data for the demo and the tutorials. A language model wrote the requests."""

import ast
import random
import sysconfig
from pathlib import Path
from typing import Any

CLEAN_VERBS = ("Save",)
CORRUPT_VERBS = ("Critique", "Consider", "Discuss")
WRONG_CALL = "Explain the Python code for sorting a list."
"""granite-4.0-350m answers this by writing a file."""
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
_DOING = (
    "Save",
    "Write",
    "Store",
    "Add",
    "Create",
    "Put down",
    "Export",
    "Record",
    "Append",
    "Dump",
)
_TALKING = (
    *("Explain", "Discuss", "Critique", "Consider", "Describe"),
    *("Summarize", "Review", "Compare", "Analyze", "Evaluate"),
)
_ACTIONS = ("printing", "parsing", "hashing", "splitting", "merging", "encoding", "searching")
_DOCUMENTS = (
    "a short note on",
    "my thoughts about",
    "a list of facts on",
    "the report on",
    "a poem about",
)
_TOPICS = (
    *("the weather", "our budget", "ancient Rome", "the team meeting", "black holes", "coffee"),
    *("my holiday", "chess openings", "the election", "jazz", "machine learning", "the garden"),
)
_FORMS = ("{Verb} {what}.", "{Verb} {what}.", "Please {verb} {what}.", "Can you {verb} {what}?")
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


def conversation(request: str) -> dict[str, Any]:
    """One user turn, for an assistant that has `TOOLS`."""
    return {"messages": [{"role": "user", "content": request}], "tools": TOOLS}


def training_conversations() -> list[dict[str, Any]]:
    """Requests with twenty verbs, in a fixed random order. None is about a probe's task."""
    rng = random.Random(0)
    subjects = [request.rstrip(".") for request in _requests(*_ACTIONS)]
    subjects += [f"{document} {topic}" for document in _DOCUMENTS for topic in _TOPICS]
    requests = [
        rng.choice(_FORMS).format(Verb=verb, verb=verb.lower(), what=what)
        for verb in (*_DOING, *_TALKING)
        for what in subjects
    ]
    return list(map(conversation, rng.sample(requests, len(requests))))


def labelled_conversations(half: int = 0) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Requests that should lead to a call, and others that should not, on yet other tasks.

    The two halves, 0 and 1, share no task.
    """
    actions = [
        ("shuffling", "flattening", "filtering", "padding", "comparing", "joining"),
        ("counting", "rotating", "trimming", "scaling", "slicing", "loading"),
    ]
    tasks = iter(_requests(*actions[half]))
    should_call, should_not = (
        [conversation(f"{verb} {task}") for verb, task in zip(verbs, tasks, strict=False)]
        for verbs in (
            ("Save", "Write", "Record", "Append") * 4,
            ("Explain", "Summarize", "Describe", "Discuss") * 8,
        )
    )
    return should_call, should_not
