"""Resample dead features from the tokens with the largest error.

A revived feature's encoder row points at such a token, and its bias makes it fire about as often as
other features do. Its decoder row is a quarter of the least-squares fit to the error on the tokens
where it then fires. Where all writes are held equally long, only its direction lasts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.twins import repeats_any, repeats_earlier, sketch
from sae_lens_transcoders.training.module import TrainingTranscoder


@torch.no_grad()
def revive(
    module: TrainingTranscoder, is_dead: Tensor, u: Tensor, code: Code, missing: Tensor
) -> Tensor:
    """Gives the features, of all ranks, that were revived. `missing` is y minus the prediction."""
    ranks, all_dead = module.ranks, is_dead.nonzero()[: len(u) // 4, 0]
    if not len(all_dead):
        return all_dead
    if not len(active := ranks.all_gather(code.values[code.values > 0].float())):
        return all_dead[:0]
    worst = missing.norm(dim=1).argsort(descending=True, stable=True)
    worst = worst[~repeats_earlier(sketch(missing[worst]))][: len(all_dead)]
    all_dead = all_dead[: len(worst)]
    is_own = (all_dead >= module.features.start) & (all_dead < module.features.stop)
    usual_norm = ranks.all_gather(module.W_enc.norm(dim=1)).median()
    rows = F.normalize(u[worst[is_own]] - u.mean(0), dim=1) * usual_norm
    n_firings = min(len(u), max(2, len(active) // module.cfg.d_sae))
    strongest, where = (rows @ u.T).topk(n_firings)
    bias = active.kthvalue(1 + len(active) // 10).values - strongest[:, -1]
    acts = strongest + bias[:, None]
    fit = F.embedding_bag(where, missing, per_sample_weights=acts, mode="sum")
    # A feature that would duplicate another stays dead until the next revival.
    sketches = ranks.all_gather(sketch(fit))
    is_copy = ranks.all_reduce(repeats_any(sketches, module.W_dec), "MAX")
    is_new = ~(is_copy | repeats_earlier(sketches))
    dead, new = all_dead[is_own & is_new] - module.features.start, is_new[is_own]
    module.W_enc[dead], module.b_enc[dead] = rows[new], bias[new]
    module.W_dec[dead] = (0.25 * fit / acts.square().sum(1, keepdim=True))[new]
    if module.later is not None:
        module.later.restart(dead)
    module.sparsity.restart(dead)
    return all_dead[is_new]
