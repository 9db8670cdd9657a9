"""Endless supplies of MLP inputs: from a corpus through the model, or from an activation cache."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import datasets
import torch
from torch import Tensor

from sae_lens_transcoders.data.contexts import Context, ContextStream, Layout
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.models.hook_names import bridge_hooks, layer_named
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
from sae_lens_transcoders.training.model_pass import Tokens

MAX_REPEATED_TOKENS = 2**20
"""The most repeated-prefix tokens to queue for the model at once. They do not count towards the
buffer, and most of an agent log's tokens are such repeats."""


class Feed:
    def __init__(self) -> None:
        self.repeats = self.rows_left_out = self._tokens_in_pass = 0
        self.left_out: Counter[str] = Counter()
        self.found: dict[str, Any] | None = None
        """The census of what the first pass over the corpus has read so far."""

    def read(self, n_tokens: int) -> list[Tokens]:
        """At least `n_tokens`, in whole contexts."""
        raise NotImplementedError

    def _start_again(self, name: object) -> None:
        if not self._tokens_in_pass:
            reason = (
                f": all {n} of its rows repeat held-out prompts"
                if (n := self.rows_left_out)
                else ""
            )
            if self.found and (n := self.found["totals"].get("skipped")):
                reason += f": {n} of its rows were skipped as bad"
            raise ValueError(f"{name} has no tokens to train on{reason}.")
        self.repeats, self._tokens_in_pass = self.repeats + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "repeats": self.repeats,
            "rows_left_out": self.rows_left_out,
            "tokens_in_pass": self._tokens_in_pass,
            "left_out": dict(self.left_out),
            "found": self.found,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.repeats, self.rows_left_out = state["repeats"], state["rows_left_out"]
        self._tokens_in_pass, self.left_out = state["tokens_in_pass"], Counter(state["left_out"])
        self.found = state.get("found")


class CorpusFeed(Feed):
    def __init__(
        self,
        source: Source,
        layout: Layout,
        held_out: HeldOutPrompts | None,
        run: Callable[[list[tuple[Context, Tensor]]], list[Tokens]],
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__()
        self._ranks = ranks
        self._source, self._layout, self._held_out, self._run = source, layout, held_out, run
        self._stream = ContextStream(source, layout, held_out)

    def read(self, n_tokens: int) -> list[Tokens]:
        parts = []
        while n_tokens > 0:
            stream, n_rows_before = self._stream, self._stream.rows_read
            contexts = self._ranks.on_all(partial(self._contexts, n_tokens))
            n_tokens -= sum(int(counted.sum()) for _, counted in contexts)
            # The next call will need about as many rows as this one did.
            n_rows = math.ceil(1.25 * (stream.rows_read - n_rows_before))
            with self._stream.rows.in_background(n_rows, self._ranks):
                parts += self._run(contexts)
        return parts

    def _contexts(self, n_tokens: int) -> list[tuple[Context, Tensor]]:
        contexts, n_repeated = [], 0
        while n_tokens > 0 and n_repeated < MAX_REPEATED_TOKENS:
            context = next(self._stream, None)
            self.rows_left_out = max(self.rows_left_out, self._stream.rows_left_out)
            if not self.repeats:
                self.found = self._stream.census.to_dict()
            if context is None:
                self._start_again(self._source)
                self._stream = ContextStream(self._source, self._layout, self._held_out)
                continue
            counted = self._layout.counted(context, self.left_out)
            if n_counted := int(counted.sum()):
                contexts.append((context, counted))
                self._tokens_in_pass += n_counted
                n_tokens -= n_counted
                n_repeated += context.n_repeated
        return contexts

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stream": self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream.load_state_dict(state["stream"])


class CacheFeed(Feed):
    """Reads what SAELens's `CacheActivationsRunner` wrote at an MLP's input."""

    def __init__(
        self, path: str, layout: Layout, layers: Sequence[int], d_model: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._path, self._layout, self._dtype = path, layout, dtype
        self._rows = datasets.load_from_disk(path).with_format("numpy")
        self._columns = [self._column(layer, d_model) for layer in layers]
        self._next_row = 0

    def _column(self, layer: int, d_model: int) -> str:
        names = self._rows.column_names
        name = next((name for name in names if layer_named(name) == layer), None)
        if name is None:
            raise ValueError(
                f"{self._path} holds {names}, not the MLP input of layer {layer}. "
                f"Cache it with hook_name={bridge_hooks(layer)[0]!r}."
            )
        if (width := self._rows.features[name].shape[-1]) != d_model:
            raise ValueError(f"{self._path} has width {width}, but the model has width {d_model}.")
        return name

    def read(self, n_tokens: int) -> list[Tokens]:
        parts = []
        while n_tokens > 0:
            if self._next_row == len(self._rows):
                self._start_again(self._path)
                self._next_row = 0
            row = self._rows[self._next_row]
            self._next_row += 1
            x = torch.stack([torch.tensor(row[name]) for name in self._columns], dim=1)
            ids = row["token_ids"].tolist() if "token_ids" in row else [-1] * len(x)
            x = x[self._layout.counted(Context(ids), self.left_out)].to(self._dtype)
            # A cache has no residual stream, so its attention sinks show in y alone.
            parts.append(Tokens(x, torch.ones(x.shape[:2])))
            self._tokens_in_pass += len(x)
            n_tokens -= len(x)
        return parts

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"next_row": self._next_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._next_row = state["next_row"]
