"""The tokens that decoder rows promote and suppress directly, through the final norm alone."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.models.adapter import ModelAdapter, device_of
from sae_lens_transcoders.replacement.sites import Site

N_TOKENS = 8
_MAX_LOGITS, _GROUP = 2**24, 64


class Lens(NamedTuple):
    """All are (features, N_TOKENS), the strongest first."""

    promoted: Tensor
    z_scores: Tensor
    """Of the promoted tokens' logits, among those of the whole vocabulary."""
    suppressed: Tensor


def logit_lens(model: ModelAdapter, site: Site, rows: Tensor) -> Lens:
    n_at_once, parts = max(256, _MAX_LOGITS // model.vocabulary_size), []
    for part in rows.split(n_at_once):
        effects = _logit_effects(model, site, part)
        mean = effects.mean(1, keepdim=True)
        spread = effects.sub_(mean).norm(dim=1, keepdim=True) / effects.shape[1] ** 0.5
        largest, promoted = _largest(effects)
        parts.append((promoted, largest / spread.clamp_min(1e-20), _largest(effects.neg_())[1]))
    return Lens(*(torch.cat(one).cpu() for one in zip(*parts, strict=True)))


def _largest(effects: Tensor) -> tuple[Tensor, Tensor]:
    """`topk`, searching only the groups with the largest maxima, and the rest that fills none."""
    n_groups, places = effects.shape[1] // _GROUP, torch.arange(effects.shape[1]).to(effects.device)
    maxima = effects[:, : n_groups * _GROUP].unflatten(1, (n_groups, _GROUP)).amax(2)
    groups = maxima.topk(min(N_TOKENS, n_groups)).indices
    inside = (groups[:, :, None] * _GROUP + torch.arange(_GROUP).to(places)).flatten(1)
    candidates = torch.cat([inside, places[n_groups * _GROUP :].expand(len(effects), -1)], 1)
    values, best = effects.gather(1, candidates).topk(N_TOKENS)
    return values, candidates.gather(1, best)


def _logit_effects(model: ModelAdapter, site: Site, rows: Tensor) -> Tensor:
    """(features, vocabulary), up to a positive factor for each."""
    unembed = model.unembedding
    # The zero row measures the biases. The scale keeps the norm's epsilon out of it.
    inputs = F.pad(10 * F.normalize(rows.float(), dim=1), (0, 0, 1, 0))
    inputs = inputs[None].to(device_of(unembed), next(unembed.parameters()).dtype)
    if site.block.output_norm is not None and site.write == site.block.y:
        inputs = site.block.output_norm(inputs).to(inputs)
    # The unembedding may have rows to spare.
    logits = unembed(model.final_norm(inputs))[0, :, : len(model.tokenizer)].float()
    return logits[1:].sub_(logits[0])
