"""Dense matmul, through the faster of torch's two CPU libraries.

torch sends float32 matmuls to MKL, which does not use an AMD CPU's widest vector instructions.
oneDNN uses them on any CPU, at the same precision, and is also faster for a few rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_WEIGHTS = 2**16
"""For a smaller W, oneDNN's setup takes longer than the matmul itself."""
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
"""Without AVX-512, oneDNN is slower than MKL for a transposed view of W, and for many rows."""
_MANY_ROWS = 512


def linear(x: Tensor, W: Tensor, b: Tensor | None = None) -> Tensor:
    """`F.linear`: x W^T + b, for x (..., d) and W (n, d)."""
    if _suits_onednn(*(t for t in (W, x, b) if t is not None)):
        bias = None if b is None else b.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, W, bias, "none", [], "")
    return F.linear(x, W, b)


def uses_onednn() -> bool:
    # The operator is private, so a later torch may lack it.
    is_enabled = _HAS_BOTH and bool(torch.backends.mkldnn.enabled)
    return is_enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _suits_onednn(W: Tensor, x: Tensor, *bias: Tensor) -> bool:
    operands = (W, x, *bias)
    return (
        uses_onednn()
        and all(t.is_cpu and t.dtype == torch.float32 and t.numel() for t in operands)
        and W.numel() >= _MIN_WEIGHTS
        and (W.is_contiguous() or (_HAS_AVX512 and W.T.is_contiguous()))
        and (_HAS_AVX512 or x.numel() < _MANY_ROWS * x.shape[-1])
        and not torch.is_autocast_enabled("cpu")
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in operands))
    )
