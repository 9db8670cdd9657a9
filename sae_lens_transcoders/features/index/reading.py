"""Open an index, and read cards from it. Opening reads only the table's footer."""

import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from sae_lens_transcoders.features.cards import Card, Excerpt, Profiles
from sae_lens_transcoders.features.index.columns import tensor
from sae_lens_transcoders.features.index.histogram import bin_edges
from sae_lens_transcoders.features.index.passages import Passages
from sae_lens_transcoders.features.index.table import FILE, FeatureTable
from sae_lens_transcoders.features.index.tally import TOKENS_BEFORE
from sae_lens_transcoders.transcoders.fingerprint import fingerprint
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet


class StoredIndex:
    """`index[layer, feature]` is a card, and iterating gives them all."""

    card_type: type[Card] = Card

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not (self.folder / FILE).is_file():
            raise FileNotFoundError(f"{folder} holds no index: there is no {FILE} in it.")
        self.table = FeatureTable(self.folder / FILE)
        self.manifest = self.table.manifest
        self.passages = Passages(self.folder, self.manifest.passage_files)
        self.model = str(self.manifest.model["model_name"])
        self.layers = [own.layer for own in self.manifest.layers]
        self.sources = {source.name: source.n_tokens for source in self.manifest.sources}
        self.is_complete = all(source.is_complete for source in self.manifest.sources)

    def __len__(self) -> int:
        return int(self.table.layer_starts[-1])

    def __getitem__(self, name: tuple[int, int]) -> Card:
        return self._cards_at(self.rows_of([name]))[0]

    def __iter__(self) -> Iterator[Card]:
        for _, part in self.table.parts(size=4):
            yield from self._cards_in(part)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)

    def __repr__(self) -> str:
        return (
            f"<FeatureIndex of {self.model}: {len(self):,} features in layers {self.layers}, "
            f"{sum(self.sources.values()):,} tokens{'' if self.is_complete else ' so far'}>"
        )

    def cards(self, features: Iterable[tuple[int, int]]) -> list[Card]:
        """For (layer, feature) pairs. Many at once are far faster than each alone."""
        return self._listed(self._cards_at(self.rows_of(features)))

    def profiles(self, cards: list[Card]) -> Profiles:
        return Profiles(self.model, ", ".join(self.sources), sum(self.sources.values()), cards)

    def max_activations(
        self, transcoders: TranscoderSet, layer: int, features: list[int]
    ) -> Tensor:
        """The units for `steer` and `set_features`."""
        self.manifest.require_transcoder(layer, fingerprint(transcoders, layer))
        rows = self.rows_of((layer, feature) for feature in features)
        largest = tensor(self.table.take(rows, ["max_activation"])["max_activation"])
        if not largest.all():
            silent = features[int(largest.argmin())]
            raise ValueError(
                f"Feature {layer}:{silent} never fired in the index, so it has no unit."
            )
        return largest

    def own_transcoders(self, transcoders: Transcoders, layers: list[int]) -> TranscoderSet:
        """Refuses any for these layers that the index was not made with."""
        own = TranscoderSet.of(transcoders)
        for layer in layers:
            self.manifest.require_transcoder(layer, fingerprint(own, layer))
        return own

    def rows_of(self, features: Iterable[tuple[int, int]]) -> np.ndarray:
        rows = []
        for name in features:
            name = (name.layer, name.feature) if isinstance(name, Card) else name
            if not isinstance(name, tuple | list) or len(name) != 2:
                raise ValueError(f"Name a feature as (layer, number), not {name!r:.60}.")
            own, number = self.manifest.layer(name[0]), operator.index(name[1])
            if not 0 <= number < own.n_features:
                raise ValueError(f"The features are 0 to {own.n_features - 1}, not {number}.")
            rows.append(self.rows_in(own.layer).start + number)
        return np.array(rows, np.int64)

    def rows_in(self, layer: int) -> slice:
        place = self.manifest.layers.index(self.manifest.layer(layer))
        return slice(*self.table.layer_starts[place : place + 2].tolist())

    def _listed(self, found: list[Card]) -> list[Card]:
        """`report` overrides this and `card_type`, for results that show themselves."""
        return found

    def _cards_at(self, rows: np.ndarray) -> list[Card]:
        return self._cards_in(self.table.take(rows)) if len(rows) else []

    def _cards_in(self, table: pa.Table) -> list[Card]:
        rows = table.to_pylist()
        for row in rows:
            weakest = min((one["activation"] for one in row["contexts"]), default=0)
            keys = {one["key"] for one in row["contexts"]}
            row["samples"] = [
                one
                for one in row["samples"]
                if one["activation"] < weakest and one["key"] not in keys
            ]
        examples = [one for row in rows for one in (*row["contexts"], *row["samples"])]
        places = np.array([(one["passage"], one["position"]) for one in examples]).reshape(-1, 2)
        for one, (tokens, peak, source, span) in zip(
            examples, self.passages.excerpts(places), strict=True
        ):
            activations = one["window"][TOKENS_BEFORE - peak :][: len(tokens)]
            one["excerpt"] = Excerpt(tokens, activations, peak, source, span)
        return list(map(self._card, rows))

    def _card(self, row: dict[str, Any]) -> Card:
        same = (
            "layer",
            "feature",
            "label",
            "firing_rate",
            "max_activation",
            "promotes",
            "suppresses",
        )
        return self.card_type(
            **{name: row[name] for name in same},
            firing_rates=dict(zip(self.sources, row["firing_rates"], strict=True)),
            histogram=row["histogram"] if row["contexts"] else [],
            bin_edges=bin_edges(row["top_bin"]) if row["contexts"] else [],
            contexts=[one["excerpt"] for one in row["contexts"]],
            samples=[one["excerpt"] for one in row["samples"]],
            peak_tokens=[(one["token"], one["activation"]) for one in row["peak_tokens"]],
        )
