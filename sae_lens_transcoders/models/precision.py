"""How a model's matrices are multiplied: in float32, even if they are kept at 16 bits.

A CPU without bf16 instructions is several times slower at bf16, and a large model does not fit its
memory in float32. So each matrix is widened as it is used, a few rows at a time.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from sae_lens_transcoders.ops.dense import linear

_ROWS = 1024  # few enough to stay in a CPU's cache between widening and use


def has_bf16_instructions() -> bool:
    """False if torch cannot say, since float32 products are never far slower."""
    tests = (
        getattr(torch.cpu, f"_is_{name}_supported", bool) for name in ("avx512_bf16", "amx_tile")
    )
    return any(test() for test in tests)


def warn_of_16_bits(dtype: torch.dtype) -> None:
    if dtype.itemsize == 2:
        advice = "Load it with compute_in_float32=True to measure small effects."
        warnings.warn(f"The model computes in 16 bits. {advice}", stacklevel=4)


def use_fast_products(model: nn.Module) -> nn.Module:
    """In place. Results change by rounding, so it is for models that the user does not hold."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _FastLinear
    return model


class _FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def compute_in_float32(model: nn.Module) -> None:
    """Changes a Hugging Face model in place. Its activations and logits become float32."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _WideningLinear
        elif type(module) is nn.Embedding:
            module.__class__ = _WideningEmbedding
        elif not isinstance(module, _WideningLinear | _WideningEmbedding):
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.float()


class _WideningEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class _WideningLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = _WideningProduct.apply(input.float(), self.weight)
        return output if self.bias is None else output + self.bias


class _WideningProduct(torch.autograd.Function):
    """x W^T. Autograd's own would keep every widened matrix for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor) -> Tensor:
        ctx.save_for_backward(x, W)
        wide = x.new_empty(min(_ROWS, len(W)), W.shape[1])
        parts = [linear(x, wide[: len(rows)].copy_(rows)) for rows in W.split(_ROWS)]
        return torch.cat(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, Tensor | None]:
        x, W = ctx.saved_tensors
        parts = zip(grad.split(_ROWS, dim=-1), W.split(_ROWS), strict=True)
        grad_x = sum(part @ rows.float() for part, rows in parts)
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        return grad_x, (grad.reshape(-1, len(W)).T @ x.reshape(-1, W.shape[1])).to(W.dtype)
