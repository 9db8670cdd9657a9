"""One pass over a source, in batches laid out as a transcoder's own training text was."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from sae_lens import Transcoder
from torch import Tensor
from tqdm.auto import tqdm

from sae_lens_transcoders.data.batches import Continuation, TokenBatch, continuations, in_batches
from sae_lens_transcoders.data.contexts import Context, ContextStream, Layout
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.prefix import PrefixCache

CONTEXTS_AT_ONCE = 64
"""That are sorted into batches together."""
Pass = tuple[TokenBatch, Callable[[], Tensor]]
"""A batch, with the function that runs the model on it."""


class Corpus:
    def __init__(
        self,
        data: Data | Source,
        model: ModelAdapter,
        transcoder: Transcoder,
        context_size: int | None,
        max_tokens: int | None,
        last_layer: int | None,
        **settings: Any,
    ) -> None:
        """`last_layer` is the block in which the caller stops each pass, if it does.

        `settings` override the layout in the transcoder's metadata.
        """
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be positive, not {max_tokens}.")
        self.source, self._max_tokens = Source.of(data), max_tokens
        self.left_out: Counter[str] = Counter()
        settings, limit = transcoder.cfg.metadata.to_dict() | settings, model.max_positions
        if context_size is None:
            context_size = min(settings.get("context_size") or 128, limit)
        settings["context_size"] = context_size
        self.layout = Layout.from_settings(settings, model.tokenizer, limit)
        self._prefixes = PrefixCache(model, last_layer)

    def batches(self, batch_tokens: int, progress: bool) -> Iterator[Pass]:
        contexts, title = self._up_to_max_tokens(), f"Reading {self.source}"
        with tqdm(desc=title, total=self._max_tokens, unit="token", disable=not progress) as bar:
            while some := list(islice(contexts, CONTEXTS_AT_ONCE)):
                for batch, forward in self.passes(self.continuations(some), batch_tokens):
                    yield batch, forward
                    bar.update(int(batch.counted.sum()))

    def continuations(self, contexts: list[tuple[Context, Tensor]]) -> list[Continuation]:
        return continuations(contexts, self._prefixes)

    def passes(self, rows: list[Continuation], batch_tokens: int) -> Iterator[Pass]:
        for batch in in_batches(rows, batch_tokens, self._prefixes.max_attended):
            yield batch, self._prefixes.forward(batch.prefix, batch.tokens, batch.mask)

    def contexts(self) -> Iterator[tuple[Context, Tensor]]:
        """All of them, each with the mask of its tokens that count."""
        for context in ContextStream(self.source, self.layout):
            if (counted := self.layout.counted(context, self.left_out)).any():
                yield context, counted

    def _up_to_max_tokens(self) -> Iterator[tuple[Context, Tensor]]:
        n_tokens = 0
        for context, counted in self.contexts():
            yield context, counted
            n_tokens += int(counted.sum())
            if self._max_tokens is not None and n_tokens >= self._max_tokens:
                return
