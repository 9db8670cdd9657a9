"""Activation functions, as rules for which pre-activations z = x W_enc^T + b_enc to keep.

Each rule sees z only in chunks of tokens, so that the whole (tokens, features) matrix never exists.
With `ranks`, W_enc is one rank's shard of the features, and the rule applies across all shards.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.ops.dense import linear, uses_onednn
from sae_lens_transcoders.ops.ranks import ALONE, Ranks, rows_each
from sae_lens_transcoders.ops.sparse import Pattern, kernels_for

FUSED_KERNEL = "SAE_LENS_TRANSCODERS_FUSED_TOP_K"
"""Set to 1, it turns on the kernel, which has run only under Triton's interpreter."""
MAX_SPARSE_DENSITY = 1 / 32
"""With a larger share of the features active, dense products are the faster ones."""


class Selection(NamedTuple):
    pattern: Pattern
    values: Tensor


def tokens_per_chunk(n_features: int, device: torch.device) -> int:
    # Each chunk reads all of W_enc again, so chunks must not be tiny. Where oneDNN takes the small
    # ones, that costs less than the page faults of large ones.
    n_entries = 2**28 if device.type != "cpu" else 2**22 if uses_onednn() else 2**24
    return max(256, n_entries // n_features)


def concatenated(chunks: Sequence[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


def largest_of_each_token(
    product: Callable[[Tensor], Tensor], x: Tensor, n_features: int, k: int
) -> tuple[Tensor, Tensor]:
    """The values and columns (tokens, k) of the largest entries of `product(x)`."""
    found = [top_k(product(part), k) for part in x.split(tokens_per_chunk(n_features, x.device))]
    values, columns = map(concatenated, zip(*found, strict=True))
    return values, columns


def top_k(z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`z.topk(k, sorted=False)` for z (tokens, features), in two small searches.

    The k largest entries all lie in the k groups that have the largest maxima.
    """
    kernels = kernels_for(z.device.type) if os.environ.get(FUSED_KERNEL) == "1" else None
    if kernels and kernels.suits_top_k(z, k):
        return kernels.top_k(z, k)
    n_features = z.shape[1]
    size = next((s for s in (32, 16, 8, 4) if s * s * k <= n_features), 1)
    # On a GPU, a small search costs less than launching the kernels for two.
    if size == 1 or (z.is_cuda and z.numel() < 2**22):
        return z.topk(k, sorted=False)
    n_groups, n_left = divmod(n_features, size)
    groups = z[:, : n_groups * size].unflatten(1, (size, n_groups))
    best_groups = groups.amax(1).topk(k, sorted=False).indices
    candidates = groups.gather(2, best_groups[:, None].expand(-1, size, -1)).flatten(1)
    if n_left:  # these fill no group, and are always candidates
        candidates = torch.cat([candidates, z[:, -n_left:]], dim=1)
    values, places = candidates.topk(k, sorted=False)
    columns = places // k * n_groups + best_groups.gather(1, places % k)
    if n_left:
        columns = columns.where(places < size * k, places + size * (n_groups - k))
    return values, columns


@dataclass(frozen=True)
class TopK:
    """Keeps each token's k largest pre-activations. Negative ones are zeroed unless `signed`."""

    k: int
    signed: bool = False
    ranks: Ranks = ALONE

    def largest(self, x: Tensor, W_enc: Tensor, b_enc: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Among this rank's features."""
        return largest_of_each_token(partial(linear, W=W_enc, b=b_enc), x, len(W_enc), k)

    def select(self, x: Tensor, W_enc: Tensor, b_enc: Tensor) -> Selection:
        k, shape = min(self.k, len(W_enc)), (len(x), len(W_enc))
        values, columns = self.largest(x, W_enc, b_enc, k)
        if self.ranks.size == 1:
            return Selection(Pattern.of(columns, len(W_enc)), values.flatten())
        values, order = values.sort(descending=True)
        is_kept = torch.arange(k, device=x.device) < self._n_in_global_top_k(values)[:, None]
        rows, places = is_kept.nonzero(as_tuple=True)
        pattern = Pattern(rows, columns[rows, order[rows, places]], shape)
        return Selection(pattern, values[rows, places])

    def _n_in_global_top_k(self, candidates: Tensor) -> Tensor:
        """(tokens,): how many of this rank's candidates (tokens, up to k) are in the global top k.

        Each rank compares all ranks' candidates for its own share of the tokens, so the amount that
        it receives does not grow with the number of ranks.
        """
        (n_tokens, n_candidates), n_ranks = candidates.shape, self.ranks.size
        padding = 0, self.k - n_candidates, 0, rows_each(n_tokens, n_ranks) * n_ranks - n_tokens
        by_rank = F.pad(candidates, padding, value=-torch.inf).view(n_ranks, -1, self.k)
        pooled = self.ranks.all_to_all(by_rank).transpose(0, 1).flatten(1)
        winners = pooled.topk(self.k, sorted=False).indices // self.k
        counts = winners.new_zeros(len(pooled), n_ranks).scatter_(1, winners, 1, reduce="add")
        return self.ranks.all_to_all(counts.T).flatten()[:n_tokens]


@dataclass(frozen=True)
class Threshold:
    """Keeps what exceeds `floor`: 0 for ReLU, and a scalar or (features,) tensor for JumpReLU."""

    floor: Tensor | float = 0.0

    def keeps(self, z: Tensor) -> Tensor:
        return (z <= self.floor).logical_not_()  # not `>`, which would hide a NaN

    def select(
        self, x: Tensor, W_enc: Tensor, b_enc: Tensor, max_density: float = MAX_SPARSE_DENSITY
    ) -> Selection | None:
        """None if more than `max_density` of a chunk is active."""
        found, first_row = [], 0
        for part in x.split(tokens_per_chunk(len(W_enc), x.device)):
            kept = self.keeps(z := linear(part, W_enc, b_enc))
            if kept.count_nonzero() > max_density * kept.numel():
                return None
            rows, columns = kept.nonzero(as_tuple=True)
            found.append((rows + first_row, columns, z[rows, columns]))
            first_row += len(z)
        rows, columns, values = map(concatenated, zip(*found, strict=True))
        return Selection(Pattern(rows, columns, (len(x), len(W_enc))), values)


@dataclass(frozen=True)
class BatchTopK:
    """The k x tokens largest positive entries of the whole batch (arXiv 2412.06410)."""

    k: int
    ranks: Ranks = ALONE

    def select(self, x: Tensor, W_enc: Tensor, b_enc: Tensor) -> Selection:
        wanted = self.k * len(x)
        (pattern, values), counts = self._candidates(x, W_enc, b_enc, wanted)
        pooled = self.ranks.all_gather(values)
        best = pooled.topk(min(wanted, len(pooled)), sorted=False).indices.sort().values
        best -= sum(counts[: self.ranks.rank])
        kept = best[(best >= 0) & (best < len(values))]
        return Selection(
            Pattern(pattern.rows[kept], pattern.columns[kept], pattern.shape), values[kept]
        )

    def _candidates(
        self, x: Tensor, W_enc: Tensor, b_enc: Tensor, wanted: int
    ) -> tuple[Selection, list[int]]:
        """This rank's entries above a threshold, and the number of such entries on each rank.

        The threshold is estimated from the first 64 tokens, and lowered until `wanted` entries pass
        or it reaches zero.
        """
        sample = linear(x[:64], W_enc, b_enc)
        n_sampled = 2 * self.k * len(sample)
        guess = _largest(self.ranks.all_gather(_largest(sample, n_sampled)), n_sampled).min()
        for floor in (guess.clamp_min(0), guess.clamp_min(0) / 2, 0.0):
            found = Threshold(floor).select(x, W_enc, b_enc, max_density=1)
            assert found is not None
            selection, counts = found, self.ranks.all_gather_object(len(found.values))
            if sum(counts) >= wanted:
                break
        return selection, counts


def _largest(z: Tensor, n: int) -> Tensor:
    return top_k(z.view(1, -1), min(n, z.numel()))[0][0]


Activation = TopK | Threshold | BatchTopK
