"""Cards as the feature files that Neuronpedia's and circuit-tracer's graph viewers read."""

import gzip
import json
import struct
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from sae_lens_transcoders.features.cards import Card, Excerpt

_N_LINEAR_BINS = 20


def feature_id(layer: int, feature: int) -> int:
    """Cantor's pairing, by which a graph's node names its feature file."""
    return (layer + feature) * (layer + feature + 1) // 2 + feature


def write_files(folder: Path, model: str, cards: Iterable[Card]) -> None:
    for card in cards:
        (folder / f"{feature_id(card.layer, card.feature)}.json").write_bytes(_record(model, card))


def write_packed(folder: Path, model: str, cards: Iterable[Card]) -> None:
    """All features, in one file a layer. A record is its length in four bytes, and then gzip."""
    listing = {}
    for layer, own in groupby(cards, key=lambda card: card.layer):
        name, offsets = f"layer_{layer}.bin", [0]
        with (folder / name).open("wb") as file:
            for card in own:
                packed = gzip.compress(_record(model, card), compresslevel=5, mtime=0)
                offsets.append(offsets[-1] + file.write(struct.pack("<I", len(packed)) + packed))
        listing[layer] = {"filename": name, "offsets": offsets}
    (folder / "index.json.gz").write_bytes(gzip.compress(json.dumps(listing).encode()))


def _record(model: str, card: Card) -> bytes:
    groups = {"Top activations": card.contexts, "Weaker samples": card.samples}
    record = {
        "transcoder_id": model,
        "index": feature_id(card.layer, card.feature),
        "examples_quantiles": [
            {"quantile_name": name, "examples": list(map(_example, excerpts))}
            for name, excerpts in groups.items()
            if excerpts
        ],
        "top_logits": card.promotes,
        "bottom_logits": card.suppresses,
        "act_min": 0.0,
        "act_max": card.max_activation,
        "activation_frequency": card.firing_rate,
    }
    return json.dumps(record | _distribution(card), separators=(",", ":")).encode()


def _example(excerpt: Excerpt) -> dict[str, Any]:
    return {
        "tokens": excerpt.tokens,
        "tokens_acts_list": [value and float(f"{value:.4g}") for value in excerpt.activations],
        "train_token_ind": excerpt.peak,
        "is_repeated_datapoint": False,
    }


def _distribution(card: Card) -> dict[str, list[float]]:
    """The viewers want even bins and percentiles, which are interpolated within our bins."""
    if not card.histogram:
        return {"histogram": [], "quantile_values": []}
    edges, below = np.minimum(card.bin_edges, card.max_activation), np.cumsum([0, *card.histogram])
    even_edges = np.linspace(0, card.max_activation, _N_LINEAR_BINS + 1)
    quantiles = np.interp(below[-1] * np.arange(1, 101) / 100, below, edges)
    counts = np.diff(np.interp(even_edges, edges, below))
    return {"histogram": counts.round(2).tolist(), "quantile_values": quantiles.round(5).tolist()}
