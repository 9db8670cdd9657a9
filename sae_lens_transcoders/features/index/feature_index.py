"""`index_features`, and the index that it gives."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.features.cards import Card
from sae_lens_transcoders.features.index import activity_search, neuronpedia, text_search
from sae_lens_transcoders.features.index.building import IndexBuilder
from sae_lens_transcoders.features.index.columns import tensor
from sae_lens_transcoders.features.index.reading import StoredIndex
from sae_lens_transcoders.files import require_empty, staged
from sae_lens_transcoders.ops.job import join_ranks
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.positions import Positions
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet

MAX_CONTEXTS, MAX_QUERY_LENGTH = 100, 1000
Layers = int | Iterable[int] | None


class FeatureIndex(StoredIndex):
    """Every feature's card. `index[layer, feature]` gives one, and the searches find them.

    A search gives up to `n` cards with a positive `score`, the best first, from the given `layers`
    or from all.
    """

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        return cls(folder)

    def search(self, word: str, n: int = 20, *, layers: Layers = None) -> list[Card]:
        """The features whose strongest contexts peak on or near a word or phrase, in any case."""
        _require_query(word.strip() if isinstance(word, str) else word)
        return self._best(text_search.scores_for_word(self, word), n, layers)

    def search_promoted(self, token: str, n: int = 20, *, layers: Layers = None) -> list[Card]:
        """The features that have this token among the eight that they promote most."""
        _require_query(token)
        return self._best(text_search.scores_for_promoted(self, token), n, layers)

    def search_examples(
        self,
        model: nn.Module,
        transcoders: Transcoders,
        examples: Sequence[Any],
        counter_examples: Sequence[Any] = (),
        n: int = 20,
        *,
        positions: Positions = "all",
        layers: Layers = None,
    ) -> list[Card]:
        """The features that peak higher on some texts or conversations than on others.

        With no counter-examples, a feature is discounted by its chance of firing in as much text
        of the corpus. `positions` are as for `steer`: "last" compares decisions.
        """
        if any(isinstance(some, str | dict) for some in (examples, counter_examples)) or not len(
            examples
        ):
            raise ValueError("Give the examples, and any counter-examples, as lists of prompts.")
        chosen = self._layers(layers)
        own = self.own_transcoders(transcoders, chosen)
        own, rates = TranscoderSet.of(map(own.at, chosen)), self._column("firing_rate")
        largest = self._column("max_activation")
        by_layer = {layer: largest[self.rows_in(layer)] for layer in chosen}
        (inside, length), (outside, _) = (
            activity_search.mean_peaks(model, own, some, positions, by_layer)
            for some in (examples, counter_examples)
        )
        scores = self._joined({layer: inside[layer] - outside[layer] for layer in chosen}).round(4)
        # A feature that the corpus never woke has no scale, and any firing would count in full.
        scores *= np.where(largest > 0, 1, 0.1)
        return self._best(
            scores if len(counter_examples) else scores * (1 - rates.numpy()) ** length, n
        )

    def search_direction(
        self, transcoders: Transcoders, direction: Any, n: int = 20, *, layers: Layers = None
    ) -> list[Card]:
        """The features that write along a tensor (d_model,) or a `Vector`, by cosine."""
        values = torch.as_tensor(getattr(direction, "direction", direction)).detach()
        return self._best(self._cosines(transcoders, values, layers), n)

    def neighbours(
        self,
        transcoders: Transcoders,
        layer: int,
        feature: int,
        n: int = 20,
        *,
        layers: Layers = None,
    ) -> list[Card]:
        """The other features whose decoder rows have the largest cosines with this one's."""
        (row,), own = self.rows_of([(layer, feature)]), self.own_transcoders(transcoders, [layer])
        direction = own.total_write(layer, slice(feature, feature + 1))[0].detach()
        scores = self._cosines(own, direction, layers)
        scores[row] = 0
        return self._best(scores, n)

    def most_frequent(self, n: int = 20, *, layers: Layers = None) -> list[Card]:
        return self._best(self._column("firing_rate").numpy(), n, layers)

    def export_neuronpedia(
        self,
        folder: str | Path,
        features: Iterable[tuple[int, int]] | None = None,
        *,
        progress: bool = False,
    ) -> Path:
        """Write a JSON file for each (layer, feature), or by default all features, packed."""
        cards = self if features is None else self.cards(features)
        write = neuronpedia.write_packed if features is None else neuronpedia.write_files
        with staged(folder := require_empty(folder)) as stage:
            write(stage, self.model, tqdm(cards, "Exporting", unit="feature", disable=not progress))
        return folder

    def _cosines(self, transcoders: Transcoders, direction: Tensor, layers: Layers) -> np.ndarray:
        chosen = self._layers(layers)
        if missing := sorted(set(chosen) - set(TranscoderSet.of(transcoders).layers)):
            raise ValueError(
                f"Give the transcoders of layers {missing} too, or search fewer `layers`."
            )
        own = self.own_transcoders(transcoders, chosen)
        return self._joined({n: activity_search.cosines(own, n, direction) for n in chosen})

    def _best(self, scores: np.ndarray, n: int, layers: Layers = None) -> list[Card]:
        if operator.index(n) < 0:
            raise ValueError(f"n must not be negative, and is {n}.")
        for layer in set(self.layers) - set(self._layers(layers)):
            scores[self.rows_in(layer)] = 0
        rows = (scores > 0).nonzero()[0]
        rows = rows[(-scores[rows]).argsort(kind="stable")[:n]]
        found = zip(self._cards_at(rows), scores[rows].tolist(), strict=True)
        return self._listed([replace(card, score=score) for card, score in found])

    def _layers(self, layers: Layers) -> list[int]:
        given = [layers] if isinstance(layers, Integral) else layers
        own = {self.manifest.layer(n).layer for n in (self.layers if given is None else given)}  # type: ignore[union-attr]
        return sorted(own)

    def _joined(self, by_layer: dict[int, Tensor]) -> np.ndarray:
        scores = np.zeros(len(self))
        for layer, own in by_layer.items():
            scores[self.rows_in(layer)] = own.numpy()
        return scores

    def _column(self, name: str) -> Tensor:
        return torch.cat([tensor(part[name]) for _, part in self.table.parts([name], size=256)])


def index_features(
    model: nn.Module,
    transcoders: Transcoders,
    data: Data | Source,
    folder: str | Path,
    *,
    n_contexts: int | None = None,
    max_tokens: int | None = None,
    context_size: int | None = None,
    progress: bool = False,
) -> FeatureIndex:
    """Read a corpus once, and store a card for every feature of every layer.

    If the folder has an index, this adds to it: the rest of a source that it has read in part, or
    a new source. Under `torchrun`, every rank must make the call, and all must see the folder.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoders: One, or a set.
        data: Anything that `evaluate` takes. `max_tokens` and `context_size` are as there too.
        folder: Where the index is stored.
        n_contexts: How many of each feature's strongest contexts to keep; by default 8.
        progress: Show progress bars.
    """
    replacement = ReplacementModel(model, transcoders)
    replacement.transcoders.require_some()
    require_n_contexts(n_contexts)
    builder = IndexBuilder(replacement, Path(folder).expanduser(), join_ranks("cpu"))
    builder.read(data, n_contexts, context_size, max_tokens, progress)
    return FeatureIndex(folder)


def require_n_contexts(n_contexts: int | None) -> None:
    if n_contexts is not None and not 1 <= operator.index(n_contexts) <= MAX_CONTEXTS:
        raise ValueError(
            f"An index keeps 1 to {MAX_CONTEXTS} contexts a feature, not {n_contexts}."
        )


def _require_query(text: object) -> None:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_QUERY_LENGTH:
        raise ValueError(
            f"Search for a text of 1 to {MAX_QUERY_LENGTH} characters, not {text!r:.40}."
        )
