"""One pass over a source, in batches laid out as a transcoder's own training text was."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from sae_lens import Transcoder
from torch import Tensor
from tqdm.auto import tqdm

from sae_lens_transcoders.data.contexts import (
    Context,
    ContextStream,
    Layout,
    TokenBatch,
    in_batches,
)
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.models.loading import tokenizer_of
from sae_lens_transcoders.models.parts import Model
from sae_lens_transcoders.models.running import max_positions


class Corpus:
    def __init__(
        self,
        data: Data | Source,
        model: Model,
        transcoder: Transcoder,
        context_size: int | None,
        max_tokens: int | None,
    ) -> None:
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be positive, not {max_tokens}.")
        self.source, self._max_tokens = (
            data if isinstance(data, Source) else Source(data),
            max_tokens,
        )
        self.left_out: Counter[str] = Counter()
        settings, limit = transcoder.cfg.metadata.to_dict(), max_positions(model)
        if context_size is None:
            context_size = min(settings.get("context_size") or 128, limit)
        settings["context_size"] = context_size
        self.layout = Layout.from_settings(settings, tokenizer_of(model), limit)

    def batches(self, batch_tokens: int, progress: bool) -> Iterator[TokenBatch]:
        contexts, title = self._contexts(), f"Reading {self.source}"
        with tqdm(desc=title, total=self._max_tokens, unit="token", disable=not progress) as bar:
            while some := list(islice(contexts, 64)):
                for batch in in_batches(some, batch_tokens):
                    yield batch
                    bar.update(int(batch.counted.sum()))

    def _contexts(self) -> Iterator[tuple[Context, Tensor]]:
        n_tokens = 0
        for context in ContextStream(self.source, self.layout):
            counted = self.layout.counted(context, self.left_out)
            if counted.any():
                yield context, counted
            n_tokens += int(counted.sum())
            if self._max_tokens is not None and n_tokens >= self._max_tokens:
                return
