"""Compare a model's next-token predictions with those that it makes after some change."""

from collections import defaultdict
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.models.adapter import ModelAdapter

TOKENS_PER_READOUT = 128


class Predictions:
    """Running means of `loss_clean`, and of each change's `loss_`, `kl_` and `agreement_`."""

    def __init__(self, model: ModelAdapter) -> None:
        self._model, self.n_tokens = model, 0
        self._sums: dict[str, float] = defaultdict(float)

    def add(
        self, batch: TokenBatch, counted: Tensor, clean: Tensor, changed: Mapping[str, Tensor]
    ) -> None:
        """From last hidden states (batch, position, d_model), a few tokens' logits at a time."""
        # BOS and padding are not targets either.
        places, sums = (counted[:, :-1] & batch.counted[:, 1:]).nonzero(), self._sums
        self.n_tokens += len(places)
        for part in places.split(TOKENS_PER_READOUT) if len(places) else ():
            rows, positions = part.T
            p = log_probabilities(self._model, clean[rows, positions])
            targets = batch.tokens[rows, positions + 1].to(p.device)
            sums["loss_clean"] += float(F.nll_loss(p, targets, reduction="sum"))
            for name, hidden in changed.items():
                q = log_probabilities(self._model, hidden[rows, positions])
                sums[f"loss_{name}"] += float(F.nll_loss(q, targets, reduction="sum"))
                sums[f"kl_{name}"] += float(F.kl_div(q, p, log_target=True, reduction="sum"))
                sums[f"agreement_{name}"] += int((q.argmax(1) == p.argmax(1)).sum())

    def mean(self, name: str) -> float | None:
        return self._sums[name] / self.n_tokens if self.n_tokens else None


def log_probabilities(model: ModelAdapter, hidden: Tensor) -> Tensor:
    """(tokens, vocabulary)"""
    return model.readout(hidden[None])[0].float().log_softmax(-1)
