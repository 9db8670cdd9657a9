"""Recognise training rows that repeat an evaluation prompt.

Only what the user asks is compared, word by word and without regard to case or punctuation, so a
shared system prompt or tool schema is no repeat. Two requests match if they are equal, or if one
contains the other and that one is long enough to be distinctive.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from sae_lens_transcoders.data.chat import read_messages, user_turn_pattern
from sae_lens_transcoders.data.documents import column, naming, read_document
from sae_lens_transcoders.data.rows import Row, Source

DISTINCTIVE_WORDS = 6
MAX_PHRASES = 3_000_000
_PROMPT_COLUMNS = ("clean", "corrupt", "prompt")
# Chinese and Japanese put no spaces between words, so there a character counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


class HeldOutPrompts:
    def __init__(self, sources: Iterable[Source], tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._user_turns = user_turn_pattern(tokenizer)
        self._whole_prompts: set[str] = set()
        self._requests_by_phrase: dict[int, set[str]] = defaultdict(set)
        for source in sources:
            if not sum(self._add(prompt) for row in source for prompt in _prompts(row)):
                raise ValueError(f"{source} holds no prompts.")

    def repeated_by(self, row: Row) -> bool:
        requests = self._requests(row)
        is_equal = not self._whole_prompts.isdisjoint(["".join(requests), *requests])
        return is_equal or any(map(self._overlaps, requests))

    def _add(self, prompt: Row) -> bool:
        with naming(prompt):
            requests = self._requests(prompt)
        if not requests:
            return False
        self._whole_prompts.add("".join(requests))
        # Other turns are follow-ups, such as "yes, go ahead", that unrelated conversations share.
        for request in {requests[0], max(requests, key=len)}:
            for phrase in _phrases(request):
                self._requests_by_phrase[phrase].add(request)
        if len(self._requests_by_phrase) > MAX_PHRASES:
            raise ValueError(
                f"{prompt.place}: held-out prompts may have {MAX_PHRASES:,} words in all."
            )
        return True

    def _overlaps(self, request: str) -> bool:
        near = set().union(*(self._requests_by_phrase.get(p, ()) for p in _phrases(request)))
        return any(held_out in request or request in held_out for held_out in near)

    def _requests(self, row: Row) -> list[str]:
        """The user's turns, each as its words between single spaces."""
        if (messages := column(row, "messages")) is not None:
            turns = [m["content"] for m in read_messages(messages) if m["role"] == "user"]
        else:
            if not isinstance(text := column(row, "text"), str):
                text = self._tokenizer.decode(read_document(row, self._tokenizer).tokens)
            turns = (self._user_turns.findall(text) if self._user_turns else []) or [text]
        words = (_WORD.findall(unicodedata.normalize("NFKC", turn).casefold()) for turn in turns)
        return [f" {' '.join(turn)} " for turn in words if turn]


def _prompts(row: Row) -> list[Row]:
    """The row itself, and the prompts that it holds, as a contrast pair does."""
    held = [row.fields[name] for name in _PROMPT_COLUMNS if name in row.fields]
    has_more = any(column(row, content) is not None for content in ("messages", "text", "tokens"))
    return [Row.of(row.place, prompt) for prompt in held] + ([row] if has_more or not held else [])


def _phrases(request: str) -> Iterator[int]:
    words = request.split()
    for start in range(len(words) - DISTINCTIVE_WORDS + 1):
        yield hash(tuple(words[start : start + DISTINCTIVE_WORDS]))
