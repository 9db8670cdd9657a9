# mypy: disable-error-code="no-untyped-def"
"""Triton kernels for SpMM (`times`) and SDDMM (`sample`).

Both gather rows of a dense matrix, and each row is read many times. So the programs that run
at the same time work on one slice of the columns, narrow enough to stay in the GPU's L2 cache.
The tile sizes are the best of a sweep on an H100.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CACHE_BYTES = 24 * 2**20


@triton.jit
def _times(
    out, row_starts, columns, values, dense, width, row_stride, column_stride,
    ENTRIES: tl.constexpr, SLICE: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1).to(tl.int64) * SLICE + tl.arange(0, SLICE)
    first, end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    total = tl.zeros((ENTRIES, SLICE), SUM)
    while first < end:
        entries = first + tl.arange(0, ENTRIES)
        weights = tl.load(values + entries, entries < end, 0).to(SUM)
        wanted = tl.load(columns + entries, entries < end, 0)
        places = dense + wanted[:, None] * row_stride + channels[None, :] * column_stride
        inside = (entries < end)[:, None] & (channels < width)[None, :]
        total += weights[:, None] * tl.load(places, inside, 0).to(SUM)
        first += ENTRIES
    tl.store(out + row * width + channels, tl.sum(total, 0), channels < width)


@triton.jit
def _sample(
    out, rows, columns, left, right, n_entries, width,
    ENTRIES: tl.constexpr, SLICE: tl.constexpr, STEP: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    part = tl.program_id(1).to(tl.int64)
    lefts = left + tl.load(rows + entries, entries < n_entries, 0)[:, None] * width
    rights = right + tl.load(columns + entries, entries < n_entries, 0)[:, None] * width
    total = tl.zeros((ENTRIES, STEP), SUM)
    for offset in range(0, SLICE, STEP):
        channels = (part * SLICE + offset + tl.arange(0, STEP))[None, :]
        one = tl.load(lefts + channels, channels < width, 0).to(SUM)
        total += one * tl.load(rights + channels, channels < width, 0).to(SUM)
    tl.store(out + part * n_entries + entries, tl.sum(total, 1), entries < n_entries)


def times(row_starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """SpMM: `S @ dense`, for S in CSR format."""
    n_rows, width = len(row_starts) - 1, dense.shape[1]
    out = dense.new_empty(n_rows, width)
    size = _slice_width(dense)
    with torch.cuda.device(dense.get_device()):
        _times[n_rows, triton.cdiv(width, size)](
            *(
                out,
                row_starts,
                columns.contiguous(),
                values.contiguous(),
                dense,
                width,
                *dense.stride(),
            ),
            ENTRIES=1024 // size,
            SLICE=size,
            SUM=_sum_type(dense),
            num_warps=1,
        )
    return out


def sample(rows: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """SDDMM: the given entries of `left @ right.T`. Fastest when they are sorted by column."""
    n_entries, width = len(rows), left.shape[1]
    size, entries = 1024, 16
    dtype = torch.promote_types(right.dtype, torch.float32)
    parts = right.new_empty(triton.cdiv(width, size), n_entries, dtype=dtype)
    with torch.cuda.device(right.get_device()):
        _sample[triton.cdiv(n_entries, entries), len(parts)](
            *(parts, rows, columns, left.contiguous(), right.contiguous(), n_entries, width),
            ENTRIES=entries,
            SLICE=size,
            STEP=128,
            SUM=_sum_type(right),
            num_warps=4,
        )
    return parts.sum(0).to(right.dtype)


def _slice_width(dense: Tensor) -> int:
    fits = _CACHE_BYTES // (len(dense) * dense.element_size())
    return min(max(64, triton.next_power_of_2(fits + 1) // 2), 512)


def _sum_type(dense: Tensor) -> tl.dtype:
    return tl.float64 if dense.dtype == torch.float64 else tl.float32
