"""The replacement model: all transcoders spliced in at once, so that their errors compound."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.data.batches import Continuation, TokenBatch, in_batches
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.turns import call_token
from sae_lens_transcoders.evaluation.predictions import Predictions, log_probabilities
from sae_lens_transcoders.evaluation.tokens import NonSinks, turn_starts
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.model import ReplacementModel


@dataclass(frozen=True)
class WholeModelEvaluation:
    """Losses are in nats a token. A figure is None if it was skipped, or had nothing to measure."""

    n_predictions: int = 0
    loss_clean: float | None = None
    loss_spliced: float | None = None
    kl_spliced: float | None = None
    """KL(clean || spliced) of the next-token distribution."""
    top_token_agreement: float | None = None
    n_turns: int = 0
    """Of the assistant. At each, a model calls a tool if its top token is the call token."""
    call_rate_clean: float | None = None
    call_rate_spliced: float | None = None
    call_agreement: float | None = None
    """The share of turns at which both call, or neither does."""
    n_graphs: int = 0
    replacement_score: float | None = None
    """The mean of the graphs' `scores`, like `completeness_score`."""
    completeness_score: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class WholeModelTally:
    """Runs contexts whole, since a start that repeats an earlier one must be spliced too."""

    def __init__(
        self, replacement: ReplacementModel, template: ChatTemplate, outlier_factor: float
    ) -> None:
        self._replacement, self._template, self._factor = replacement, template, outlier_factor
        self._predictions = Predictions(replacement.adapter)
        self._calls = torch.zeros(2, 0, dtype=torch.bool)

    @cached_property
    def _call_token(self) -> int | None:
        with suppress(ValueError):  # a model need not have a form for a call
            return call_token(self._template)
        return None

    def add(self, batch: TokenBatch) -> None:
        """It must have no prefix."""
        clean, replaced = self._clean(batch)
        spliced = self._spliced(batch, replaced)
        counted = torch.stack([batch.counted, *replaced.values()]).all(0)
        self._predictions.add(batch, counted, clean, {"spliced": spliced})
        starts = turn_starts(batch, self._template) & batch.counted
        if starts.any() and self._call_token is not None:
            calls = [self._top_tokens(h[starts]) == self._call_token for h in (clean, spliced)]
            self._calls = torch.cat([self._calls, torch.stack(calls)], dim=1)

    def add_with_prefix(self, batch: TokenBatch, batch_tokens: int) -> None:
        model, lowest = self._replacement.adapter, self._replacement.transcoders.layers[0]
        for whole in in_batches([_whole(row) for row in batch.rows], batch_tokens, batch_tokens):
            with lower_blocks_once(model, lowest):
                self.add(whole)

    def result(self) -> WholeModelEvaluation:
        mean, (clean, spliced) = self._predictions.mean, self._calls
        return WholeModelEvaluation(
            n_predictions=self._predictions.n_tokens,
            loss_clean=mean("loss_clean"),
            loss_spliced=mean("loss_spliced"),
            kl_spliced=mean("kl_spliced"),
            top_token_agreement=mean("agreement_spliced"),
            n_turns=len(clean),
            call_rate_clean=_share(clean),
            call_rate_spliced=_share(spliced),
            call_agreement=_share(clean == spliced),
        )

    def _clean(self, batch: TokenBatch) -> tuple[Tensor, dict[int, Tensor]]:
        """The last hidden state, and by layer the tokens at which its MLP is to be replaced."""
        model, ordinary = self._replacement.adapter, batch.counted.clone()
        for number, row in enumerate(batch.rows):
            if row.is_conversation:  # whose tokens do not count while they repeat an earlier one's
                ordinary[number, 1 : int(row.counted.int().argmax())] = True
        layers, replaced = self._replacement.transcoders.layers, NonSinks(ordinary, self._factor)
        with self._replacement.reading(layers, replaced.add, stop=False):
            return model.hidden(partial(model.logits, batch.tokens)), replaced

    def _spliced(self, batch: TokenBatch, replaced: dict[int, Tensor]) -> Tensor:
        replacement, model = self._replacement, self._replacement.adapter

        def replace(layer: int, forward_pass: ForwardPass, y: Tensor) -> Tensor:
            sources = [
                state.at(replaced[layer]) for state in replacement.sources(forward_pass, layer)
            ]
            output = replacement.reconstruction(sources)
            return y.index_put((replaced[layer].to(y.device),), output.to(y))

        with replacement.running((replacement.site(n), partial(replace, n)) for n in replaced):
            return model.hidden(partial(model.logits, batch.tokens))

    def _top_tokens(self, hidden: Tensor) -> Tensor:
        return log_probabilities(self._replacement.adapter, hidden).argmax(1).cpu()


def _share(flags: Tensor) -> float | None:
    return float(flags.double().mean()) if len(flags) else None


def _whole(row: Continuation) -> Continuation:
    counted = F.pad(row.counted, (len(row.prefix), 0))
    return Continuation((), [*row.prefix, *row.tokens], counted, row.is_conversation)
