"""Catch each layer's attention pattern in a real pass, whichever way the model computes it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sae_lens_transcoders.graphs.frozen.attention import Pattern, RecomputedPattern, StoredPattern

MAX_STORED_WEIGHTS = 2**21
"""In one layer. A larger pattern is recomputed from its queries and keys when it is needed."""


class PatternCatcher(TorchFunctionMode):
    """Watches torch's calls for a fused attention, or for queries times keys and a softmax."""

    def __init__(self, soft_cap: float | None) -> None:
        super().__init__()
        self._soft_cap = soft_cap
        self.pattern: Pattern | None = None
        self.n_heads = 0
        self.gate: Tensor | None = None
        """The output of a sigmoid after the pattern."""
        self._factors: tuple[Tensor, ...] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if func is F.scaled_dot_product_attention:
            self._from_fused(*args, **(kwargs or {}))
        elif name == "matmul" and self.pattern is None and args[0].ndim == 4:
            self._factors = args
        elif name == "softmax" and result.ndim > 2:
            self._from_softmax(args[0], result)
        elif name == "sigmoid" and self.pattern is not None:
            self.gate = result
        return result

    def _from_fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *_: Any,
        **options: Any,
    ) -> None:
        self.n_heads, length = query.shape[1:3]
        scale = options.get("scale") or query.shape[-1] ** -0.5
        window = length if attn_mask is None else _n_visible(attn_mask)
        self.pattern = RecomputedPattern(
            scale * query[0].float(), key[0].float().contiguous(), window
        )
        if self.n_heads * length**2 <= MAX_STORED_WEIGHTS:
            self.pattern = StoredPattern(self.pattern(slice(None), length))

    def _from_softmax(self, scores: Tensor, weights: Tensor) -> None:
        length = weights.shape[-2]
        weights = weights.reshape(-1, length, weights.shape[-1])[..., :length]  # less any sink
        self.n_heads = len(weights)
        if weights.numel() > MAX_STORED_WEIGHTS and self._factors:
            self.pattern = self._recomputed(scores.reshape(len(weights), length, -1)[..., :length])
            last = weights[:, -1:].float()
            tolerance = max(1e-4, 8 * torch.finfo(self._factors[0].dtype).eps)
            if (self.pattern(slice(-1, None), length) - last).norm() <= tolerance * last.norm():
                self._factors = ()
                return
        self.pattern, self._factors = StoredPattern(weights.float()), ()

    def _recomputed(self, scores: Tensor) -> RecomputedPattern:
        """The model's scale is whatever takes the last query's products to its scores."""
        queries, keys = self._factors[0][0].float(), self._factors[1][0].float().mT.contiguous()
        window, cap = _n_visible(scores), self._soft_cap
        products, wanted = (
            (queries[:, -1:] @ keys.mT)[:, 0, -window:],
            scores[:, -1, -window:].float(),
        )
        wanted = cap * (wanted / cap).atanh() if cap else wanted
        scale = (wanted * products).double().sum() / products.double().square().sum()
        return RecomputedPattern(float(scale) * queries, keys, window, cap)


def _n_visible(mask: Tensor) -> int:
    """How many keys the last query sees, by a boolean mask, an additive one, or masked scores."""
    last = mask.flatten(0, -3)[0, -1]
    return int((last if last.dtype == torch.bool else last > -1e4).sum())
