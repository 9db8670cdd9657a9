"""Read a corpus into an index, and save it now and then.

A saved index is also the checkpoint: a later run loads its tallies, and reads on. With several
ranks, each tallies a share of every round of contexts. At a save, the first takes in the others'.
"""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sae_lens_transcoders.data.batches import Continuation, share_of
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.features.corpus import CONTEXTS_AT_ONCE, Corpus
from sae_lens_transcoders.features.index import folder, passages
from sae_lens_transcoders.features.index.columns import columns_of, merge_columns
from sae_lens_transcoders.features.index.describing import Describer
from sae_lens_transcoders.features.index.manifest import Contexts, IndexedLayer, Manifest
from sae_lens_transcoders.features.index.table import (
    FILE,
    ROWS_PER_GROUP,
    FeatureTable,
    write_table,
)
from sae_lens_transcoders.features.index.tally import Places, Tally
from sae_lens_transcoders.models.identity import ModelIdentity
from sae_lens_transcoders.ops.ranks import ALONE, Ranks
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.transcoders.fingerprint import fingerprint

N_CONTEXTS, BATCH_TOKENS = 8, 1024
SECONDS_BETWEEN_SAVES = 120.0
"""Or twenty times what the last save took, if that is longer."""
_ROWS_AT_ONCE = 8 * ROWS_PER_GROUP
# A feature also fires on tokens that were kept out of its training.
_EVERYWHERE = {"seqpos_slice": None, "exclude_special_tokens": None}


class IndexBuilder:
    def __init__(
        self,
        replacement: ReplacementModel,
        path: Path,
        ranks: Ranks = ALONE,
        features: Mapping[int, Tensor] | None = None,
    ) -> None:
        """`features` by layer are the table's rows. By default it has all."""
        self._replacement, self._folder, self._ranks = replacement, path, ranks
        self._features, self._layers = features, list(features or replacement.transcoders.layers)
        vocabulary = Vocabulary(replacement.adapter.tokenizer)
        self._passages = passages.PassageWriter(path, vocabulary)
        self._describer = Describer(replacement, vocabulary, features)

    def read(
        self,
        data: Data | Source,
        n_contexts: int | None,
        context_size: int | None,
        max_tokens: int | None,
        progress: bool,
    ) -> None:
        ranks, adapter, first = self._ranks, self._replacement.adapter, self._layers[0]
        with ExitStack() as stack, adapter.exclusive_eval(), torch.no_grad():
            ranks.from_first(partial(folder.lock, self._folder, stack))
            settings = self._replacement, n_contexts, context_size
            saved = ranks.on_all(partial(folder.saved_so_far, self._folder, *settings))
            size = saved.manifest.context_size if saved else context_size
            transcoder, last = self._replacement.transcoders.at(first), self._layers[-1]
            corpus = Corpus(data, adapter, transcoder, size, max_tokens, last, **_EVERYWHERE)
            self._manifest = saved.manifest if saved else self._new_manifest(corpus, n_contexts)
            before = copy.deepcopy(self._manifest.sources)
            contexts = ranks.on_all(partial(self._start, corpus, saved))
            if self._manifest.sources != before:  # such as a file that has moved
                self._manifest.sources[self._source].is_complete = False
            unread = self._manifest.sources[self._source].unread(contexts, max_tokens)
            self._read_rounds(corpus, unread, max_tokens, progress and ranks.is_first)

    def _start(self, corpus: Corpus, saved: FeatureTable | None) -> Contexts:
        self._source, contexts = self._manifest.source_of(corpus.source, corpus.contexts)
        self._tallies = self._empty_tallies()
        if self._ranks.is_first:
            folder.remove_leftovers(self._folder, self._manifest)
            if saved:
                self._merge(saved)
                self._describer.reuse(saved)
        return contexts

    def _read_rounds(
        self, corpus: Corpus, contexts: Contexts, total: int | None, progress: bool
    ) -> None:
        ranks, source = self._ranks, self._manifest.sources[self._source]
        due, is_saved = time.monotonic() + SECONDS_BETWEEN_SAVES, source.is_complete
        shown: dict[str, Any] = {
            "total": total,
            "initial": source.n_tokens,
            "disable": not progress,
        }
        with tqdm(desc=f"Reading {source.name}", unit="token", **shown) as bar:
            while some := ranks.on_all(
                lambda: list(islice(contexts, CONTEXTS_AT_ONCE * ranks.size))
            ):
                ranks.on_all(partial(self._read_share, corpus, corpus.continuations(some), bar))
                source.is_complete = is_saved = False
                if ranks.all_gather_object(time.monotonic() >= due)[0]:
                    seconds = self._save(progress)
                    due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 20 * seconds)
        if not is_saved:
            source.is_complete = True
            self._save(progress)

    def _read_share(self, corpus: Corpus, rows: list[Continuation], bar: tqdm) -> None:
        ranks, manifest = self._ranks, self._manifest
        first = manifest.next_passage + ranks.rank * len(rows)
        manifest.next_passage += ranks.size * len(rows)
        for batch, forward in corpus.passes(share_of(rows, ranks.rank, ranks.size), BATCH_TOKENS):
            used: set[int] = set()
            read = partial(self._tally, batch.counted, Places.of(batch, first), used)
            with self._replacement.reading(self._layers, read):
                forward()
            for passage in sorted(used):
                name = manifest.sources[self._source].name
                self._passages.add(passage, name, batch.rows[passage - first])
            first += len(batch.rows)
            bar.update(ranks.size * int(batch.counted.sum()))

    def _tally(self, counted: Tensor, places: Places, used: set[int], reading: Reading) -> None:
        state, counted = reading.state, reading.without_sinks(counted)
        if self._features is None:
            code = state.sparse_code(counted)
        else:
            code = state.activations(counted, self._features[state.layer]).to_sparse()
        used |= self._tallies[state.layer].add(code, counted, places, self._source)

    def _save(self, progress: bool) -> float:
        """Gives the seconds that it took, the logit lens aside, which is computed only once."""
        ranks = self._ranks
        self._describer.compute_lens(self._layers, ranks, progress)
        start = time.monotonic()
        for files in ranks.all_gather_object(ranks.on_all(self._passages.flush)):
            self._manifest.passage_files += files
        ranks.on_all(self._hand_over)
        ranks.from_first(self._write)
        return time.monotonic() - start

    def _hand_over(self) -> None:
        if not self._ranks.is_first:
            parts = (pa.table(columns_of(self._tallies[n], rows)) for n, rows in self._parts())
            write_table(
                folder.file_of_rank(self._folder, self._ranks.rank), self._counted_manifest(), parts
            )
            self._tallies = self._empty_tallies()

    def _write(self) -> None:
        for rank in range(1, self._ranks.size):
            self._merge(FeatureTable(file := folder.file_of_rank(self._folder, rank)))
            file.unlink()
        stored = passages.Passages(self._folder, self._manifest.passage_files)
        size = self._replacement.adapter.vocabulary_size
        tokens = passages.PassageTokens(stored, self._folder, size)
        parts = (
            self._describer.table(n, self._tallies[n], rows, tokens) for n, rows in self._parts()
        )
        write_table(self._folder / FILE, self._counted_manifest(), parts)

    def _parts(self) -> Iterator[tuple[int, slice]]:
        for layer, tally in self._tallies.items():
            for start in range(0, tally.n_features, _ROWS_AT_ONCE):
                yield layer, slice(start, min(start + _ROWS_AT_ONCE, tally.n_features))

    def _merge(self, table: FeatureTable) -> None:
        for place, own in enumerate(table.manifest.layers):
            tally = self._tallies[own.layer]
            tally.n_tokens = [a + b for a, b in zip(tally.n_tokens, own.n_tokens, strict=True)]
            for first, part in table.layer_parts(place):
                merge_columns(tally, part, first)

    def _counted_manifest(self) -> Manifest:
        own = [replace(n, n_tokens=self._tallies[n.layer].n_tokens) for n in self._manifest.layers]
        return replace(self._manifest, layers=own)

    def _empty_tallies(self) -> dict[int, Tally]:
        manifest, transcoders = self._manifest, self._replacement.transcoders
        sizes = manifest.n_contexts, len(manifest.sources)
        return {
            own.layer: Tally(own.n_features, *sizes, transcoders.at(own.layer).W_dec.device)
            for own in manifest.layers
        }

    def _new_manifest(self, corpus: Corpus, n_contexts: int | None) -> Manifest:
        layers, adapter = [], self._replacement.adapter
        for layer in self._layers:
            transcoders = self._replacement.transcoders
            size = len(self._features[layer] if self._features else transcoders.at(layer).W_dec)
            layers.append(IndexedLayer(layer, size, fingerprint(transcoders, layer), []))
        model = ModelIdentity.of(adapter, self._layers[-1] + 1)
        named = replace(model, name=public_name(model.name)).to_metadata()
        return Manifest(named, layers, n_contexts or N_CONTEXTS, corpus.layout.context_size)
