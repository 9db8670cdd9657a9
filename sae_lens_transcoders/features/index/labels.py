"""A short label for each feature, by counting tokens in its strongest contexts.

"New York (near mayor) → City" fires on "York" after "New" in at least half of them, often has the
rare word "mayor" close by, and promotes "City". With no common token it lists the first few.

Far from the output, most promoted tokens are noise. There, the arrow needs a context in which the
promoted token really comes next. Near the output, it is enough that the corpus has that token.
"""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.data.spans import is_control_token
from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.features.index.tally import TOKENS_BEFORE, WINDOW

SILENT, PART_OF_CHARACTER = "never fired", "(byte)"
_NOT_A_LETTER = re.compile(r"[\W\d_]")
MAX_CHANCE_OF_TOPIC = 0.2
"""A word that more windows than this would have anyway says nothing of a feature."""


class _Common(NamedTuple):
    token: int
    n_contexts: int
    place: int
    """Of that token, among all of the feature's."""


def labels(
    windows: Tensor,
    promoted: list[list[str]],
    plausible: Container[str],
    vocabulary: Vocabulary,
    counts: Tensor,
) -> list[str]:
    """`windows` (features, contexts, window) has token ids or -1, and `counts` the corpus's."""
    ids, windows = _renumbered(windows)
    texts = ["" if token < 0 else vocabulary[token] for token in ids.tolist()]
    first_of: dict[str, int] = {}  # tokens that differ only in case or spaces count as one
    words = torch.tensor([first_of.setdefault(shown(t).lower(), i) for i, t in enumerate(texts)])
    frequency = torch.zeros(len(ids)).index_add_(0, words, counts[ids]) / counts.sum().clamp_min(1)
    is_word = torch.tensor([len(text.strip()) > 2 and text.strip().isalpha() for text in texts])
    chance, is_real = (WINDOW * frequency).clamp_min(1e-12), (ids >= 0).float()
    rarity = -chance.log() * (is_word & (chance < MAX_CHANCE_OF_TOPIC))

    peaks, before = (windows[:, :, TOKENS_BEFORE - back, None] for back in (0, 1))
    is_shown = (words[windows] == words[peaks]) | (
        (torch.arange(WINDOW) - TOKENS_BEFORE).abs() == 1
    )
    rows = zip(
        peaks[:, :, 0].tolist(),
        _most_common(peaks, words, is_real),
        _most_common(before, words, is_real),
        _topics(windows, _most_common(windows * ~is_shown, words, rarity), texts),
        (
            _arrow(own, {texts[token] for token in following}, plausible)
            for own, following in zip(
                promoted, windows[:, :, TOKENS_BEFORE + 1].tolist(), strict=True
            )
        ),
        strict=True,
    )
    return [_label(texts, *row) for row in rows]


def shown(token: str) -> str:
    """A token without the spaces around it, unless it has nothing else."""
    if "\ufffd" in token:
        return PART_OF_CHARACTER
    text = token.strip(" ").replace("\n", "↵").replace("\t", "⇥") or "␣" * bool(token)
    return text if text.isprintable() else repr(text)[1:-1]


def _label(
    texts: list[str],
    peaks: list[int],
    peak: _Common,
    before: _Common,
    topic: tuple[str, int],
    arrow: str,
) -> str:
    peaks = [token for token in peaks if token]
    enough = max(2, len(peaks) / 2)
    word = topic[0] * (topic[1] >= max(3, enough))
    is_paired = min(peak.n_contexts, before.n_contexts) >= enough
    if is_paired and (place := _place_in_template(texts[before.token], texts[peak.token])):
        return f"{word and f'{word} … '}{place}{arrow}"
    if peak.n_contexts >= enough:
        head = shown(texts[before.token] * is_paired + texts[peak.token])
    elif before.n_contexts >= enough:
        head = f"after {shown(texts[before.token])}"
    else:
        ranked = sorted(peaks, key=lambda token: -peaks.count(token))
        head = " · ".join(list(dict.fromkeys(shown(texts[token]) for token in ranked))[:3])
    return f"{head or SILENT}{word and f' (near {word})'}{arrow}"


def _place_in_template(before: str, token: str) -> str:
    """Many features fire at these two places, so there the word before tells them apart."""
    if before == "assistant" and (is_control_token(token) or token == "\n"):
        return "answer's start"
    return "turn's end" * (is_control_token(before) and token == "\n")


def _topics(windows: Tensor, found: list[_Common], texts: list[str]) -> Iterator[tuple[str, int]]:
    """Each token's whole word, as "Explain" for "plain", and the number of its contexts."""
    around = torch.tensor([one.place for one in found])[:, None] + torch.arange(5)
    nearby = torch.nn.functional.pad(windows.flatten(1), (2, 2)).gather(1, around).tolist()
    for one, tokens in zip(found, nearby, strict=True):
        word = ""
        if one.n_contexts > 2:
            a, b, own, c, d = (texts[token] for token in tokens)
            start = "" if own[:1] == " " else _NOT_A_LETTER.split(a + b)[-1]
            word = start + own.strip() + _NOT_A_LETTER.split(c + d)[0]
        yield word, one.n_contexts


def _arrow(promoted: list[str], following: set[str], plausible: Container[str]) -> str:
    token = next((one for one in promoted if one in following or one in plausible), "")
    return token and f" → {shown(token)}"


def _renumbered(windows: Tensor) -> tuple[Tensor, Tensor]:
    """The ids that occur, of which -1 is the first, and the windows as indices into them."""
    occurs = (windows.flatten() + 1).bincount() > 0
    occurs[0] = True
    return occurs.nonzero()[:, 0] - 1, (occurs.cumsum(0) - 1)[windows + 1]


def _most_common(tokens: Tensor, words: Tensor, weights: Tensor) -> list[_Common]:
    """For each feature, a token of the word with the largest number of contexts times weight."""
    n_contexts, tokens = tokens.shape[1], tokens.flatten(1)
    contexts = torch.arange(n_contexts).repeat_interleave(tokens.shape[1] // n_contexts)
    pairs, order = (words[tokens] * n_contexts + contexts).sort()
    found, outside = pairs // n_contexts, pairs.new_full((len(pairs), 1), -1)
    runs = (found.diff(prepend=outside) != 0).cumsum(1) - 1
    is_new_context = pairs.diff(prepend=outside) != 0
    counts = torch.zeros_like(runs).scatter_add_(1, runs, is_new_context.long()).gather(1, runs)
    scores, best = ((counts - 0.9) * weights[found]).max(1, keepdim=True)
    places = order.gather(1, best)
    columns = tokens.gather(1, places), counts.gather(1, best) * (scores > 0), places
    return [_Common(*row) for row in zip(*(one[:, 0].tolist() for one in columns), strict=True)]
