"""How well a transcoder stands in for its MLP, on a corpus that is streamed once."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sae_lens import Transcoder
from torch import Tensor, nn

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.features.corpus import Corpus
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.ops.statistics import OUTLIER_FACTOR, Reconstruction
from sae_lens_transcoders.ops.twins import has_twin
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders

DENSE_RATE = 0.1
"""A feature that fires on a larger share of the tokens is dense."""
MIN_TOKENS_FOR_DEAD, MIN_MEAN_FIRINGS = 10_000, 100
"""On less text than this, many rare features are silent without being dead."""
TOKENS_PER_READOUT = 128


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
    """The number of features that fired on no token."""
    dead_features: int | None
    """The same number, or None if there were too few tokens to call a silent feature dead."""
    dense_features: int
    """Fired on more than a tenth of the tokens."""
    twin_share: float
    """The share of features whose decoder row has a cosine above 0.99 with another's."""
    n_turn_starts: int
    """Tokens after which the assistant's turn starts, which is where a call is decided."""
    variance_explained_turn_starts: float | None
    """On those tokens alone, with each channel centred on its mean there."""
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
    model: nn.Module,
    transcoder: Transcoders,
    data: Data | Source,
    *,
    max_tokens: int | None = None,
    context_size: int | None = None,
    losses: bool = True,
    batch_tokens: int = 1024,
    outlier_factor: float = OUTLIER_FACTOR,
    progress: bool = False,
) -> Any:
    """Measure a transcoder on one source: an `Evaluation`, or for a set a dict of them by layer.

    First positions, BOS, padding, attention sinks and repeats of a conversation's start are left
    out of every figure, and keep the MLP's own output when the transcoder is spliced in.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`, or a set, whose layers are spliced in one at a time.
        data: A file, a hub data set, a `datasets` object, or a list of texts or of other rows.
        max_tokens: Stop at the end of the context that reaches this many. By default, read all.
        context_size: For text; by default the transcoder's own. Conversations stay whole.
        losses: Also measure loss and KL, which takes two more passes from the layer up.
        batch_tokens: Tokens in a pass of the model, which bounds the memory.
        outlier_factor: How many times the median norm makes an attention sink; `inf` keeps them.
        progress: Show a progress bar.
    """
    replacement = ReplacementModel(model, transcoder)
    adapter, layers = replacement.adapter, replacement.transcoders.layers
    replacement.transcoders.require_some()
    tallies = {layer: _Tally(replacement, layer, outlier_factor) for layer in layers}
    first, last_layer = replacement.transcoders[0], None if losses else layers[-1]
    stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def read(batch: TokenBatch, turn_starts: Tensor, reading: Reading) -> None:
        stand_in = tallies[layer := reading.state.layer].add(reading, batch, turn_starts)
        if losses:
            stand_ins[layer] = stand_in

    with adapter.exclusive_eval():
        corpus = Corpus(data, adapter, first, context_size, max_tokens, last_layer)
        for batch, forward in corpus.batches(batch_tokens, progress):
            starts = _turn_starts(batch, corpus.layout.template)
            with lower_blocks_once(adapter, layers[0]):
                with replacement.reading(layers, partial(read, batch, starts), stop=not losses):
                    hidden = adapter.hidden(forward)
                for layer in layers if losses else ():
                    tallies[layer].add_losses(batch, forward, hidden, *stand_ins.pop(layer))
    name = public_name(corpus.source)
    results = {layer: tally.result(name, corpus.left_out) for layer, tally in tallies.items()}
    return results[layers[0]] if isinstance(transcoder, Transcoder) else results


class _Tally:
    """The running sums for one layer."""

    def __init__(self, replacement: ReplacementModel, layer: int, outlier_factor: float) -> None:
        self._replacement, self._site = replacement, replacement.writing_site(layer)
        self._transcoder, self._outlier_factor = replacement.transcoders.at(layer), outlier_factor
        self._reconstruction, self._at_turn_starts = Reconstruction(), Reconstruction()
        self._firing_counts = torch.zeros(self._transcoder.cfg.d_sae, dtype=torch.long)
        self._loss_sums: dict[str, float] = defaultdict(float)
        self._n_predictions = self._n_outliers = 0

    def add(
        self, reading: Reading, batch: TokenBatch, turn_starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gives the mask of the tokens that count, and the transcoder's output for them."""
        counted = reading.without_sinks(batch.counted, self._outlier_factor)
        self._n_outliers += int(batch.counted.sum() - counted.sum())
        sources, y = [state.at(counted) for state in reading.sources], reading.y[counted]
        prediction = self._replacement.reconstruction(sources).to(y.device)
        self._firing_counts += sum(code.firing_counts().cpu() for _, code in sources[-1].chunks())
        self._reconstruction.add(y, prediction)
        self._at_turn_starts.add(y[turn_starts[counted]], prediction[turn_starts[counted]])
        return counted, prediction

    def add_losses(
        self,
        batch: TokenBatch,
        forward: Callable[[], Tensor],
        clean: Tensor,
        counted: Tensor,
        prediction: Tensor,
    ) -> None:
        """`clean` is the model's own last hidden state. Logits exist for a few tokens at a time."""
        model = self._replacement.adapter

        def hidden_with(output: Tensor) -> Tensor:
            replace = self._site, lambda _, y: y.index_put((counted.to(y.device),), output.to(y))
            with self._replacement.running([replace]):
                return model.hidden(forward)

        changed = {"spliced": hidden_with(prediction), "ablated": hidden_with(torch.zeros(()))}
        # BOS and padding are not targets either.
        places = (counted[:, :-1] & batch.counted[:, 1:]).nonzero()
        self._n_predictions += len(places)
        sums = self._loss_sums
        for part in places.split(TOKENS_PER_READOUT) if len(places) else ():
            rows, positions = part.T
            p = model.readout(clean[None, rows, positions])[0].float().log_softmax(-1)
            targets = batch.tokens[rows, positions + 1].to(p.device)
            sums["loss_clean"] += float(F.nll_loss(p, targets, reduction="sum"))
            for name, hidden in changed.items():
                q = model.readout(hidden[None, rows, positions])[0].float().log_softmax(-1)
                sums[f"loss_{name}"] += float(F.nll_loss(q, targets, reduction="sum"))
                sums[f"kl_{name}"] += float(F.kl_div(q, p, log_target=True, reduction="sum"))

    def result(self, name: str, left_out: Counter[str]) -> Evaluation:
        n_tokens, counts = self._reconstruction.n_tokens, self._firing_counts
        if n_tokens < 2:
            raise ValueError(f"{name} has {n_tokens} tokens to evaluate on, and needs at least 2.")
        if not math.isfinite(self._reconstruction.variance_explained):
            raise ValueError(f"On {name}, y or the transcoder's output is constant or not finite.")
        predictions, n_silent = self._n_predictions, int((counts == 0).sum())
        tells_dead = n_tokens >= MIN_TOKENS_FOR_DEAD and counts.double().mean() >= MIN_MEAN_FIRINGS
        at_starts = self._at_turn_starts.variance_explained
        return Evaluation(
            data=name,
            n_tokens=n_tokens,
            tokens_left_out=dict(left_out + Counter(outlier=self._n_outliers)),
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
