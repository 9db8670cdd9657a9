"""Adam that computes a large weight's gradient as it updates it, so that none exists in full.

A feature's gradient is a weighted sum of a few tokens' rows. It is formed and applied for a block
of features at a time, which on a CPU stays in the cache. On request, a GPU does both in one kernel.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam

from sae_lens_transcoders.ops.code import Code, SparseCode
from sae_lens_transcoders.ops.sparse import kernels_for, rows_per_block

EPSILON = 1e-15
"""A rare feature's gradient is far below the usual 1e-8."""
FUSED_KERNEL = "SAE_LENS_TRANSCODERS_FUSED_ADAM"
"""Set to 1, it turns on the kernel, which has run only under Triton's interpreter."""


@dataclass(frozen=True)
class FactoredGradient:
    """`code.T @ dense + decay[:, None] * W`, for a weight W with one row for each feature."""

    code: Code
    dense: Tensor
    """(tokens, W's width)"""
    decay: Tensor | None = None
    """(features,), from a penalty on the rows' norms."""

    def blocks(self, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for rows, block in self.code.transposed_matmul(self.dense, rows_per_block(weight)):
            if self.decay is not None:
                block.addcmul_(self.decay[rows, None], weight[rows])
            yield rows, block


Gradient = Tensor | FactoredGradient


class Adam(torch.optim.Optimizer):
    """torch's Adam in its result. The caller counts the steps, and sets each weight's rate."""

    def __init__(self, weights: Iterable[Tensor], betas: tuple[float, float]) -> None:
        super().__init__(weights, {})
        self._betas, self._uses_kernel = betas, os.environ.get(FUSED_KERNEL) == "1"

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, gradients: Mapping[Tensor, Gradient], rates: Mapping[Tensor, float], n_done: int
    ) -> None:
        for weight in gradients:  # the one large allocation, which comes before any weight changes
            if not self.state[weight]:
                names = "exp_avg", "exp_avg_sq"
                self.state[weight] = {name: torch.zeros_like(weight) for name in names}
        for weight, gradient in gradients.items():
            state = self.state[weight]
            tensors, rate = (weight, state["exp_avg"], state["exp_avg_sq"]), rates[weight]
            if isinstance(gradient, Tensor):
                self._update(tensors, gradient, rate, n_done)
            elif not self._update_in_one_kernel(tensors, gradient, rate, n_done):
                for rows, block in gradient.blocks(weight):
                    self._update([tensor[rows] for tensor in tensors], block, rate, n_done)

    def _update(
        self, tensors: Iterable[Tensor], gradient: Tensor, rate: float, n_done: int
    ) -> None:
        weight, mean, mean_square = tensors
        adam(
            [weight],
            [gradient.contiguous()],
            [mean],
            [mean_square],
            [],
            [weight.new_full((), n_done)],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=rate,
            weight_decay=0.0,
            eps=EPSILON,
            maximize=False,
        )

    def _update_in_one_kernel(
        self, tensors: tuple[Tensor, ...], gradient: FactoredGradient, rate: float, n_done: int
    ) -> bool:
        """False if there is no kernel for this device or this code."""
        kernels, code = kernels_for(tensors[0].device.type), gradient.code
        if not (
            self._uses_kernel and kernels and isinstance(code, SparseCode) and len(code.values)
        ):
            return False
        pattern, order = code.pattern.transposed
        first, second = (1 - beta ** (n_done + 1) for beta in self._betas)
        factors = pattern.row_starts, pattern.columns, code.values[order], gradient.dense
        step_size, epsilon = rate * second**0.5 / first, EPSILON * second**0.5
        kernels.adam(*tensors, *factors, gradient.decay, *self._betas, step_size, epsilon)
        return True
