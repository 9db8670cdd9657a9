# mypy: disable-error-code="no-untyped-def"
"""Triton kernels for SpMM (`times`), SDDMM (`sample`), and Adam on an SpMM as its gradient.

All gather rows of a dense matrix, and each row is read many times. So the programs that run
at the same time work on one slice of the columns, narrow enough to stay in the GPU's L2 cache.
The tile sizes of the first two are the best of a sweep on an H100. Adam's are untuned.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CACHE_BYTES = 24 * 2**20


@triton.jit
def _row_times(
    row, channels, row_starts, columns, values, dense, width, row_stride, column_stride,
    ENTRIES: tl.constexpr, SLICE: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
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
    return tl.sum(total, 0)


@triton.jit
def _times(
    out, row_starts, columns, values, dense, width, row_stride, column_stride,
    ENTRIES: tl.constexpr, SLICE: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1).to(tl.int64) * SLICE + tl.arange(0, SLICE)
    total = _row_times(
        row, channels, row_starts, columns, values, dense, width, row_stride, column_stride,
        ENTRIES, SLICE, SUM,
    )  # fmt: skip
    tl.store(out + row * width + channels, total, channels < width)


@triton.jit
def _adam(
    weight, mean, mean_square, row_starts, columns, values, dense, decay, width,
    one_minus_beta1, one_minus_beta2, step_size, epsilon,
    ENTRIES: tl.constexpr, SLICE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1).to(tl.int64) * SLICE + tl.arange(0, SLICE)
    places, inside = row * width + channels, channels < width
    # These are read once, and must not push `dense` out of the cache.
    w = tl.load(weight + places, inside, eviction_policy="evict_first")
    m = tl.load(mean + places, inside, eviction_policy="evict_first")
    v = tl.load(mean_square + places, inside, eviction_policy="evict_first")
    gradient = _row_times(
        row, channels, row_starts, columns, values, dense, width, width, 1,
        ENTRIES, SLICE, tl.float32,
    )  # fmt: skip
    if decay is not None:
        gradient += tl.load(decay + row) * w
    m += one_minus_beta1 * (gradient - m)
    v += one_minus_beta2 * (gradient * gradient - v)
    tl.store(weight + places, w - step_size * m / (tl.sqrt(v) + epsilon), inside)
    tl.store(mean + places, m, inside)
    tl.store(mean_square + places, v, inside)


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


def adam(
    weight: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    values: Tensor,
    dense: Tensor,
    decay: Tensor | None,
    beta1: float,
    beta2: float,
    step_size: float,
    epsilon: float,
) -> None:
    """Update the first three in place, for the gradient `S @ dense + decay[:, None] * weight`."""
    (n_rows, width), size = weight.shape, 256
    with torch.cuda.device(weight.get_device()):
        _adam[n_rows, triton.cdiv(width, size)](
            *(weight, mean, mean_square, row_starts, columns, values, dense.contiguous(), decay),
            *(width, 1.0 - beta1, 1.0 - beta2, step_size, epsilon),
            ENTRIES=4,
            SLICE=size,
            num_warps=1,
        )


def _slice_width(dense: Tensor) -> int:
    fits = _CACHE_BYTES // (len(dense) * dense.element_size())
    return min(max(64, triton.next_power_of_2(fits + 1) // 2), 512)


def _sum_type(dense: Tensor) -> tl.dtype:
    return tl.float64 if dense.dtype == torch.float64 else tl.float32
