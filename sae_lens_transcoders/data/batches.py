"""Group contexts into passes of the model, so that little is padding and little is run twice."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sae_lens_transcoders.data.contexts import Context
from sae_lens_transcoders.models.prefix import PrefixCache, common_length

MAX_CONTINUATION = 4096
"""Tokens after a prefix need an attention mask of quadratic size. A whole context needs none."""


class Continuation(NamedTuple):
    """A context, split into a prefix whose state is reused and the tokens that follow it."""

    prefix: tuple[int, ...]
    tokens: list[int]
    counted: Tensor
    """(len(tokens),)"""
    is_conversation: bool


class TokenBatch(NamedTuple):
    prefix: tuple[int, ...]
    """What comes before every row."""
    tokens: Tensor
    """(batch, position), padded on the right"""
    counted: Tensor
    """(batch, position)"""
    rows: list[Continuation]

    @property
    def mask(self) -> Tensor:
        """(batch, position): the tokens that are not padding."""
        lengths = torch.tensor([len(row.tokens) for row in self.rows])
        return torch.arange(self.tokens.shape[1]) < lengths[:, None]


def continuations(contexts: list[tuple[Context, Tensor]], cache: PrefixCache) -> list[Continuation]:
    """Contexts and their counted tokens, in the order of their passes: by prefix, longest first.

    Rows of one pass need the same prefix, so a prefix is shortened to take in more rows, as long as
    that repeats fewer tokens than the cache's `pass_cost`.
    """
    pass_cost = cache.pass_cost if any(c.n_repeated for c, _ in contexts) else torch.inf
    whole: list[tuple[Context, Tensor]] = []
    repeating: list[tuple[Context, Tensor]] = []
    for pair in contexts:
        n_repeated, n_new = pair[0].n_repeated, len(pair[0].tokens) - pair[0].n_repeated
        is_worth_it = n_repeated and n_new <= max(n_repeated, MAX_CONTINUATION)
        (repeating if is_worth_it and pass_cost < torch.inf else whole).append(pair)
    rows = [
        Continuation(prefix, c.tokens[len(prefix) :], counted[len(prefix) :], c.is_conversation)
        for prefix, group in [((), whole), *_by_prefix(repeating, pass_cost)]
        for c, counted in group
    ]
    return sorted(rows, key=lambda row: (row.prefix, -len(row.tokens)))


def _by_prefix(
    contexts: list[tuple[Context, Tensor]], pass_cost: float
) -> Iterator[tuple[tuple[int, ...], list[tuple[Context, Tensor]]]]:
    prefix: list[int] = []
    group: list[tuple[Context, Tensor]] = []
    for context, counted in sorted(contexts, key=lambda pair: pair[0].tokens):
        own = context.tokens[: context.n_repeated]
        common = common_length([prefix, own])
        n_run_again = len(group) * (len(prefix) - common) + len(own) - common
        if group and n_run_again > pass_cost:
            yield tuple(prefix), group
            group = []
        prefix = prefix[:common] if group else own
        group.append((context, counted))
    yield tuple(prefix), group


def in_batches(
    rows: list[Continuation], max_tokens: int, max_attended: int
) -> Iterator[TokenBatch]:
    """`max_attended` also counts the prefix, once for each row."""
    for prefix, same_prefix in groupby(rows, key=lambda row: row.prefix):
        waiting = list(same_prefix)
        while waiting:
            length = len(waiting[0].tokens)
            size = max_tokens // length
            if prefix:
                size = min(size, max_attended // (len(prefix) + length))
            group, waiting = waiting[: max(1, size)], waiting[max(1, size) :]
            tokens = pad_sequence([torch.tensor(row.tokens) for row in group], batch_first=True)
            counted = pad_sequence([row.counted for row in group], batch_first=True)
            yield TokenBatch(prefix, tokens, counted, group)


def share_of(rows: list[Continuation], part: int, n_parts: int) -> list[Continuation]:
    """One of several consecutive parts with about as many tokens."""
    *starts, total = accumulate((len(row.tokens) for row in rows), initial=0)
    return [
        row for row, start in zip(rows, starts, strict=True) if start * n_parts // total == part
    ]
