"""How well a transcoder stands in for its MLP, on a corpus that is streamed once."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.features.corpus import Corpus
from sae_lens_transcoders.models.parts import Model
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.models.running import (
    StopForward,
    hooked,
    watch_residual_norm,
    without_dropout,
)
from sae_lens_transcoders.models.sites import Site
from sae_lens_transcoders.ops.statistics import (
    OUTLIER_FACTOR,
    Reconstruction,
    outliers,
    relative_to_context,
)
from sae_lens_transcoders.ops.twins import has_twin
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.hooks import edit_mlp, free_site
from sae_lens_transcoders.transcoders.classes import run_in_chunks

DENSE_RATE = 0.1
"""A feature that fires on a larger share of the tokens is dense."""
MIN_TOKENS_FOR_DEAD, MIN_MEAN_FIRINGS = 10_000, 100
"""On less text than this, many rare features are silent without being dead."""

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Evaluation:
    """A transcoder's figures on one source. Losses are in nats a token, and None if skipped."""

    data: str
    n_tokens: int
    tokens_left_out: dict[str, int]
    """By reason: first position, BOS, padding, repeated, outlier."""
    variance_explained: float
    """With each channel of y centred on its own mean."""
    variance_explained_release: float
    """With y centred on one scalar mean, as on the release's card."""
    l0: float
    n_features: int
    silent_features: int
    """Fired on no token."""
    dead_features: int | None
    """The same, if there were enough tokens to tell."""
    dense_features: int
    """Fired on more than a tenth of the tokens."""
    twin_share: float
    """The share of features whose decoder row has a cosine above 0.99 with another's."""
    n_turn_starts: int
    """Tokens after which the assistant's turn starts, which is where a call is decided."""
    variance_explained_turn_starts: float | None
    """On those alone, with each channel centred on its mean there."""
    loss_clean: float | None = None
    loss_spliced: float | None = None
    loss_ablated: float | None = None
    """With the MLP's output set to zero."""
    kl_spliced: float | None = None
    """KL(clean || spliced) of the next-token distribution."""
    kl_ablated: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@torch.no_grad()
def evaluate(
    model: Model,
    transcoder: Transcoder,
    data: Data | Source,
    *,
    max_tokens: int | None = None,
    context_size: int | None = None,
    losses: bool = True,
    batch_tokens: int = 1024,
    outlier_factor: float = OUTLIER_FACTOR,
    progress: bool = False,
) -> Evaluation:
    """Measure any `sae_lens.Transcoder` on one source.

    First positions, BOS, padding, attention sinks and repeats of a conversation's start are left
    out of every figure, and keep the MLP's own output when the transcoder is spliced in.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: The transcoder to measure.
        data: A file, a hub data set, a `datasets` object, or a list of texts or of other rows.
        max_tokens: Stop at the end of the context that reaches this many. By default, read all.
        context_size: For text; by default the transcoder's own. Conversations stay whole.
        losses: Also measure loss and KL, which takes two more passes from the layer up.
        batch_tokens: Tokens in a pass of the model, which bounds the memory.
        outlier_factor: How many times the median norm makes an attention sink; `inf` keeps them.
        progress: Show a progress bar.
    """
    site = free_site(model, transcoder)
    corpus = Corpus(
        data, model, transcoder, context_size, max_tokens, None if losses else site.layer
    )
    tally = _Tally(model, transcoder, site, losses, outlier_factor, corpus)
    with without_dropout(model):
        for batch, forward in corpus.batches(batch_tokens, progress):
            with lower_blocks_once(model, site.layer):
                tally.add(batch, forward)
    return tally.result(public_name(corpus.source))


class _Tally:
    def __init__(
        self,
        model: Model,
        transcoder: Transcoder,
        site: Site,
        losses: bool,
        factor: float,
        corpus: Corpus,
    ) -> None:
        self.left_out, self._template = corpus.left_out, corpus.layout.template
        self._model, self._transcoder, self.site = model, transcoder, site
        self._losses, self._outlier_factor = losses, factor
        self._reconstruction, self._at_turn_starts = Reconstruction(), Reconstruction()
        self._firing_counts = torch.zeros(transcoder.cfg.d_sae, dtype=torch.long)
        self._loss_sums: dict[str, float] = defaultdict(float)
        self._n_predictions = 0

    def add(self, batch: TokenBatch, forward: Forward) -> None:
        x, y, residual_norm, logits = self._clean_pass(batch.tokens, forward)
        counted = batch.counted.to(y.device, copy=True)
        sinks = outliers(
            relative_to_context(residual_norm, counted), y[counted], self._outlier_factor
        )
        counted[counted.clone()] = ~sinks
        self.left_out["outlier"] += int(sinks.sum())
        outputs = []
        for output, code in run_in_chunks(self._transcoder, x[counted]):
            outputs.append(output.to(y.device))
            self._firing_counts += code.firing_counts().cpu()
        prediction = torch.cat(outputs)
        self._reconstruction.add(y[counted], prediction)
        starts = _turn_starts(batch, self._template).to(y.device)[counted]
        self._at_turn_starts.add(y[counted][starts], prediction[starts])
        if logits is not None:
            stand_ins = {"spliced": prediction.to(y), "ablated": y.new_zeros(())}
            outputs_by_name = {name: y.index_put((counted,), v) for name, v in stand_ins.items()}
            self._add_losses(batch, forward, counted.cpu(), logits, outputs_by_name)

    def _clean_pass(
        self, tokens: Tensor, forward: Forward
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        norms: list[Tensor] = []
        seen: list[Tensor] = []
        logits = None

        def record(x: Tensor, y: Tensor) -> Tensor:
            seen.extend([x, y])
            if not self._losses:
                raise StopForward
            return y

        hooks = hooked(self._model, edit_mlp(self.site, record))
        with watch_residual_norm(self.site, norms.append), hooks, suppress(StopForward):
            logits = forward(tokens)
        return seen[0], seen[1], norms[0], logits

    def _add_losses(
        self,
        batch: TokenBatch,
        forward: Forward,
        counted: Tensor,
        clean: Tensor,
        outputs: dict[str, Tensor],
    ) -> None:
        # BOS and padding are no more predicted than they predict.
        rows, positions = (counted[:, :-1] & batch.counted[:, 1:]).nonzero(as_tuple=True)
        self._n_predictions += len(rows)
        for name, output in outputs.items():
            with hooked(self._model, [(self.site.y_hook, lambda _, hook, y=output: y)]):
                logits = forward(batch.tokens)
            for row, position in zip(rows.split(128), positions.split(128), strict=True):
                targets = batch.tokens[row, position + 1].to(logits.device)
                p, q = (z[row, position].float().log_softmax(-1) for z in (clean, logits))
                sums = self._loss_sums
                sums["loss_clean"] += float(F.nll_loss(p, targets, reduction="sum")) / len(outputs)
                sums[f"loss_{name}"] += float(F.nll_loss(q, targets, reduction="sum"))
                sums[f"kl_{name}"] += float(F.kl_div(q, p, log_target=True, reduction="sum"))

    def result(self, name: str) -> Evaluation:
        n_tokens, counts = self._reconstruction.n_tokens, self._firing_counts
        if n_tokens < 2:
            raise ValueError(f"{name} has {n_tokens} tokens to evaluate on, and needs at least 2.")
        if not math.isfinite(self._reconstruction.variance_explained):
            raise ValueError(f"On {name}, y or the transcoder's output is constant or not finite.")
        predictions, n_silent = self._n_predictions, int((counts == 0).sum())
        tells_dead = n_tokens >= MIN_TOKENS_FOR_DEAD and counts.sum() >= MIN_MEAN_FIRINGS * len(
            counts
        )
        at_starts = self._at_turn_starts.variance_explained
        return Evaluation(
            data=name,
            n_tokens=n_tokens,
            tokens_left_out=dict(+self.left_out),
            variance_explained=self._reconstruction.variance_explained,
            variance_explained_release=self._reconstruction.variance_explained_release,
            l0=int(counts.sum()) / n_tokens,
            n_features=len(counts),
            silent_features=n_silent,
            dead_features=n_silent if tells_dead else None,
            dense_features=int((counts > DENSE_RATE * n_tokens).sum()),
            twin_share=float(has_twin(self._transcoder.W_dec).float().mean()),
            n_turn_starts=self._at_turn_starts.n_tokens,
            variance_explained_turn_starts=at_starts if math.isfinite(at_starts) else None,
            **{key: total / predictions for key, total in self._loss_sums.items() if predictions},
        )


def _turn_starts(batch: TokenBatch, template: ChatTemplate) -> Tensor:
    """(batch, position)"""
    starts = torch.zeros_like(batch.counted)
    for number, row in enumerate(batch.rows):
        places = template.turn_starts([*row.prefix, *row.tokens]) if row.is_conversation else []
        starts[number, [at - len(row.prefix) for at in places if at >= len(row.prefix)]] = True
    return starts
