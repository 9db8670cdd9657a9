"""Cards for a few features, from an index of just those that is not kept."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn

from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.features.cards import Profiles
from sae_lens_transcoders.features.index.building import N_CONTEXTS, IndexBuilder
from sae_lens_transcoders.features.index.reading import StoredIndex
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import FeatureNumbers, Transcoders


def profile_features(
    model: nn.Module,
    transcoders: Transcoders,
    features: FeatureNumbers,
    data: Data,
    *,
    n_contexts: int = N_CONTEXTS,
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
        n_contexts: How many of each feature's strongest contexts to keep. Repeats count once.
        progress: Show a progress bar.
    """
    replacement = ReplacementModel(model, transcoders)
    numbers = replacement.transcoders.features(features)
    if not (numbers and all(map(len, numbers.values()))) or n_contexts < 0:
        raise ValueError("Give at least one feature, and a number of contexts from 0 up.")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        builder = IndexBuilder(replacement, Path(folder), features=numbers)
        builder.read(data, n_contexts, context_size, max_tokens, progress)
        cards = list(index := StoredIndex(folder))
    return index.profiles(
        cards if n_contexts else [replace(card, contexts=[], samples=[]) for card in cards]
    )
