"""Detect training rows that repeat a held-out prompt.

Only the user's turns are compared, word by word and ignoring case and punctuation, so a shared
system prompt or tool schema does not count as a repeat. Two requests match if they are equal, or if
one contains the other and the shorter has at least `DISTINCTIVE_WORDS` words.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.conversation import Conversation
from sae_lens_transcoders.data.documents import Content, naming, read_content, unless_bad
from sae_lens_transcoders.data.pairs import pair_rows, side_of, sides_in
from sae_lens_transcoders.data.rows import Data, Row, Source

DISTINCTIVE_WORDS = 6
MAX_PHRASES = 3_000_000
# Chinese and Japanese put no spaces between words, so there a character counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


class HeldOutPrompts:
    """The user requests of the held-out sources, indexed by word n-gram for fast matching."""

    def __init__(self, sources: Iterable[Data | Source], tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._user_turns = ChatTemplate(tokenizer).user_turn_pattern()
        self._whole_prompts: set[str] = set()
        self._requests_by_phrase: dict[int, set[str]] = defaultdict(set)
        for source in sources:
            n_prompts = 0
            for row in pair_rows(source := Source.of(source)):
                with unless_bad(source):
                    n_prompts += sum(map(self._add, _prompts(row)))
                if len(self._requests_by_phrase) > MAX_PHRASES:
                    raise ValueError(
                        f"{row.place}: held-out prompts may have {MAX_PHRASES:,} words in all."
                    )
            if not n_prompts:
                raise ValueError(f"{source} holds no prompts.")

    def repeated_by(self, content: Content) -> bool:
        requests = self._requests(content)
        is_equal = not self._whole_prompts.isdisjoint(["".join(requests), *requests])
        return is_equal or any(map(self._overlaps, requests))

    def _add(self, prompt: Row) -> bool:
        with naming(prompt):
            requests = self._requests(read_content(prompt, self._tokenizer))
        if not requests:
            return False
        self._whole_prompts.add("".join(requests))
        # Index only the first and the longest turn. The others tend to be follow-ups, such as
        # "yes, go ahead", that unrelated conversations share.
        for request in {requests[0], max(requests, key=len)}:
            for phrase in _ngram_hashes(request):
                self._requests_by_phrase[phrase].add(request)
        return True

    def _overlaps(self, request: str) -> bool:
        near = set().union(*(self._requests_by_phrase.get(p, ()) for p in _ngram_hashes(request)))
        return any(held_out in request or request in held_out for held_out in near)

    def _requests(self, content: Content) -> list[str]:
        """The user's turns, normalised to case-folded words with a single space around each."""
        if isinstance(value := content.value, Conversation):
            turns = [m["content"] for m in value.messages if m["role"] == "user"]
        else:
            text = value if isinstance(value, str) else self._tokenizer.decode(value)
            turns = (self._user_turns.findall(text) if self._user_turns else []) or [text]
        words = (_WORD.findall(unicodedata.normalize("NFKC", turn).casefold()) for turn in turns)
        return [f" {' '.join(turn)} " for turn in words if turn]


def _prompts(row: Row) -> list[Row]:
    """A pair's two prompts, or else the row. With both `prompt` and `text`, also each alone."""
    if sides := sides_in(row):
        return [side_of(row, side) for side in sides]
    if {"prompt", "text"} <= set(row.fields):
        return [row, *(Row.of(row.place, row.fields[name]) for name in ("prompt", "text"))]
    return [row]


def _ngram_hashes(request: str) -> Iterator[int]:
    words = request.split()
    for start in range(len(words) - DISTINCTIVE_WORDS + 1):
        yield hash(tuple(words[start : start + DISTINCTIVE_WORDS]))
