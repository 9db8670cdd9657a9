# mypy: disable-error-code="no-untyped-def"
"""Each row's top k in two launches: the maxima of small groups, and then two searches in registers.

Floats are compared as integer keys that have the same order. So the k-th largest can be found one
bit at a time, by counting the keys that reach a guess.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_SEARCHED = 2**14
"""More keys than this do not fit in one program's registers."""
_KEYS_PER_WARP = 1024
_BITS_OF_INFINITY = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}


@triton.jit
def _keys(floats, inside, BITS: tl.constexpr, INFINITY: tl.constexpr):
    """A NaN gets the largest key, as in torch, and padding gets the smallest."""
    LARGEST: tl.constexpr = 2 ** (BITS - 1) - 1
    bits = floats.to(tl.int32)
    keys = tl.where((bits & LARGEST) > INFINITY, LARGEST, tl.where(bits < 0, bits ^ LARGEST, bits))
    return tl.where(inside, keys, -LARGEST - 1)


@triton.jit
def _search(keys, k, BITS: tl.constexpr):
    """Which keys are the k largest, and the place of each among those. Ties go to the first."""
    kth = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= k, 0, -(2 ** (BITS - 1)))
    for done in range(BITS - 1):
        guess = kth + (2 ** (BITS - 2) >> done)
        kth = tl.where(tl.sum((keys >= guess).to(tl.int32)) >= k, guess, kth)
    n_ties = k - tl.sum((keys > kth).to(tl.int32))
    is_kept = (keys > kth) | ((keys == kth) & (tl.cumsum((keys == kth).to(tl.int32)) <= n_ties))
    return is_kept, tl.cumsum(is_kept.to(tl.int32)) - 1


@triton.jit
def _group_maxima(
    maxima, z, width, n_groups,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BITS: tl.constexpr, INFINITY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    floats = tl.load(z + row * width + columns, columns < width)
    largest = tl.max(_keys(floats, columns < width, BITS, INFINITY), 1)
    tl.store(maxima + row * n_groups + groups, largest, groups < n_groups)


@triton.jit
def _top_k(
    values, indices, maxima, z, width, n_groups, k,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, K: tl.constexpr,
    BITS: tl.constexpr, INFINITY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, GROUPS)
    keys = tl.load(maxima + row * n_groups + groups, groups < n_groups, -(2 ** (BITS - 1)))
    is_kept, places = _search(keys, k, BITS)
    # The best groups change hands among the threads in memory that is not needed any more.
    tl.debug_barrier()
    tl.store(maxima + row * n_groups + places, groups, is_kept)
    tl.debug_barrier()
    slots = tl.arange(0, K * SIZE)
    best = tl.load(maxima + row * n_groups + slots // SIZE, slots < k * SIZE, 0)
    columns = best * SIZE + slots % SIZE
    inside = (slots < k * SIZE) & (columns < width)
    floats = tl.load(z + row * width + columns, inside)
    is_top, ranks = _search(_keys(floats, inside, BITS, INFINITY), k, BITS)
    tl.store(values + row * k + ranks, floats, is_top)
    tl.store(indices + row * k + ranks, columns, is_top)


def suits_top_k(z: Tensor, k: int) -> bool:
    size = _group_size(z.shape[1], k)
    n_searched = max(z.shape[1] / size, k * size)
    return z.dtype in _BITS_OF_INFINITY and z.numel() > 0 and k > 0 and n_searched <= _MAX_SEARCHED


def top_k(z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Values and indices (rows, k), in the order of the indices. It has no gradient."""
    (n_rows, width), size = z.shape, _group_size(z.shape[1], k)
    n_groups = triton.cdiv(width, size)
    bits = z.detach().contiguous().view(torch.int32 if z.itemsize == 4 else torch.int16)
    maxima = z.new_empty(n_rows, n_groups, dtype=torch.int32)
    shared = {"SIZE": size, "BITS": 8 * z.itemsize, "INFINITY": _BITS_OF_INFINITY[z.dtype]}
    with torch.cuda.device(z.get_device()):
        at_once = 4096 // size
        _group_maxima[n_rows, triton.cdiv(n_groups, at_once)](
            maxima, bits, width, n_groups, GROUPS=at_once, **shared
        )
        values, indices = bits.new_empty(n_rows, k), z.new_empty(n_rows, k, dtype=torch.long)
        padded_groups, padded_k = triton.next_power_of_2(n_groups), triton.next_power_of_2(k)
        _top_k[(n_rows,)](
            *(values, indices, maxima, bits, width, n_groups, k),
            GROUPS=padded_groups,
            K=padded_k,
            num_warps=max(1, max(padded_groups, padded_k * size) // _KEYS_PER_WARP),
            **shared,
        )
    return values.view(z.dtype), indices


def _group_size(width: int, k: int) -> int:
    """The power of two with which both searches are about as large. There are k groups or more."""
    return 2 ** ((2 * width // max(1, k)).bit_length() - 1 >> 1)
