"""Split a source into contexts: the token sequences that the model is run on.

Text is packed into contexts of equal length. A row of token ids is split at that length, but not
packed with other rows. A conversation is one context, never split or packed.
"""

import weakref
import zlib
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import torch
from sae_lens.pretokenize_runner import get_special_token_from_cfg
from sae_lens.util import get_special_token_ids
from torch import Tensor

from sae_lens_transcoders.data.census import Census
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.documents import Document, naming, read_document, unless_bad
from sae_lens_transcoders.data.held_out import HeldOutPrompts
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

    def __post_init__(self) -> None:
        if not 2 <= self.context_size <= self.max_positions:
            raise ValueError(
                f"context_size must be from 2 to the model's {self.max_positions} positions, "
                f"not {self.context_size}."
            )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], tokenizer: Any, limit: int) -> "Layout":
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

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.date)

    def document_in(self, row: Row, source: Source, census: Census) -> Document | None:
        """Tokenize a row and add it to `census`. None for a bad row under `bad_rows=skip`."""
        with unless_bad(source, census.add_skipped), naming(row):
            document = read_document(row, self.template, self.text_as_chat)
            if document.kind == "conversation" and len(document.tokens) > self.max_positions:
                raise ValueError(
                    f"the conversation has {len(document.tokens)} tokens, and the model reads "
                    f"only {self.max_positions}"
                )
            census.add(document)
            return document
        return None

    def counted(self, context: Context, left_out: Counter[str]) -> Tensor:
        """A mask (position,) of the tokens that count. Tallies the rest in `left_out` by reason."""
        tokens = torch.tensor(context.tokens)
        reasons = {"first_position": torch.arange(len(tokens)) == 0}
        if not context.is_conversation:  # in a conversation, these ids may delimit turns
            reasons["bos"] = _among(tokens, start_token(self.tokenizer), self.separator)
            reasons["padding"] = _among(tokens, self.tokenizer.pad_token_id)
        reasons["repeated"] = torch.arange(len(tokens)) < context.n_repeated
        reasons["by_request"] = torch.ones(len(tokens), dtype=torch.bool)
        reasons["by_request"][slice(*self.positions)] = False
        reasons["by_request"] |= _among(tokens, *self.excluded_ids)
        counted = torch.ones(len(tokens), dtype=torch.bool)
        for reason, applies in reasons.items():
            left_out[reason] += int((counted & applies).sum())
            counted &= ~applies
        return counted


def _among(tokens: Tensor, *ids: int | None) -> Tensor:
    return torch.isin(tokens, torch.tensor([i for i in ids if i is not None], dtype=torch.long))


class ContextStream:
    """One pass over the contexts of a source. It can be checkpointed after any context."""

    def __init__(self, source: Source, layout: Layout, held_out: HeldOutPrompts | None = None):
        self.source, self._layout, self._held_out = source, layout, held_out
        self.rows_read = self.rows_left_out = 0
        self.census = Census()
        self._rows = source.__iter__()
        weakref.finalize(self, self._rows.close)  # at exit, before `datasets` is torn down
        self._last_row: Row | None = None
        self._last_checksum: int | None = None
        self._ready: deque[Context] = deque()
        self._open: list[int] = []
        self._seen = SeenPrefixes()

    def __iter__(self) -> Iterator[Context]:
        return self

    def __next__(self) -> Context:
        while not self._ready:
            if (row := next(self._rows, None)) is not None:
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
            "census": self.census.to_dict(),
            "seen": self._seen.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows_read, self.rows_left_out = state["rows_read"], state["rows_left_out"]
        self._ready = deque(Context(*context) for context in state["ready"])
        self._open = list(state["open"])
        if "seen" in state:  # from checkpoint version 3 on
            self._seen.load_state_dict(state["seen"])
            self.census = Census.from_dict(state["census"])
        for row in islice(self._rows, self.rows_read):
            self._last_row, self._last_checksum = row, None
        if self._checksum() != state["last_row"]:
            raise ValueError(f"{self.source} has changed since the checkpoint was written.")

    def _checksum(self) -> int:
        if self._last_checksum is None:  # cached: training calls `state_dict` at every step
            fields = self._last_row and self._last_row.fields
            self._last_checksum = zlib.crc32(ascii(fields).encode())
        return self._last_checksum

    def _read(self, row: Row) -> None:
        self.rows_read += 1
        self._last_row, self._last_checksum = row, None
        if (document := self._layout.document_in(row, self.source, self.census)) is None:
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
        bos = start_token(layout.tokenizer) if layout.prepend_bos else None
        if self._open and layout.separator is not None and layout.separator != tokens[0]:
            self._open.append(layout.separator)
        while done < len(tokens):
            if not self._open and bos is not None and tokens[done] != bos:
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
        self._open = []


def _without_left_padding(tokens: list[int], tokenizer: Any) -> list[int]:
    """Strip leading padding, because the model is given no attention mask.

    If the pad token is also the start token, one is kept.
    """
    pad = tokenizer.pad_token_id
    real = list(dropwhile(lambda token: token == pad, tokens))
    return [pad, *real] if tokens[0] == pad == start_token(tokenizer) else real
