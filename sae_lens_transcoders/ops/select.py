"""Activation functions, as rules for which pre-activations z = x W_enc^T + b_enc to keep.

Each rule sees z only in chunks of tokens, so that the whole (tokens, features) matrix never exists.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.sparse import Pattern

MAX_SPARSE_DENSITY = 1 / 32
"""With a larger share of the features active, dense products are the faster ones."""


class Selection(NamedTuple):
    pattern: Pattern
    values: Tensor


def tokens_per_chunk(n_features: int, device: torch.device) -> int:
    # Each chunk reads all of W_enc again, so chunks must not be tiny.
    return max(256, (2**22 if device.type == "cpu" else 2**28) // n_features)


def joined(chunks: Sequence[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))


def _chunks(x: Tensor, W_enc: Tensor, b_enc: Tensor) -> Iterator[Tensor]:
    for part in x.split(tokens_per_chunk(len(W_enc), x.device)):
        yield linear(part, W_enc, b_enc)


def top_k(z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`z.topk(k, sorted=False)` for z (tokens, features), in two small searches.

    The k largest entries all lie in the k groups that have the largest maxima.
    """
    n_tokens, n_features = z.shape
    size = next((s for s in (32, 16, 8, 4) if n_features % s == 0 and s * s * k <= n_features), 1)
    # On a GPU, a small search costs less than launching the kernels for two.
    if size == 1 or (z.is_cuda and z.numel() < 2**22):
        return z.topk(k, sorted=False)
    n_groups = n_features // size
    groups = z.view(n_tokens, size, n_groups)
    best_groups = groups.amax(1).topk(k, sorted=False).indices
    candidates = groups.gather(2, best_groups[:, None].expand(-1, size, -1)).flatten(1)
    values, places = candidates.topk(k, sorted=False)
    return values, places // k * n_groups + best_groups.gather(1, places % k)


@dataclass(frozen=True)
class TopK:
    """The k largest of each token; negative ones are zeroed unless `signed`."""

    k: int
    signed: bool = False

    def select(self, x: Tensor, W_enc: Tensor, b_enc: Tensor) -> Selection:
        found = [top_k(z, self.k) for z in _chunks(x, W_enc, b_enc)]
        values, columns = (joined(parts).flatten() for parts in zip(*found, strict=True))
        rows = torch.arange(len(columns), device=x.device) // self.k
        return Selection(Pattern(rows, columns, (len(x), len(W_enc))), values)


@dataclass(frozen=True)
class Threshold:
    """All that exceeds `floor`: ReLU at 0, and JumpReLU at a scalar or (features,) tensor."""

    floor: Tensor | float = 0.0

    def keeps(self, z: Tensor) -> Tensor:
        return (z <= self.floor).logical_not_()  # not `>`, which would hide a NaN

    def select(
        self, x: Tensor, W_enc: Tensor, b_enc: Tensor, max_density: float = MAX_SPARSE_DENSITY
    ) -> Selection | None:
        """None if more than `max_density` of a chunk is active."""
        found, first_row = [], 0
        for z in _chunks(x, W_enc, b_enc):
            kept = self.keeps(z)
            if kept.count_nonzero() > max_density * kept.numel():
                return None
            rows, columns = kept.nonzero(as_tuple=True)
            found.append((rows + first_row, columns, z[rows, columns]))
            first_row += len(z)
        rows, columns, values = map(joined, zip(*found, strict=True))
        return Selection(Pattern(rows, columns, (len(x), len(W_enc))), values)


@dataclass(frozen=True)
class BatchTopK:
    """The k x tokens largest positive entries of the whole batch (arXiv 2412.06410)."""

    k: int

    def select(self, x: Tensor, W_enc: Tensor, b_enc: Tensor) -> Selection:
        wanted = self.k * len(x)
        pattern, values = self._candidates(x, W_enc, b_enc, wanted)
        kept = values.topk(min(wanted, len(values)), sorted=False).indices.sort().values
        return Selection(
            Pattern(pattern.rows[kept], pattern.columns[kept], pattern.shape), values[kept]
        )

    def _candidates(self, x: Tensor, W_enc: Tensor, b_enc: Tensor, wanted: int) -> Selection:
        """All entries above a floor that a few tokens suggest, lowered until enough pass it."""
        sample = linear(x[:64], W_enc, b_enc)
        n_sampled = min(2 * self.k * len(sample), sample.numel())
        guess = top_k(sample.view(1, -1), n_sampled)[0].min().clamp_min(0)
        for floor in (guess, guess / 2, 0.0):
            found = Threshold(floor).select(x, W_enc, b_enc, max_density=1)
            if found is not None and len(found.values) >= wanted:
                break
        assert found is not None
        return found


Activation = TopK | Threshold | BatchTopK
