"""What a feature means: where in a corpus it fires, and which tokens it promotes."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sae_lens import Transcoder
from torch import Tensor, nn

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.features.corpus import Corpus
from sae_lens_transcoders.models.parts import Model, device_of, name_of, readout_of
from sae_lens_transcoders.models.running import MlpInput, mlp_inputs, without_dropout
from sae_lens_transcoders.models.sites import Site, output_norm_after, site_of
from sae_lens_transcoders.ops.statistics import outliers, relative_to_context
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.codes import activations_of, checked_features, decoder_rows
from sae_lens_transcoders.replacement.hooks import by_layer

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
    model: Model,
    transcoders: Transcoder | Sequence[Transcoder],
    features: Iterable[int] | Mapping[int, Iterable[int]],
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
        transcoders: One, or several.
        features: Feature numbers; with several transcoders, a dict of them by layer.
        data: Anything that `evaluate` takes; so are `max_tokens` and `context_size`.
        n_contexts: How many of each feature's strongest contexts to keep. Equal ones count once.
        progress: Show a progress bar.
    """
    layers = by_layer(model, transcoders)
    if not isinstance(features, Mapping):
        if len(layers) != 1:
            raise ValueError("With several transcoders, give each feature's layer too.")
        features = {next(iter(layers)): features}
    if missing := set(features) - set(layers):
        raise ValueError(f"There is no transcoder for layer {min(missing)}, only {list(layers)}.")
    features = {n: checked_features(layers[n], some).tolist() for n, some in features.items()}
    if not (features and all(features.values())) or n_contexts < 0:
        raise ValueError("Give at least one feature, and a number of contexts from 0 up.")
    watches = [
        _Watch(site_of(model, layers[layer]), layers[layer], numbers, n_contexts)
        for layer, numbers in sorted(features.items())
    ]
    # A feature also fires on tokens that were kept out of its training.
    everywhere = {"seqpos_slice": None, "exclude_special_tokens": None}
    first = watches[0].transcoder
    corpus = Corpus(data, model, first, context_size, max_tokens, max(features), **everywhere)
    n_tokens = 0
    with without_dropout(model):
        for batch, forward in corpus.batches(2048, progress):
            inputs = mlp_inputs(forward, [watch.site for watch in watches], batch.tokens)
            for watch, seen in zip(watches, inputs, strict=True):
                watch.add(batch, seen)
            n_tokens += int(batch.counted.sum())
    if not n_tokens:
        raise ValueError(f"{corpus.source} has no tokens to read.")
    found = [one for watch in watches for one in watch.profiles(model, corpus.layout.tokenizer)]
    return Profiles(public_name(name_of(model)), public_name(corpus.source), n_tokens, found)


class _Watch:
    def __init__(
        self, site: Site, transcoder: Transcoder, features: Iterable[int], keep: int
    ) -> None:
        self.site, self.transcoder, self._keep = site, transcoder, keep
        self._features = checked_features(transcoder, features)
        self._n_tokens, self._n_fired = 0, torch.zeros(len(self._features), dtype=torch.long)
        self._largest = torch.zeros(len(self._features))
        self._best: list[dict[tuple[int, ...], list[float]]] = [{} for _ in self._features]

    def add(self, batch: TokenBatch, seen: MlpInput) -> None:
        x = seen.x[batch.counted]
        ratios = relative_to_context(seen.residual_norm, batch.counted)
        ordinary = ~outliers(ratios, self.site.mlp(x[None])[0]).cpu()
        values = (
            activations_of(self.transcoder, x, self._features).float().cpu() * ordinary[:, None]
        )
        self._n_tokens += int(ordinary.sum())
        self._n_fired += values.count_nonzero(0)
        self._largest = self._largest.maximum(values.amax(0))
        activations = values.new_zeros(*batch.tokens.shape, len(self._features))
        activations[batch.counted] = values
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

    def profiles(self, model: Model, tokenizer: Any) -> list[Profile]:
        def text(tokens: Iterable[int]) -> list[str]:
            return [tokenizer.decode([token]) for token in tokens]

        rows = decoder_rows(self.transcoder, self._features)
        effects = _logit_effects(model, rows, output_norm_after(model, self.site))
        effects = effects[:, : len(tokenizer)]  # the unembedding may have rows to spare
        return [
            Profile(
                self.site.layer,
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


def _logit_effects(model: Model, rows: Tensor, output_norm: nn.Module | None) -> Tensor:
    """(features, vocabulary), up to a positive factor for each."""
    norm, unembed = readout_of(model)
    weight = next(unembed.parameters())
    # The zero row measures the biases. The scale keeps the norm's epsilon out of it.
    inputs = torch.cat(
        [torch.zeros_like(rows[:1]), 10 * torch.nn.functional.normalize(rows, dim=1)]
    )
    inputs = inputs[None].to(device_of(unembed), weight.dtype)
    if output_norm is not None:
        inputs = output_norm(inputs).to(inputs)
    logits = unembed(norm(inputs))[0].float()
    return logits[1:] - logits[0]
