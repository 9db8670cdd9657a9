"""Add words to a tally's numbers: the tokens' texts, the logit lens and the label."""

from collections.abc import Mapping
from functools import partial

import pyarrow as pa
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.features.index.columns import array, columns_of, lists, tensor
from sae_lens_transcoders.features.index.labels import labels
from sae_lens_transcoders.features.index.passages import PassageTokens
from sae_lens_transcoders.features.index.table import FeatureTable
from sae_lens_transcoders.features.index.tally import Tally
from sae_lens_transcoders.features.logit_lens import N_TOKENS, logit_lens
from sae_lens_transcoders.ops.ranks import Ranks
from sae_lens_transcoders.replacement.model import ReplacementModel

_TEXTS = pa.list_(pa.string())
_LENS_TYPES = {"promotes": _TEXTS, "promotes_z": pa.list_(pa.float32()), "suppresses": _TEXTS}
_ROWS_AT_ONCE = 4096
_LATE = 0.8
"""From this share of the depth on, a label may name any promoted token that the corpus has."""


class Describer:
    def __init__(
        self,
        replacement: ReplacementModel,
        vocabulary: Vocabulary,
        features: Mapping[int, Tensor] | None,
    ) -> None:
        self._replacement, self._vocabulary, self._features = replacement, vocabulary, features
        self._lenses: dict[int, pa.Table] = {}

    def reuse(self, saved: FeatureTable) -> None:
        """Take the logit lens from an index, since it does not depend on the corpus."""
        whole = pa.concat_tables(part for _, part in saved.parts(list(_LENS_TYPES)))
        for own, start in zip(saved.manifest.layers, saved.layer_starts, strict=False):
            self._lenses[own.layer] = whole.slice(start, own.n_features)

    def compute_lens(self, layers: list[int], ranks: Ranks, progress: bool) -> None:
        """Unless the first rank has it. Each rank computes a share."""
        if ranks.all_gather_object(bool(self._lenses))[0]:
            return
        for layer in tqdm(layers, "Finding promoted tokens", unit="layer", disable=not progress):
            numbers = self._numbers(layer)
            share = numbers[ranks.share(len(numbers))]
            parts = ranks.on_all(partial(self._lens_parts, layer, share))
            by_rank = ranks.all_gather_object(parts)
            self._lenses[layer] = pa.concat_tables(part for own in by_rank for part in own)

    def table(self, layer: int, tally: Tally, rows: slice, tokens: PassageTokens) -> pa.Table:
        """Some rows of `features.parquet`."""
        columns, numbers = columns_of(tally, rows), self._numbers(layer)[rows].int()
        lens = self._lenses[layer][rows].combine_chunks()
        peaks = columns["peak_tokens"].flatten()
        named = [self._texts(tensor(peaks.field("token_id"))), *peaks.flatten()]
        structs = pa.StructArray.from_arrays(named, ["token", *peaks.type.names])
        columns["peak_tokens"] = pa.ListArray.from_arrays(columns["peak_tokens"].offsets, structs)

        best = {name: tally.contexts.fields[name][rows].cpu() for name in ("passage", "position")}
        is_taken = (tally.contexts.scores[rows] > -torch.inf).cpu()
        windows = tokens.windows(best["passage"].where(is_taken, -1), best["position"])
        is_late = layer >= _LATE * self._replacement.adapter.n_layers
        seen = tokens.counts.nonzero()[:, 0].tolist() if is_late else ()
        plausible = {self._vocabulary[token] for token in seen}
        promoted = lens["promotes"].to_pylist()
        return pa.table(
            {
                "layer": array(torch.full_like(numbers, layer)),
                "feature": array(numbers),
                "label": labels(windows, promoted, plausible, self._vocabulary, tokens.counts),
                **columns,
                **{name: lens[name].cast(kind) for name, kind in _LENS_TYPES.items()},
            }
        )

    def _lens_parts(self, layer: int, numbers: Tensor) -> list[pa.Table]:
        replacement, tables = self._replacement, []
        for part in numbers.split(_ROWS_AT_ONCE) if len(numbers) else ():
            promoted, z_scores, suppressed = logit_lens(replacement, layer, part)
            lengths = torch.full((len(part),), N_TOKENS)
            texts = [lists(lengths, self._texts(ids.flatten())) for ids in (promoted, suppressed)]
            tables.append(pa.table([texts[0], array(z_scores), texts[1]], list(_LENS_TYPES)))
        return tables

    def _numbers(self, layer: int) -> Tensor:
        W_dec = self._replacement.transcoders.at(layer).W_dec
        every = torch.arange(len(W_dec), device=W_dec.device)
        return every if self._features is None else self._features[layer]

    def _texts(self, ids: Tensor) -> pa.Array:
        distinct, places = ids.unique(return_inverse=True)
        texts = [self._vocabulary[token] for token in distinct.tolist()]
        return pa.array(texts, pa.string()).take(places.numpy())
