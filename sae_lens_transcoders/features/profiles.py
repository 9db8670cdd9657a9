"""What a feature means: where in a corpus it fires, and which tokens it promotes."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.features.corpus import Corpus
from sae_lens_transcoders.models.adapter import ModelAdapter, device_of
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.replacement.sites import Site
from sae_lens_transcoders.transcoders.sets import FeatureNumbers, Transcoders

TOKENS_BEFORE, TOKENS_AFTER = 20, 6
N_TOKENS = 8


@dataclass(frozen=True)
class Excerpt:
    """The tokens around the place where a feature is strongest in one context."""

    tokens: list[str]
    activations: list[float]


@dataclass(frozen=True)
class Profile:
    layer: int
    feature: int
    firing_rate: float
    max_activation: float
    contexts: list[Excerpt]
    promotes: list[str]
    """The tokens whose logits its decoder row raises most, through the final norm alone."""
    suppresses: list[str]


@dataclass(frozen=True)
class Profiles:
    model: str
    data: str
    n_tokens: int
    """Read, before each layer's attention sinks are left out."""
    profiles: list[Profile]


@torch.no_grad()
def profile_features(
    model: nn.Module,
    transcoders: Transcoders,
    features: FeatureNumbers,
    data: Data,
    *,
    n_contexts: int = 8,
    max_tokens: int | None = None,
    context_size: int | None = None,
    progress: bool = False,
) -> Profiles:
    """Stream a corpus once, as far as the last layer needed, and describe the chosen features.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoders: One, or a set.
        features: Feature numbers; for a set, a dict of them by layer.
        data: Anything that `evaluate` takes. `max_tokens` and `context_size` are as there too.
        n_contexts: How many of each feature's strongest contexts to keep. Equal ones count once.
        progress: Show a progress bar.
    """
    replacement = ReplacementModel(model, transcoders)
    adapter, numbers = replacement.adapter, replacement.transcoders.features(features)
    if not (numbers and all(map(len, numbers.values()))) or n_contexts < 0:
        raise ValueError("Give at least one feature, and a number of contexts from 0 up.")
    tallies = {layer: _Tally(replacement, layer, own, n_contexts) for layer, own in numbers.items()}
    # A feature also fires on tokens that were kept out of its training.
    everywhere = {"seqpos_slice": None, "exclude_special_tokens": None}
    first, n_tokens = replacement.transcoders.at(min(numbers)), 0

    def read(batch: TokenBatch, reading: Reading) -> None:
        tallies[reading.state.layer].add(batch, reading)

    with adapter.exclusive_eval():
        corpus = Corpus(data, adapter, first, context_size, max_tokens, max(numbers), **everywhere)
        for batch, forward in corpus.batches(2048, progress):
            with replacement.reading(list(numbers), partial(read, batch)):
                forward()
            n_tokens += int(batch.counted.sum())
    if not n_tokens:
        raise ValueError(f"{corpus.source} has no tokens to read.")
    found = [one for tally in tallies.values() for one in tally.profiles(corpus.layout.tokenizer)]
    return Profiles(public_name(adapter.name), public_name(corpus.source), n_tokens, found)


class _Tally:
    """The firing counts and the strongest contexts so far, for some features of one layer."""

    def __init__(
        self, replacement: ReplacementModel, layer: int, features: Tensor, keep: int
    ) -> None:
        self._model, self._site = replacement.adapter, replacement.site(layer)
        self._rows = replacement.transcoders.decoder_rows(layer, features, layer)
        self._features, self._keep = features, keep
        self._n_tokens, self._n_fired = 0, torch.zeros(len(self._features), dtype=torch.long)
        self._largest = torch.zeros(len(self._features))
        self._best: list[dict[tuple[int, ...], list[float]]] = [{} for _ in self._features]

    def add(self, batch: TokenBatch, reading: Reading) -> None:
        counted = reading.without_sinks(batch.counted)
        activations = torch.zeros(*batch.tokens.shape, len(self._features))
        activations[counted] = reading.state.activations(counted, self._features).float().cpu()
        self._n_tokens += int(counted.sum())
        self._n_fired += activations.count_nonzero((0, 1))
        self._largest = self._largest.maximum(activations.amax((0, 1)))
        peaks, places = activations.max(1)
        for row, slot in (peaks > 0).nonzero().tolist():
            best, place = self._best[slot], int(places[row, slot])
            if len(best) == self._keep and all(
                max(kept) >= peaks[row, slot] for kept in best.values()
            ):
                continue
            end = min(place + TOKENS_AFTER, int(batch.counted[row].nonzero().max())) + 1
            window = slice(max(0, place - TOKENS_BEFORE), end)
            before = batch.prefix[max(0, len(batch.prefix) + place - TOKENS_BEFORE) :]
            key = (*before, *batch.tokens[row, window].tolist())
            found = [0.0] * len(before) + activations[row, window, slot].tolist()
            best[key] = max(found, best.get(key, found), key=max)
            self._best[slot] = dict(
                heapq.nlargest(self._keep, best.items(), key=lambda e: max(e[1]))
            )

    def profiles(self, tokenizer: Any) -> list[Profile]:
        def text(tokens: Iterable[int]) -> list[str]:
            return [tokenizer.decode([token]) for token in tokens]

        effects = _logit_effects(self._model, self._site, self._rows)
        effects = effects[:, : len(tokenizer)]  # the unembedding may have rows to spare
        return [
            Profile(
                self._site.layer,
                feature,
                int(self._n_fired[slot]) / max(1, self._n_tokens),
                float(self._largest[slot]),
                [
                    Excerpt(token_texts(tokenizer, list(tokens)), values)
                    for tokens, values in self._best[slot].items()
                ],
                text(effects[slot].topk(N_TOKENS).indices.tolist()),
                text(effects[slot].topk(N_TOKENS, largest=False).indices.tolist()),
            )
            for slot, feature in enumerate(self._features.tolist())
        ]


def _logit_effects(model: ModelAdapter, site: Site, rows: Tensor) -> Tensor:
    """(features, vocabulary), up to a positive factor for each."""
    norm, unembed = model.final_norm, model.unembedding
    weight = next(unembed.parameters())
    # The zero row measures the biases. The scale keeps the norm's epsilon out of it.
    inputs = torch.cat(
        [torch.zeros_like(rows[:1]), 10 * torch.nn.functional.normalize(rows, dim=1)]
    )
    inputs = inputs[None].to(device_of(unembed), weight.dtype)
    if site.block.output_norm is not None and site.write == site.block.y:
        inputs = site.block.output_norm(inputs).to(inputs)
    logits = unembed(norm(inputs))[0].float()
    return logits[1:] - logits[0]
