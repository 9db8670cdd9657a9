"""How well one layer's transcoder stands in for its MLP, with all other MLPs left in place."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.evaluation.predictions import Predictions
from sae_lens_transcoders.ops.statistics import Reconstruction
from sae_lens_transcoders.ops.twins import has_twin
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel

DENSE_RATE = 0.1
"""A feature that fires on a larger share of the tokens is dense."""
MIN_TOKENS_FOR_DEAD, MIN_MEAN_FIRINGS = 10_000, 100
"""On less text than this, many rare features are silent without being dead."""
_LOSSES = "loss_clean", "loss_spliced", "loss_ablated", "kl_spliced", "kl_ablated"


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


class LayerTally:
    """The running sums for one layer."""

    def __init__(self, replacement: ReplacementModel, layer: int) -> None:
        self._replacement, self._site = replacement, replacement.writing_site(layer)
        self._transcoder = replacement.transcoders.at(layer)
        self._reconstruction, self._at_turn_starts = Reconstruction(), Reconstruction()
        self._firing_counts = torch.zeros(self._transcoder.cfg.d_sae, dtype=torch.long)
        self._predictions, self._n_outliers = Predictions(replacement.adapter), 0

    def add(
        self, reading: Reading, batch: TokenBatch, counted: Tensor, turn_starts: Tensor
    ) -> Tensor:
        """Gives the transcoder's output for the `counted` tokens: the batch's, less the sinks."""
        self._n_outliers += int(batch.counted.sum() - counted.sum())
        sources, y = [state.at(counted) for state in reading.sources], reading.y[counted]
        prediction = self._replacement.reconstruction(sources).to(y.device)
        self._firing_counts += sum(code.firing_counts().cpu() for _, code in sources[-1].chunks())
        self._reconstruction.add(y, prediction)
        self._at_turn_starts.add(y[turn_starts[counted]], prediction[turn_starts[counted]])
        return prediction

    def add_losses(
        self,
        batch: TokenBatch,
        forward: Callable[[], Tensor],
        clean: Tensor,
        counted: Tensor,
        prediction: Tensor,
    ) -> None:
        """`clean` is the model's own last hidden state."""
        model = self._replacement.adapter

        def hidden_with(output: Tensor) -> Tensor:
            replace = self._site, lambda _, y: y.index_put((counted.to(y.device),), output.to(y))
            with self._replacement.running([replace]):
                return model.hidden(forward)

        changed = {"spliced": hidden_with(prediction), "ablated": hidden_with(torch.zeros(()))}
        self._predictions.add(batch, counted, clean, changed)

    def result(self, name: str, left_out: Counter[str]) -> Evaluation:
        n_tokens, counts = self._reconstruction.n_tokens, self._firing_counts
        if n_tokens < 2:
            raise ValueError(f"{name} has {n_tokens} tokens to evaluate on, and needs at least 2.")
        if not math.isfinite(self._reconstruction.variance_explained):
            raise ValueError(f"On {name}, y or the transcoder's output is constant or not finite.")
        n_silent = int((counts == 0).sum())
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
            **{key: self._predictions.mean(key) for key in _LOSSES},
        )
