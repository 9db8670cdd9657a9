"""Contrast pairs: a clean prompt that triggers a behaviour, and a corrupt one that does not."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.conversation import Conversation
from sae_lens_transcoders.data.documents import (
    Document,
    is_rendered,
    naming,
    read_document,
    text_in,
    unless_bad,
)
from sae_lens_transcoders.data.literals import parse_json
from sae_lens_transcoders.data.mistral import is_mistral
from sae_lens_transcoders.data.rows import Data, Row, Source
from sae_lens_transcoders.data.shapes.columns import CONTEXT_COLUMNS, is_list_of_turns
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
    """A clean and a corrupt prompt, as fully rendered token ids. They may differ in length."""

    id: str
    clean: list[int]
    corrupt: list[int]
    held_out: bool

    @property
    def shared_start(self) -> int:
        """The length of the two prompts' common prefix, in tokens."""
        return common_length([self.clean, self.corrupt])

    @property
    def shared_end(self) -> int:
        """The length of the two prompts' common suffix, in tokens."""
        return common_length([self.clean[::-1], self.corrupt[::-1]])


def read_pairs(source: Data, tokenizer: Any, template_date: str | None = None) -> list[Pair]:
    """Read contrast pairs, and split them into training and held-out pairs.

    `source` has rows with `clean`, `corrupt` and optionally `split`, or is a folder with a
    `manifest.jsonl`, as the MI4ToolCalling authors lay them out.

    A prompt is rendered text, token ids, or a conversation in any supported shape, to which the
    row's `tools` and `system` apply. No special tokens are added to text. If no row is marked as
    held out, a fixed random third of the rows without a split is held out. `template_date` is the
    date that the chat template gets as today's.
    """
    if isinstance(source, list | tuple) and all(isinstance(pair, Pair) for pair in source):
        return list(source)
    template, pairs, splits = pair_template(tokenizer, template_date), [], []
    for number, row in enumerate(pair_rows(source), 1):
        with unless_bad(Source.of(source)):
            clean, corrupt = (
                prompt_of(row, side, template).tokens for side in ("clean", "corrupt")
            )
            splits.append(_is_held_out(row))
            name = row.fields.get("id", row.fields.get("sample_id", number))
            pairs.append(Pair(str(name), clean, corrupt, False))
    if not any(splits):
        unlabelled = [i for i, held_out in enumerate(splits) if held_out is None]
        # Sample at random: every third row could line up with a cycle, such as that of the verbs.
        for i in random.Random(0).sample(unlabelled, math.ceil(HELD_OUT_SHARE * len(unlabelled))):
            splits[i] = True
    return [replace(pair, held_out=bool(held)) for pair, held in zip(pairs, splits, strict=True)]


def build_pairs(
    tokenizer: Any,
    requests: Sequence[str],
    clean_verbs: Sequence[str],
    corrupt_verbs: Sequence[str],
    tools: list[Any] | None = None,
    system: str | None = None,
    template_date: str | None = None,
) -> list[Pair]:
    """Build one pair for each request with the chat template, cycling through the verbs.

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
    return read_pairs(rows, tokenizer, template_date)


def read_requests(source: Data) -> list[str]:
    """Read the requests for `build_pairs`, such as from a .txt file with one on each line."""
    requests = []
    for row in (lines := Source.of(source, by_line=True)):
        with unless_bad(lines), naming(row):
            if not isinstance(text := row.readable_fields.get("request") or text_in(row), str):
                raise ValueError(f"it has {list(row.fields)}, and no `request` or `text`")
            requests.append(text.strip())
    return list(filter(None, requests))


def pair_rows(data: Data | Source) -> Iterator[Row]:
    """The rows of a source, or of its manifest if it is a folder that has one."""
    source = Source.of(data, by_line=True)
    if source.is_local:
        folder = Path(str(source.data)).expanduser()
        for manifest in (folder / "manifest.jsonl", folder / "pair/manifest.jsonl"):
            if manifest.is_file():
                return _manifest_rows(replace(source, data=manifest))
    return iter(source)


def sides_in(row: Row) -> list[str]:
    """Which of "clean" and "corrupt" the row has a prompt for."""
    return [side for side in ("clean", "corrupt") if {side, f"{side}_prompt"} & set(row.fields)]


def side_of(row: Row, side: str) -> Row:
    """One prompt of a pair, as a row of its own."""
    with naming(row):
        fields = row.readable_fields
    if side not in sides_in(row):
        raise ValueError(f"{row.place} has no `{side}` prompt, only {list(fields)}.")
    place, value = f"{row.place}, `{side}`", row.fields.get(side, row.fields.get(f"{side}_prompt"))
    if isinstance(value, str) and re.fullmatch(r"\s*\[[\d,\s]+\]\s*", value):  # ids in a CSV cell
        value = parse_json(value, place)
    elif is_list_of_turns(value):
        value = {"messages": value}
    elif is_rendered(value):
        value = {"prompt": value}
    shared = {name: row.fields[name] for name in CONTEXT_COLUMNS if name in row.fields}
    return Row(place, shared | Row.of(place, value).fields)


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


def pair_template(tokenizer: Any, date: str | None) -> ChatTemplate:
    # A thinking model would otherwise start its answer with reasoning, not with the target token.
    return ChatTemplate(tokenizer, date, enable_thinking=False)


def prompt_of(row: Row, side: str, template: ChatTemplate) -> Document:
    """Tokenize one side of a pair, without any trailing padding."""
    prompt, tokenizer = side_of(row, side), template.tokenizer
    with naming(prompt):
        content, tokens = read_document(prompt, template)
        value = content.value
        if isinstance(value, str) and is_mistral(tokenizer):
            raise ValueError(
                "Mistral's control tokens cannot be read from text: give messages or ids"
            )
        while tokens and tokens[-1] == tokenizer.pad_token_id != tokenizer.eos_token_id:
            tokens = tokens[:-1]
        if not tokens:
            raise ValueError("it is empty")
        if isinstance(value, Conversation) and value.messages[-1]["role"] == "assistant":
            raise ValueError("it ends with the assistant's turn; give a prefilled answer as text")
    return Document(content, tokens)


def _manifest_rows(source: Source) -> Iterator[Row]:
    """Yield a manifest's rows. A row without prompts gets them from the files that it names."""
    manifest = Path(str(source.data))
    for row in source:
        for side in () if sides_in(row) else ("clean", "corrupt"):
            with naming(row):
                name = str(row.fields.get(f"{side}_relpath", f"{side}_relpath"))
                file = _first_file(name, *manifest.absolute().parents[:2])
                text = file.read_text(encoding="utf-8-sig")
            row.fields[side] = (
                parse_json(text, str(file)) if file.suffix.lower() == ".json" else text
            )
        yield row


def _first_file(name: str, *folders: Path) -> Path:
    """Find `name` in the first folder that has it.

    A manifest is untrusted, so absolute paths and `..` are refused.
    """
    name = name.replace("\\", "/")
    if not Path(name).is_absolute() and ".." not in Path(name).parts:
        for folder in folders:
            if (folder / name).is_file():
                return folder / name
    raise ValueError(f"There is no {name} in {folders[0]}.")
