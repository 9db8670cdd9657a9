"""Made-up text and conversations."""

import json
import random

WORDS = "the a river stone bird sings under bright cold morning and walks over green hill".split()  # noqa: SIM905


def sentence(rng, n_words):
    return " ".join(rng.choices(WORDS, k=n_words))


def prose(n_rows, seed=0):
    rng = random.Random(seed)
    return [{"text": sentence(rng, rng.randint(5, 40))} for _ in range(n_rows)]


def conversation(request, arguments=None):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments or {"at": 1}}}
    return {
        "messages": [
            {"role": "system", "content": "You are a helpful assistant who always uses tools."},
            {"role": "user", "content": request},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ],
        "tools": [
            {"type": "function", "function": {"name": "look", "description": "Look at a thing"}}
        ],
    }


def conversations(n_rows, seed=0):
    rng = random.Random(seed)
    return [conversation(f"Task {i}: {sentence(rng, 8)}") for i in range(n_rows)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
