"""SpMM and SDDMM for a sparse (tokens, features) matrix, without ever making it dense."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

lazy import sae_lens_transcoders.ops.kernels as triton_kernels

_BLOCK_BYTES, _DEVICE_BLOCK_BYTES = 2**22, 2**28
"""A large result is made in blocks. On a CPU, they are small enough to stay in the cache."""


@dataclass(frozen=True)
class Pattern:
    """The sparsity pattern of a matrix S: the row and column of each entry, sorted by row.

    The values are a separate (entries,) tensor in the same order.
    """

    rows: Tensor
    columns: Tensor
    shape: tuple[int, int]

    @classmethod
    def of(cls, columns: Tensor, n_columns: int) -> Pattern:
        """For `columns` (n_rows, k), where every row has k entries."""
        n_rows, k = columns.shape
        rows = torch.arange(n_rows * k, device=columns.device) // k
        return cls(rows, columns.flatten(), (n_rows, n_columns))

    @cached_property
    def row_starts(self) -> Tensor:
        """(n_rows + 1,): row i owns the entries from `row_starts[i]` to `row_starts[i + 1]`."""
        # Unlike `bincount`, `searchsorted` does not wait for the device.
        bounds = torch.arange(self.shape[0] + 1, device=self.rows.device)
        return torch.searchsorted(self.rows, bounds)

    @cached_property
    def transposed(self) -> tuple[Pattern, Tensor]:
        """The pattern of the transpose, and the permutation that puts values in its order."""
        columns, order = self.columns.int().sort(stable=True)
        return Pattern(columns.long(), self.rows[order], self.shape[::-1]), order

    def compacted(self) -> tuple[Tensor, Pattern]:
        """The columns that occur, and the pattern with just those."""
        used, columns = self.columns.unique(return_inverse=True)
        return used, Pattern(self.rows, columns, (self.shape[0], len(used)))

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        """SpMM: `S @ dense`, for dense (n_columns, d)."""
        if len(values) and (kernels := kernels_for(dense.device.type)):
            return kernels.times(self.row_starts, self.columns, values, dense)
        return _weighted_sums(self.row_starts, self.columns, values, dense)

    def times_in_blocks(
        self, values: Tensor, dense: Tensor, n_rows: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """`times`, `n_rows` rows at a time."""
        kernels = kernels_for(dense.device.type) if len(values) else None
        for first in range(0, self.shape[0], n_rows):
            starts = self.row_starts[first : first + n_rows + 1]
            if kernels:
                block = kernels.times(starts, self.columns, values, dense)
            else:
                own = slice(int(starts[0]), int(starts[-1]))
                block = _weighted_sums(starts - own.start, self.columns[own], values[own], dense)
            yield slice(first, first + n_rows), block

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """SDDMM: S's entries of `left @ right.T`, for left (n_rows, d), right (n_columns, d)."""
        if not len(self.columns):
            return right.new_zeros(0)
        # Column by column, so that the large matrix is read once and the small one from the cache.
        pattern, order = self.transposed
        if kernels := kernels_for(right.device.type):
            found = kernels.sample(pattern.columns, pattern.rows, left, right)
        elif not hasattr(torch.ops.aten, "_embedding_bag_per_sample_weights_backward"):
            # That operator is private, so a later torch may lack it.
            found = _row_dot_products(pattern.columns, pattern.rows, left, right)
        elif right.is_cuda and right.dtype == torch.bfloat16:  # which torch's own kernel lacks
            return self.sample(left, right.float()).bfloat16()
        else:
            operands = right.contiguous(), left.to(right.dtype).contiguous()
            found = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                *operands, pattern.columns, pattern.row_starts, pattern.rows, 0
            )
        return torch.empty_like(found).index_copy_(0, order, found)

    def column_sums(self, values: Tensor) -> Tensor:
        """(n_columns,): the sum of each column's values."""
        return values.new_zeros(self.shape[1]).index_add_(0, self.columns, values)


def rows_per_block(matrix: Tensor) -> int:
    n_bytes = _BLOCK_BYTES if matrix.is_cpu else _DEVICE_BLOCK_BYTES
    return max(1, n_bytes // (matrix.shape[1] * matrix.itemsize))


def _weighted_sums(row_starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    # Without `detach`, torch takes a slower path that prepares for a backward pass.
    values, dense = values.detach().to(dense.dtype), dense.detach()
    return F.embedding_bag(
        columns, dense, row_starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )


@torch.no_grad()
def _row_dot_products(rows: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`left[rows[i]] @ right[columns[i]]` for each i, gathering one block of rows at a time."""
    dtype, out = torch.promote_types(right.dtype, torch.float32), right.new_empty(len(rows))
    block = max(1, _BLOCK_BYTES // (right.shape[1] * dtype.itemsize))
    for first in range(0, len(rows), block):
        entries = slice(first, first + block)
        out[entries] = (left[rows[entries]].to(dtype) * right[columns[entries]].to(dtype)).sum(1)
    return out


@cache
def kernels_for(device_type: str) -> Any:
    """Our Triton kernels, where they can run."""
    usable = device_type == "cuda" and find_spec("triton")
    return triton_kernels if usable else None
