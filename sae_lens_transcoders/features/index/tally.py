"""All that the index keeps of one layer's features, in memory of a fixed size.

A batch arrives as its firings: the non-zero entries of the sparse code. They are counted, and then
offered to three leaderboards. Once those have filled, few firings get past the first comparison.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.features.index.histogram import Histograms, bin_of
from sae_lens_transcoders.features.index.leaderboard import Fields, Leaderboard

TOKENS_BEFORE, TOKENS_AFTER = 20, 6
WINDOW = TOKENS_BEFORE + 1 + TOKENS_AFTER
REPEAT_LENGTH = 10
"""Two contexts are repeats if they agree in this many tokens, up to the one that fires."""
N_SAMPLES, N_PEAK_TOKENS = 8, 6
_PRIME = 2**31 - 1
_HASH_FACTORS = torch.tensor([pow(48_271, 7 + i, _PRIME) for i in range(REPEAT_LENGTH)])


class Places(NamedTuple):
    """What the index needs to know of each token of a batch. All are (batch, position)."""

    tokens: Tensor
    keys: Tensor
    """A hash of the `REPEAT_LENGTH` tokens that end here."""
    passages: Tensor
    positions: Tensor
    """In the whole context, its shared prefix included."""

    @classmethod
    def of(cls, batch: TokenBatch, first_passage: int) -> Places:
        (n_rows, length), n_before = batch.tokens.shape, REPEAT_LENGTH - 1
        before = torch.tensor(([-1] * n_before + list(batch.prefix[-n_before:]))[-n_before:])
        runs = torch.cat([before.expand(n_rows, -1), batch.tokens], 1).unfold(1, REPEAT_LENGTH, 1)
        return cls(
            batch.tokens,
            (runs * _HASH_FACTORS).sum(2) % _PRIME,
            first_passage + torch.arange(n_rows)[:, None].expand(-1, length),
            len(batch.prefix) + torch.arange(length).expand(n_rows, -1),
        )


class Tally:
    """`contexts` holds each feature's strongest peaks, of which a passage gives at most one.

    `samples` holds one random firing from each of its highest bins of the histogram. A bin owns the
    place at its number modulo `N_SAMPLES`, and takes it from any lower bin.
    """

    def __init__(self, n_features: int, n_contexts: int, n_sources: int, device: torch.device):
        self.n_features, self.device = n_features, device
        self.n_tokens = [0] * n_sources
        self.firings = torch.zeros(n_features, n_sources, dtype=torch.long, device=device)
        self.histograms = Histograms(n_features, device)
        number = torch.zeros((), dtype=torch.int32, device=device)
        peak = {"key": number, "activation": number.float()}
        # A window is relative to the activation, so 16 bits are enough at any scale.
        window = number.new_zeros(WINDOW, dtype=torch.float16)
        example = peak | {"passage": number.long(), "position": number, "window": window}
        self.contexts = Leaderboard(n_features, n_contexts, example)
        self.samples = Leaderboard(n_features * N_SAMPLES, 1, example)
        self.peak_tokens = Leaderboard(n_features, N_PEAK_TOKENS, peak)

    def add(self, code: Tensor, counted: Tensor, places: Places, source: int) -> set[int]:
        """Take the sparse COO code of the `counted` tokens. Gives the passages now referred to."""
        self.n_tokens[source] += len(code)
        found = _Firings(code.to(self.device), counted, places)
        self.firings[:, source] += found.features.bincount(minlength=self.n_features)
        positive = (found.activations > 0).nonzero()[:, 0]
        features, activations = found.features[positive], found.activations[positive]
        self.histograms.add(features, bin_of(activations), torch.ones_like(features))
        self.offer_tokens(features, activations, found.at("tokens", positive))
        used = set[int]()
        for kind, some in (("contexts", found.peaks(positive)), ("samples", positive)):
            entries = found.features[some], found.activations[some], found.at("keys", some)
            winners = self.offer(kind, *entries, partial(found.describe, some))
            used.update(found.at("passages", some[winners]).unique().tolist())
        return used

    def offer_tokens(self, features: Tensor, activations: Tensor, tokens: Tensor) -> None:
        self.peak_tokens.offer(
            features,
            activations,
            tokens,
            lambda i: {"key": tokens[i], "activation": activations[i]},
        )

    def offer(
        self,
        kind: str,
        features: Tensor,
        activations: Tensor,
        keys: Tensor,
        describe: Callable[[Tensor], Fields],
    ) -> Tensor:
        """To the "contexts" or the "samples", as in `Leaderboard.offer`."""
        if kind == "contexts":
            return self.contexts.offer(features, activations, keys, describe)
        bins, lots = bin_of(activations), keys * (features + 1) % _PRIME / _PRIME / 2
        return self.samples.offer(
            features * N_SAMPLES + bins % N_SAMPLES, bins + lots, keys, describe
        )


class _Firings:
    """A batch's non-zero activations, in the order of feature, row and position."""

    def __init__(self, code: Tensor, counted: Tensor, places: Places) -> None:
        tokens, features = code.indices()
        self.features, order = features.sort(stable=True)
        self.activations = code.values()[order].float()
        if not self.activations.isfinite().all():
            raise ValueError("A feature's activation is not finite. Try the model in float32.")
        (n_rows, length), device = counted.shape, code.device
        self._tokens = counted.flatten().nonzero()[:, 0].to(device)[tokens[order]]
        self._places = {name: one.flatten().to(device) for name, one in places._asdict().items()}
        self._runs = self.features * n_rows + self._tokens // length
        # Runs are spaced so that no window reaches from one into another.
        self._addresses = self._runs * (length + WINDOW) + self._tokens % length

    def at(self, name: str, some: Tensor) -> Tensor:
        return self._places[name][self._tokens[some]]

    def peaks(self, some: Tensor) -> Tensor:
        """Of these firings, each feature's first largest in each row."""
        runs, activations = self._runs[some], self.activations[some]
        runs = runs.unique_consecutive(return_inverse=True)[1]
        largest = torch.zeros_like(activations).scatter_reduce_(0, runs, activations, "amax")
        is_largest = activations == largest[runs]
        return some[is_largest][F.pad(runs[is_largest] + 1, (1, 0)).diff() != 0]

    def describe(self, offered: Tensor, winners: Tensor) -> Fields:
        some, addresses = offered[winners], self._addresses
        offsets = torch.arange(-TOKENS_BEFORE, TOKENS_AFTER + 1, device=some.device)
        wanted = addresses[some, None] + offsets
        nearest = torch.searchsorted(addresses, wanted).clamp_max_(len(addresses) - 1)
        window = self.activations[nearest] * (addresses[nearest] == wanted)
        limit = torch.finfo(torch.float16).max
        return {
            "key": self.at("keys", some),
            "activation": self.activations[some],
            "passage": self.at("passages", some),
            "position": self.at("positions", some),
            "window": (window / self.activations[some, None]).clamp(-limit, limit),
        }
