"""Split a source into contexts: the token sequences that the model is run on.

Text is packed into contexts of equal length. A row of token ids is split at that length, but not
packed with other rows. A conversation is one context, never split or packed.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from sae_lens.pretokenize_runner import get_special_token_from_cfg
from sae_lens.util import get_special_token_ids
from torch import Tensor

from sae_lens_transcoders.data.census import Census
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.documents import Document, naming, read_document, unless_bad
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.read_ahead import ReadAhead, checksum
from sae_lens_transcoders.data.repeats import SeenPrefixes
from sae_lens_transcoders.data.rows import Row, Source


class Context(NamedTuple):
    tokens: list[int]
    is_conversation: bool = False
    n_repeated: int = 0
    """The length of the prefix that it shares with an earlier conversation in this pass."""


def start_token(tokenizer: Any) -> int | None:
    """BOS, or EOS for a tokenizer without one, as in TransformerLens."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


LAYOUT_SETTINGS = (
    *("context_size", "prepend_bos", "sequence_separator_token", "disable_concat_sequences"),
    *("use_chat_formatting", "seqpos_slice", "exclude_special_tokens"),
)
"""The SAELens settings that define a `Layout`. A transcoder stores them in its metadata."""


@dataclass(frozen=True)
class Layout:
    """How documents are split into contexts, and which tokens count in training and metrics."""

    tokenizer: Any
    context_size: int
    max_positions: int
    prepend_bos: bool
    separator: int | None
    pack: bool = True
    text_as_chat: bool = False
    positions: tuple[int | None, ...] = (None,)
    excluded_ids: tuple[int, ...] = ()
    date: str | None = None
    no_bos_fraction: float = 0.0
    """The share of packed contexts that start without BOS, in spite of `prepend_bos`."""

    def __post_init__(self) -> None:
        if not 2 <= self.context_size <= self.max_positions:
            raise ValueError(
                f"context_size must be from 2 to the model's {self.max_positions} positions, "
                f"not {self.context_size}."
            )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], tokenizer: Any, limit: int) -> Layout:
        """Build from SAELens's settings, of which only `context_size` is required.

        `limit` is the model's maximum sequence length.
        """
        separator = settings.get("sequence_separator_token", "bos")
        excluded = settings.get("exclude_special_tokens") or []
        return cls(
            tokenizer,
            settings["context_size"],
            limit,
            settings.get("prepend_bos") is not False,
            start_token(tokenizer)
            if separator == "bos"
            else get_special_token_from_cfg(separator, tokenizer),
            pack=not settings.get("disable_concat_sequences"),
            text_as_chat=bool(settings.get("use_chat_formatting")),
            positions=tuple(settings.get("seqpos_slice") or (None,)),
            excluded_ids=tuple(get_special_token_ids(tokenizer) if excluded is True else excluded),
            date=settings.get("template_date"),
        )

    def first_token(self, context: int) -> int | None:
        """The BOS, if any, that starts the packed context of this number."""
        is_bare = int((context + 1) * self.no_bos_fraction) > int(context * self.no_bos_fraction)
        return self._marks["bos"][0] if self.prepend_bos and not is_bare else None

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.date)

    def document(self, row: Row) -> Document:
        document = read_document(row, self.template, self.text_as_chat)
        if document.kind == "conversation" and len(document.tokens) > self.max_positions:
            raise ValueError(
                f"the conversation has {len(document.tokens)} tokens, and the model reads "
                f"only {self.max_positions}"
            )
        return document

    @cached_property
    def _marks(self) -> dict[str, list[int | None]]:
        """The ids that do not count in plain text. In a conversation, they may delimit turns."""
        bos, padding = start_token(self.tokenizer), self.tokenizer.pad_token_id
        return {"bos": [bos, self.separator], "padding": [padding]}

    def counted(self, context: Context, left_out: Counter[str]) -> Tensor:
        """A mask (position,) of the tokens that count. Tallies the rest in `left_out` by reason."""
        # In NumPy, whose small operations are ten times as fast as torch's.
        tokens, positions = np.array(context.tokens), np.arange(len(context.tokens))
        reasons = {"first_position": positions == 0}
        if not context.is_conversation:
            reasons |= {reason: _among(tokens, ids) for reason, ids in self._marks.items()}
        reasons["repeated"] = positions < context.n_repeated
        reasons["by_request"] = np.ones(len(tokens), bool)
        reasons["by_request"][slice(*self.positions)] = False
        reasons["by_request"] |= _among(tokens, self.excluded_ids)
        counted = np.ones(len(tokens), bool)
        for reason, applies in reasons.items():
            left_out[reason] += int(np.count_nonzero(counted & applies))
            counted &= ~applies
        return torch.from_numpy(counted)


def _among(tokens: np.ndarray, ids: Sequence[int | None]) -> np.ndarray:
    return (tokens == np.array([i for i in ids if i is not None], int)[:, None]).any(0)


def counted_document(
    row: Row, tokenize: Callable[[Row], Document], source: Source, census: Census
) -> Document | None:
    """Tokenize a row and add it to `census`. None for a bad row under `bad_rows=skip`."""
    with unless_bad(source, census.add_skipped), naming(row):
        census.add(document := tokenize(row))
        return document
    return None


class ContextStream:
    """One pass over the contexts of a source. It can be checkpointed after any context."""

    def __init__(self, source: Source, layout: Layout, held_out: HeldOutPrompts | None = None):
        self.source, self._layout, self._held_out = source, layout, held_out
        self.rows_read = self.rows_left_out = self._n_packed = 0
        self.census = Census()
        self.rows = ReadAhead(rows := source.__iter__(), layout.document)
        weakref.finalize(self, rows.close)  # at exit, before `datasets` is torn down
        self._last_row: Row | None = None
        self._last_checksum: int | None = None
        self._ready: deque[Context] = deque()
        self._open: list[int] = []
        self._seen = SeenPrefixes()

    def __iter__(self) -> Iterator[Context]:
        return self

    def __next__(self) -> Context:
        while not self._ready:
            if (row := next(self.rows, None)) is not None:
                self._read(row)
            elif self._open:
                self._finish_context()
            else:
                raise StopIteration
        return self._ready.popleft()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows_read": self.rows_read,
            "rows_left_out": self.rows_left_out,
            "last_row": self._checksum(),
            "ready": list(self._ready),
            "open": list(self._open),
            "n_packed": self._n_packed,
            "census": self.census.to_dict(),
            "seen": self._seen.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows_read, self.rows_left_out = state["rows_read"], state["rows_left_out"]
        self._ready = deque(Context(*context) for context in state["ready"])
        self._open, self._n_packed = list(state["open"]), state.get("n_packed", 0)
        if "seen" in state:  # from checkpoint version 3 on
            self._seen.load_state_dict(state["seen"])
            self.census = Census.from_dict(state["census"])
        for row in islice(self.rows, self.rows_read):
            self._last_row, self._last_checksum = row, None
        if self._checksum() != state["last_row"]:
            raise ValueError(f"{self.source} has changed since the checkpoint was written.")

    def _checksum(self) -> int:
        if self._last_checksum is None:  # cached: training calls `state_dict` at every step
            self._last_checksum = checksum(self._last_row)
        return self._last_checksum

    def _read(self, row: Row) -> None:
        self.rows_read += 1
        self._last_row, self._last_checksum = row, None
        if (
            document := counted_document(row, self.rows.document, self.source, self.census)
        ) is None:
            return
        if self._held_out and self._held_out.repeated_by(document.content):
            self.rows_left_out += 1
        elif document.tokens:
            self._add(document)

    def _add(self, document: Document) -> None:
        layout, tokens = self._layout, document.tokens
        if document.kind == "text":
            self._pack(tokens)
        elif document.kind == "tokens":
            tokens = _without_left_padding(tokens, layout.tokenizer)
            starts = range(0, len(tokens), layout.context_size)
            self._ready.extend(Context(tokens[i : i + layout.context_size]) for i in starts)
        else:
            self._ready.append(Context(tokens, True, n_repeated := self._seen.add(tokens)))
            self.census.totals["repeated"] += n_repeated

    def _pack(self, tokens: list[int]) -> None:
        layout, done = self._layout, 0
        if self._open and layout.separator is not None and layout.separator != tokens[0]:
            self._open.append(layout.separator)
        while done < len(tokens):
            bos = None if self._open else layout.first_token(self._n_packed)
            if bos is not None and bos != tokens[done]:
                self._open.append(bos)
            room = layout.context_size - len(self._open)
            self._open += tokens[done : done + room]
            done += room
            if len(self._open) == layout.context_size:
                self._finish_context()
        if self._open and not layout.pack:
            self._finish_context()

    def _finish_context(self) -> None:
        self._ready.append(Context(self._open))
        self._open, self._n_packed = [], self._n_packed + 1


def _without_left_padding(tokens: list[int], tokenizer: Any) -> list[int]:
    """Strip leading padding, because the model is given no attention mask.

    If the pad token is also the start token, one is kept.
    """
    pad = tokenizer.pad_token_id
    real = list(dropwhile(lambda token: token == pad, tokens))
    return [pad, *real] if tokens[0] == pad == start_token(tokenizer) else real
