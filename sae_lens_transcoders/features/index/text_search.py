"""Score every feature of an index for a word. Only the few columns that this needs are read."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_lens_transcoders.features.index.passages import Passages
from sae_lens_transcoders.features.index.reading import StoredIndex
from sae_lens_transcoders.features.index.tally import TOKENS_AFTER, TOKENS_BEFORE

NEARBY, LONGER_WORD = 0.3, 0.3
"""What a word counts for just before the peak, and as the start of another word."""
MIN_CONTEXTS = 0.1
"""A match that counts for less of one context is no match."""
_POSITION_BITS = 24
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")
"""Thai to Burmese, Khmer, and kana to Chinese characters."""


def scores_for_word(index: StoredIndex, word: str) -> np.ndarray:
    """The share of a feature's strongest contexts that peak on the word, weighted by activation.

    A word d tokens before the peak counts `NEARBY` / d, and one after it half of that.
    """
    scores, (addresses, weights) = np.zeros(len(index)), _occurrences(index.passages, word)
    has_word = np.zeros(index.manifest.next_passage, bool)
    has_word[addresses >> _POSITION_BITS] = True
    # With ends that are far from everything, each peak lies between two occurrences.
    addresses, weights = np.r_[-(2**40), addresses, 2**62], np.r_[0, weights, 0]
    fields = [f"contexts.list.element.{name}" for name in ("passage", "position", "activation")]
    for first, part in index.table.parts([*fields, "max_activation"], size=64):
        contexts = part["contexts"].combine_chunks()
        is_near = has_word[contexts.flatten().field("passage").to_numpy()]
        rows, near = (
            contexts.value_parent_indices().to_numpy()[is_near],
            contexts.flatten().filter(is_near),
        )
        peaks = (near.field("passage").to_numpy() << _POSITION_BITS) + near.field("position")
        after = addresses.searchsorted(peaks, side="right")
        back, ahead = peaks - addresses[after - 1], addresses[after] - peaks
        closeness = np.maximum(
            weights[after - 1] * np.where(back, NEARBY / back.clip(1), 1) * (back <= TOKENS_BEFORE),
            weights[after] * NEARBY / 2 / ahead * (ahead <= TOKENS_AFTER),
        )
        strength = near.field("activation") / part["max_activation"].to_numpy()[rows]
        scores[first : first + len(part)] = np.bincount(rows, closeness * strength, len(part))
    return (scores >= MIN_CONTEXTS) * scores / index.manifest.n_contexts


def scores_for_promoted(index: StoredIndex, token: str) -> np.ndarray:
    """The z-score of the token's logit, for the features that have it among those they promote.

    Case and the spaces around it are ignored. Features that never fired count a tenth.
    """
    scores, wanted = np.zeros(len(index)), _plain(token)
    for first, part in index.table.parts(["promotes", "promotes_z", "max_activation"], size=64):
        tokens = pc.list_flatten(part["promotes"]).combine_chunks().dictionary_encode()
        is_it = np.array([_plain(one) == wanted for one in tokens.dictionary.to_pylist()])
        found = is_it[tokens.indices.to_numpy()]
        z_scores = found * pc.list_flatten(part["promotes_z"]).to_numpy()
        weights = np.where(part["max_activation"].to_numpy() > 0, 1, 0.1)
        scores[first : first + len(part)] = weights * z_scores.reshape(len(part), -1).max(1)
    return scores


def _plain(token: str) -> str:
    return token.strip(" ").lower() or token


def _occurrences(passages: Passages, word: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted addresses (passage and position) of the word's tokens, and what each counts."""
    pattern = re.compile(r"\s+".join(map(re.escape, word.split())), re.IGNORECASE)
    found = [(np.zeros(0, np.int64), np.zeros(0))]
    for table in passages.tables(["tokens"]):
        lists = table["tokens"].combine_chunks()
        tokens = lists.flatten()
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(tokens)], tokens), "")[0].as_py()
        spans = (match.span() for match in pattern.finditer(text))
        matches = [
            (a, b, _is_inside_word(text, b)) for a, b in spans if not _is_inside_word(text, a)
        ]
        starts, ends, is_longer = np.array(matches, np.int64).reshape(-1, 3).T
        token_ends = pc.utf8_length(tokens).to_numpy().cumsum()
        first, last = (token_ends.searchsorted(at, side="right") for at in (starts, ends - 1))
        lengths = last - first + 1
        places = np.repeat(first - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        offsets = lists.offsets.to_numpy()
        rows = offsets.searchsorted(places, side="right") - 1
        positions = places - offsets[rows] + table["start"].to_numpy()[rows]
        addresses = (table["passage"].to_numpy()[rows] << _POSITION_BITS) + positions
        found.append((addresses, np.repeat(np.where(is_longer, LONGER_WORD, 1), lengths)))
    addresses, weights = map(np.concatenate, zip(*found, strict=True))
    order = addresses.argsort(kind="stable")
    return addresses[order], weights[order]


def _is_inside_word(text: str, at: int) -> bool:
    """Between two letters, but not in camelCase, nor in a script without spaces such as Chinese."""
    pair = text[max(0, at - 1) : at + 1]
    is_camel_case = pair[:1].islower() and pair[1:].isupper()
    return len(pair) == 2 and all(map(_is_spaced_letter, pair)) and not is_camel_case


def _is_spaced_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM" and not _UNSPACED.match(character)
