"""Score one layer's features by their weights, or by their activity on some prompts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sae_lens_transcoders.data.contexts import start_token
from sae_lens_transcoders.data.documents import is_rendered
from sae_lens_transcoders.data.prompts import tokenize_one
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.replacement.positions import Positions
from sae_lens_transcoders.replacement.reading import read_features
from sae_lens_transcoders.transcoders.sets import TranscoderSet


@torch.no_grad()
def cosines(transcoders: TranscoderSet, layer: int, direction: Tensor) -> Tensor:
    """(features,): of each feature's total write with the direction."""
    W_dec = transcoders.at(layer).W_dec
    if direction.shape != W_dec.shape[1:] or not 0 < direction.float().norm() < torch.inf:
        raise ValueError(
            f"A direction has {W_dec.shape[1]} finite numbers, which are not all zero."
        )
    unit = F.normalize(direction.to(W_dec.device, torch.float32), dim=0)
    starts = range(0, len(W_dec), 8192)
    parts = (transcoders.total_write(layer, slice(start, start + 8192)) for start in starts)
    return torch.cat([part @ unit / part.norm(dim=1).clamp_min(1e-20) for part in parts]).cpu()


def mean_peaks(
    model: nn.Module,
    transcoders: TranscoderSet,
    prompts: Sequence[Any],
    positions: Positions,
    largest: dict[int, Tensor],
) -> tuple[dict[int, Tensor], float]:
    """By layer, the mean over prompts of each feature's peak, and the tokens read in a prompt.

    A peak is a share of the feature's `largest` activation, and at most 1.
    """
    adapter, n_tokens = adapt(model), 0
    means = {layer: torch.zeros_like(own) for layer, own in largest.items()}
    for prompt in prompts:
        ids, start = (
            tokenize_one(prompt, adapter, transcoders.template_date),
            start_token(adapter.tokenizer),
        )
        if isinstance(prompt, str) and not is_rendered(prompt) and start not in (None, ids[0, 0]):
            ids = F.pad(ids, (1, 0), value=start)  # or its first word would be an attention sink
        read = read_features(
            model, transcoders, ids, slice(1, None) if positions == "all" else positions
        )
        for layer, mean in means.items():
            code = read[layer].code.cpu()
            features, values = code.indices()[1], code.values().float()
            shares = (values / largest[layer][features]).clamp(0, 1)
            mean += torch.zeros_like(mean).scatter_reduce_(0, features, shares, "amax") / len(
                prompts
            )
        n_tokens += len(code)
    return means, n_tokens / max(1, len(prompts))
