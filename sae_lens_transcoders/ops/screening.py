"""TopK for training on a CPU: find candidates with an 8-bit product, and score only those exactly.

The scores show how far the 8-bit values were off. If a feature that was no candidate could be among
a token's top k by an error of that size, the token is encoded again in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sae_lens_transcoders.ops.dense import uses_onednn
from sae_lens_transcoders.ops.select import TopK, largest_of_each_token
from sae_lens_transcoders.ops.sparse import Pattern, rows_per_block

SAFE_ERRORS = 3.0
"""How far the k-th score must be above the last candidate, in root mean square errors."""
_X_LEVELS, _W_LEVELS = 127, 63
"""AVX2 adds two products in 16 bits, which would overflow if W had all eight."""


@dataclass(frozen=True)
class ScreenedTopK(TopK):
    def largest(self, x: Tensor, W_enc: Tensor, b_enc: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if not is_worth_screening(x, W_enc, k):
            return super().largest(x, W_enc, b_enc, k)
        # With this many, about one token in a hundred is encoded again, which costs far more.
        product, n_candidates = _rough_product(x, W_enc, b_enc), k + k // 5 + 12
        rough, columns = largest_of_each_token(product, x, len(W_enc), n_candidates)
        scores = Pattern.of(columns, len(W_enc)).sample(x, W_enc).view_as(rough) + b_enc[columns]
        values, places = scores.topk(k, sorted=False)
        columns = columns.gather(1, places)
        error = (scores - rough).square().mean(1).sqrt()
        is_unsure = ~(values.amin(1) > rough.amin(1) + SAFE_ERRORS * error)  # as is a NaN
        if is_unsure.any():
            values[is_unsure], columns[is_unsure] = super().largest(x[is_unsure], W_enc, b_enc, k)
        return values, columns


def is_worth_screening(x: Tensor, W_enc: Tensor, k: int) -> bool:
    """Rounding W must pay off over many tokens, and scoring over many features."""
    is_large = len(x) >= 512 and len(W_enc) >= 64 * k and W_enc.numel() >= 2**21
    return is_large and x.is_cpu and x.dtype == torch.float32 and has_8_bit_products()


def has_8_bit_products() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    # The operator is private, so a later torch may lack it.
    return is_x86 and uses_onednn() and hasattr(torch.ops.onednn, "qlinear_pointwise")


def _rough_product(x: Tensor, W: Tensor, b: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives `linear(part, W, b)` for parts of x, with one scale for x and one for each row of W."""
    rounded, scales = torch.empty_like(W, dtype=torch.int8), W.new_empty(len(W))
    size = max(1, rows_per_block(W) // 4)
    for block, levels, scale in zip(
        *(one.split(size) for one in (W, rounded, scales)), strict=True
    ):
        scale.copy_(_largest_size(block) / _W_LEVELS)
        levels.copy_((block * scale.reciprocal()[:, None]).round_())
    packed = torch.ops.onednn.qlinear_prepack(rounded, None)
    weight = packed, scales, torch.zeros(len(W), dtype=torch.long), b.contiguous()
    # A few tokens with huge entries are clipped, and so encoded again, for the sake of the others.
    x_scale = float(_largest_size(x).nan_to_num(1).quantile(0.99)) / _X_LEVELS

    def product(part: Tensor) -> Tensor:
        levels = (part / x_scale + 128).round_().clamp_(0, 255).to(torch.uint8)
        output: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        return torch.ops.onednn.qlinear_pointwise(levels, x_scale, 128, *weight, *output)

    return product


def _largest_size(rows: Tensor) -> Tensor:
    return rows.amax(1).maximum(-rows.amin(1)).clamp_min(1e-30)
