"""Qwen3.5's linear attention, the gated delta rule (arXiv 2412.06464), made linear in its values.

Queries, keys, the write strengths beta and the decay are held, as are the gates. The convolution
over the values stays live. In a chunk of tokens that starts with state S, with G the running sum
of the log decay and D[t, s] = exp(G[t] - G[s]) for s <= t, a head then computes

    U = (I + strictly_lower(diag(beta) K K' * D))^-1 diag(beta) (V - exp(G) K S)
    output = exp(G) Q S + (Q K' * D) U
    next S = exp(G[-1]) S + (exp(G[-1] - G) K)' U

`backward` is the transpose of these lines, from the last chunk to the first.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.graphs.frozen.attention import HeadOutput, Values
from sae_lens_transcoders.graphs.frozen.parts import LowRank

CHUNK = 64


@dataclass(frozen=True)
class GatedDeltaNet:
    values: Values
    convolution: Tensor
    """(channels, kernel size), for the values' channels."""
    value_gate: Tensor
    """(position, channels): the sigmoid inside the values' SiLU."""
    queries: Tensor
    """(key heads, position, d_key), normalised and scaled, like `keys`."""
    keys: Tensor
    beta: Tensor
    """(heads, position), like `log_decay`."""
    log_decay: Tensor
    output: HeadOutput
    n_heads: int

    def backward(
        self, gradient: Tensor, bias: Tensor, into: Tensor, heads: Tensor | None = None
    ) -> None:
        n_targets, length, _ = gradient.shape
        at_heads = self.output.backward(gradient, bias, slice(length)).unflatten(
            2, (self.n_heads, -1)
        )
        at_heads = at_heads if heads is None else at_heads * heads[:, None, :, None]
        at_values = self._through_recurrence(at_heads.permute(2, 1, 0, 3).flatten(2))
        at_values = at_values.unflatten(2, (n_targets, -1)).permute(2, 1, 0, 3).flatten(2)
        at_values = at_values * self.value_gate[:length]
        before = at_values * self.convolution[:, -1]
        for lag in range(1, min(length, self.convolution.shape[1])):
            before[:, :-lag].addcmul_(at_values[:, lag:], self.convolution[:, -1 - lag])
        self.values.backward(before.contiguous(), bias, into)

    def backward_from(self, vectors: Tensor, positions: Tensor, bias: Tensor, into: Tensor) -> None:
        gradient = torch.zeros_like(into)
        gradient[torch.arange(len(vectors)), positions] = vectors
        self.backward(gradient, bias, into)

    def backward_low_rank(self, gradient: LowRank, bias: Tensor, into: Tensor) -> bool:
        return False  # its gates differ by position

    def _through_recurrence(self, at_output: Tensor) -> Tensor:
        """Both are (heads, position, targets x d_value)."""
        (n_heads, length, width), n_repeats = at_output.shape, self.n_heads // len(self.keys)
        at_values = torch.empty_like(at_output)
        at_state = at_output.new_zeros(n_heads, self.keys.shape[-1], width)
        for start in reversed(range(0, length, CHUNK)):
            chunk = slice(start, min(length, start + CHUNK))
            q, k = (t[:, chunk].repeat_interleave(n_repeats, 0) for t in (self.queries, self.keys))
            beta, total = self.beta[:, chunk, None], self.log_decay[:, chunk, None].cumsum(1)
            decay, last = (total - total.mT).tril().exp().tril(), total[:, -1:]
            at_updates = (q @ k.mT * decay).mT @ at_output[:, chunk]
            at_updates.baddbmm_(k * (last - total).exp(), at_state)
            system = (beta * (k @ k.mT) * decay).mT  # its diagonal is taken as ones
            solved = torch.linalg.solve_triangular(
                system, at_updates, upper=True, unitriangular=True
            )
            at_values[:, chunk] = own = beta * solved
            at_state = (last.exp() * at_state).baddbmm_((q * total.exp()).mT, at_output[:, chunk])
            at_state.baddbmm_((k * total.exp()).mT, own, alpha=-1)
        return at_values


def causal_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """Of x (position, channels), each channel with its own kernel in weight (channels, size)."""
    padded = F.pad(x.T, (weight.shape[1] - 1, 0))
    return F.conv1d(padded, weight[:, None], groups=len(weight)).T
