"""The transcoder's formula, which training, inference and the analyses all use:

code = activation(x W_enc^T + b_enc)
y = code W_dec + b_dec + x W_skip^T
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae_lens_transcoders.ops.code import Code, encode
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.select import Activation, Threshold, tokens_per_chunk


@dataclass(frozen=True)
class Formula:
    """A view of a transcoder's weights. `W_enc` and `W_dec` have one row for each feature."""

    W_enc: Tensor
    b_enc: Tensor
    W_dec: Tensor
    b_dec: Tensor
    W_skip: Tensor | None
    activation: Activation
    product_dtype: torch.dtype | None = None
    """The precision of the dense products; by default that of the weights."""

    def chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        """x (..., d_in) as (tokens, d_in) beside the weights, in parts small enough to encode."""
        x = x.reshape(-1, x.shape[-1]).to(self.W_dec)
        return x.split(tokens_per_chunk(len(self.W_dec), x.device))

    def encode(self, x: Tensor) -> Code:
        return encode(x, self.W_enc, self.b_enc, self.activation, self.product_dtype)

    def decode(self, code: Code, x: Tensor) -> Tensor:
        """(tokens, d_out). Only a skip connection reads x."""
        return code.decode(self.W_dec) + self.bias_and_skip(x)

    def bias_and_skip(self, x: Tensor) -> Tensor:
        if self.W_skip is None:
            return self.b_dec
        dtype = self.product_dtype or self.W_skip.dtype
        return self.b_dec + linear(x.to(dtype), self.W_skip.to(dtype)).to(self.b_dec.dtype)

    def activations(self, x: Tensor, features: Tensor) -> Tensor:
        """(tokens, len(features)). The gradient involves only these features' weights."""
        x = x.to(self.W_dec)
        z = x @ self.W_enc[features].T + self.b_enc[features]
        if isinstance(self.activation, Threshold):
            floor = self.activation.floor
            return z * Threshold(floor[features] if isinstance(floor, Tensor) else floor).keeps(z)
        with torch.no_grad():  # whether a feature is among the top k depends on all the others
            is_active = torch.cat([self.encode(part).of(features) != 0 for part in self.chunks(x)])
        return z * is_active

    def decoder_rows(self, features: Tensor | slice) -> Tensor:
        """(features, d_out): what each feature writes for an activation of one."""
        return (
            self.W_dec[features]
            if isinstance(features, slice)
            else self.W_dec.index_select(0, features)
        )
