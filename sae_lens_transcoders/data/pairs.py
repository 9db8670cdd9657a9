"""Contrast pairs: a clean prompt, on which the model does something, and a corrupt one."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from sae_lens_transcoders.data.chat import read_messages
from sae_lens_transcoders.data.documents import column, naming, read_document
from sae_lens_transcoders.data.mistral import is_mistral
from sae_lens_transcoders.data.rows import Data, Row, Source, parse_json
from sae_lens_transcoders.models.prefix import common_length

HELD_OUT_SHARE = 1 / 3
_SPLITS = {"train": False} | dict.fromkeys(
    ("heldout", "test", "eval", "dev", "val", "valid", "validation"), True
)
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "0", "0.0"), False
)


@dataclass(frozen=True)
class Pair:
    """Both prompts as token ids, fully rendered. They may differ in length."""

    id: str
    clean: list[int]
    corrupt: list[int]
    held_out: bool

    @property
    def shared_start(self) -> int:
        """How many tokens the two have in common at their start."""
        return common_length([self.clean, self.corrupt])

    @property
    def shared_end(self) -> int:
        """And at their end, after the last token that differs."""
        return common_length([self.clean[::-1], self.corrupt[::-1]])


def read_pairs(source: Data, tokenizer: Any) -> list[Pair]:
    """Pairs from rows with `clean`, `corrupt` and optionally `split`, or from the authors' folders.

    A prompt is rendered text, token ids, or messages, with `tools` beside them or in the row. No
    special tokens are added. If no row is held out, a fixed random third of the unmarked is.
    """
    if isinstance(source, list | tuple) and all(isinstance(pair, Pair) for pair in source):
        return list(source)
    is_folder = isinstance(source, str | Path) and Path(source).is_dir()
    rows = list(_manifest_rows(Path(str(source))) if is_folder else Source(source))
    splits = [_is_held_out(row) for row in rows]
    if not any(splits):
        unlabelled = [i for i, held_out in enumerate(splits) if held_out is None]
        # At random, since every nth would follow any cycle in the rows, such as the verbs'.
        for i in random.Random(0).sample(unlabelled, math.ceil(HELD_OUT_SHARE * len(unlabelled))):
            splits[i] = True
    pairs = []
    for number, (row, held_out) in enumerate(zip(rows, splits, strict=True), 1):
        clean, corrupt = (_prompt(row, side, tokenizer) for side in ("clean", "corrupt"))
        name = row.fields.get("id", row.fields.get("sample_id", number))
        pairs.append(Pair(str(name), clean, corrupt, bool(held_out)))
    return pairs


def build_pairs(
    tokenizer: Any,
    requests: Sequence[str],
    clean_verbs: Sequence[str],
    corrupt_verbs: Sequence[str],
    tools: list[Any] | None = None,
    system: str | None = None,
) -> list[Pair]:
    """One pair for each request, through the chat template. The verbs take turns.

    A verb replaces `{verb}` in the request, or else goes in front of it.
    """
    for name, words in {
        "requests": requests,
        "clean_verbs": clean_verbs,
        "corrupt_verbs": corrupt_verbs,
    }.items():
        if isinstance(words, str) or not words:
            raise ValueError(f"{name} must be a list of at least one text.")
    opening = [] if system is None else [{"role": "system", "content": system}]

    def messages(request: str, verb: str) -> list[dict[str, str]]:
        text = request.replace("{verb}", verb) if "{verb}" in request else f"{verb} {request}"
        return [*opening, {"role": "user", "content": text}]

    rows = [
        {"clean": messages(request, clean), "corrupt": messages(request, corrupt), "tools": tools}
        for request, clean, corrupt in zip(requests, cycle(clean_verbs), cycle(corrupt_verbs))
    ]
    return read_pairs(rows, tokenizer)


def read_requests(source: Data) -> list[str]:
    """The texts of a source, such as a .txt file with one on each line."""
    requests = []
    for row in Source(source):
        if not isinstance(text := row.fields.get("request", column(row, "text")), str):
            raise ValueError(f"{row.place} has no `request` or `text`.")
        requests.append(text.strip())
    return requests


def _is_held_out(row: Row) -> bool | None:
    split = str(row.fields.get("split", "")).strip().lower().replace("-", "").replace("_", "")
    if split and split not in _SPLITS:
        raise ValueError(f"{row.place}: its split is {split!r}, not one of {', '.join(_SPLITS)}.")
    if not (flag := str(row.fields.get("held_out", "")).strip().lower()):
        return _SPLITS.get(split)
    if flag not in _FLAGS:
        raise ValueError(f"{row.place}: its held_out is {flag!r}, not true or false.")
    if split and _SPLITS[split] != _FLAGS[flag]:
        raise ValueError(f"{row.place}: its held_out is {flag}, but its split is {split}.")
    return _FLAGS[flag]


def _prompt(row: Row, side: str, tokenizer: Any) -> list[int]:
    if side not in row.fields:
        raise ValueError(f"{row.place} has no `{side}` prompt.")
    prompt = Row.of(f"{row.place}, `{side}`", row.fields[side])
    with naming(prompt):
        fields = _with_shared_parts(prompt, row, tokenizer)
        # A thinking model would otherwise open its answer with thoughts, and not with the token.
        tokens = read_document(Row(prompt.place, fields), tokenizer, enable_thinking=False).tokens
        while tokens and tokens[-1] == tokenizer.pad_token_id != tokenizer.eos_token_id:
            tokens = tokens[:-1]
        if not tokens:
            raise ValueError("it is empty")
    return tokens


def _with_shared_parts(prompt: Row, row: Row, tokenizer: Any) -> dict[str, Any]:
    """A prompt's fields, with the row's `tools` and `system` if it is a conversation."""
    messages, text = column(prompt, "messages"), column(prompt, "text")
    if column(prompt, "tokens") is not None:
        return prompt.fields
    if messages is None and not re.match(r'\s*\[\s*\{\s*"(role|content)"', str(text)):
        if is_mistral(tokenizer):
            raise ValueError(
                "Mistral's control tokens cannot be read from text: give messages or ids"
            )
        return prompt.fields
    messages = read_messages(text if messages is None else messages)
    if messages[-1]["role"] == "assistant":
        raise ValueError("it ends with the assistant's turn; give a prefilled answer as text")
    if "system" in row.fields and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": row.fields["system"]})
    return {"messages": messages, "tools": prompt.fields.get("tools", row.fields.get("tools"))}


def _manifest_rows(folder: Path) -> Iterator[Row]:
    manifest = _first_file("manifest.jsonl", folder, folder / "pair")
    for row in Source(manifest):
        for side in ("clean", "corrupt"):
            with naming(row):
                name = str(row.fields.get(f"{side}_relpath", f"{side}_relpath"))
                file = _first_file(name, *manifest.absolute().parents[:2])
                text = file.read_text(encoding="utf-8-sig")
            row.fields[side] = (
                parse_json(text, str(file)) if file.suffix.lower() == ".json" else text
            )
        yield row


def _first_file(name: str, *folders: Path) -> Path:
    """A manifest is someone else's, so it may name only files below these folders."""
    name = name.replace("\\", "/")
    if not Path(name).is_absolute() and ".." not in Path(name).parts:
        for folder in folders:
            if (folder / name).is_file():
                return folder / name
    raise ValueError(f"There is no {name} in {folders[0]}.")
