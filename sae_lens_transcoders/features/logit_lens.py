"""The tokens that features promote and suppress directly, through the final norm alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sae_lens_transcoders.models.adapter import ModelAdapter, device_of
from sae_lens_transcoders.ops.select import top_k
from sae_lens_transcoders.replacement.model import ReplacementModel

N_TOKENS = 8
_MAX_LOGITS = 2**24


class Lens(NamedTuple):
    """All are (features, N_TOKENS), the strongest first."""

    promoted: Tensor
    z_scores: Tensor
    """Of the promoted tokens' logits, among those of the whole vocabulary."""
    suppressed: Tensor


def logit_lens(replacement: ReplacementModel, layer: int, features: Tensor) -> Lens:
    model = replacement.adapter
    n_at_once, parts = max(256, _MAX_LOGITS // model.vocabulary_size), []
    for part in features.split(n_at_once):
        effects = _logit_effects(model, _in_the_stream(replacement, layer, part))
        mean = effects.mean(1, keepdim=True)
        spread = effects.sub_(mean).norm(dim=1, keepdim=True) / effects.shape[1] ** 0.5
        largest, promoted = _largest(effects)
        parts.append((promoted, largest / spread.clamp_min(1e-20), _largest(effects.neg_())[1]))
    return Lens(*(torch.cat(one).cpu() for one in zip(*parts, strict=True)))


def _largest(effects: Tensor) -> tuple[Tensor, Tensor]:
    values, tokens = top_k(effects, N_TOKENS)
    values, order = values.sort(descending=True)
    return values, tokens.gather(1, order)


def _in_the_stream(replacement: ReplacementModel, layer: int, features: Tensor) -> Tensor:
    """(features, d_model): the direction of all that they write."""
    site, total = replacement.site(layer), torch.zeros(())
    for into, rows in replacement.transcoders.writes(layer, features):
        norm = replacement.adapter.block(into).output_norm if site.write == site.block.y else None
        if norm is not None:
            normed = norm(_scaled(rows, norm))[0].to(rows)
            rows = normed * rows.norm(dim=1, keepdim=True)
        total = total + rows
    return total


def _scaled(rows: Tensor, module: nn.Module) -> Tensor:
    """As a batch for the module. The scale keeps a norm's epsilon out of the result."""
    weight = next(module.parameters(), rows)
    return (10 * F.normalize(rows, dim=1))[None].to(device_of(module), weight.dtype)


def _logit_effects(model: ModelAdapter, rows: Tensor) -> Tensor:
    """(features, vocabulary), up to a positive factor for each."""
    unembed = model.unembedding
    inputs = _scaled(F.pad(rows, (0, 0, 1, 0)), unembed)  # the zero row measures the biases
    # The unembedding may have rows to spare.
    logits = unembed(model.final_norm(inputs))[0, :, : len(model.tokenizer)].float()
    return logits[1:].sub_(logits[0])
