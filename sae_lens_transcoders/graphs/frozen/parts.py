"""A model made linear at one prompt, by holding what is not linear at the values that it had there.

Each part is an affine map, and only its transpose is written out: `backward` takes gradients
(targets, position, width) at its output and gives those at its input. It also adds to `bias`
(targets,) what its constant terms contribute, so that for the real input and output

    <gradient at output, output> = <gradient at input, input> + bias

Gradients may cover just the first positions, since no later one affects them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sae_lens_transcoders.models.layout import unwrapped
from sae_lens_transcoders.ops.dense import linear


class Projection(NamedTuple):
    """A linear layer. Its weight (outputs, inputs) is the model's own, at any dtype."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, module: nn.Linear | Conv1D) -> Projection:
        if module.weight.is_meta or not module.weight.is_floating_point():
            raise ValueError("A graph needs weights that are neither offloaded nor quantised.")
        return cls(module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias)

    def outputs(self, index: Tensor | slice) -> Projection:
        return Projection(self.weight[index], None if self.bias is None else self.bias[index])

    def backward(self, gradient: Tensor, bias: Tensor) -> Tensor:
        if self.bias is not None:
            bias += gradient.sum(1) @ self.bias.to(gradient)
        return linear(gradient, self.weight.to(gradient).T)


@dataclass(frozen=True)
class FrozenNorm:
    """(x - its mean, if it `centres`) * scale * gain + shift, with each position's scale held."""

    scale: Tensor
    """(position, 1)"""
    gain: Tensor
    shift: Tensor
    centres: bool

    @classmethod
    def of(cls, norm: nn.Module, x: Tensor, output: Tensor) -> FrozenNorm:
        """Norms store their gains in many ways, so we read them off three test inputs."""
        signs = 1 - 2 * (torch.arange(x.shape[-1], device=x.device) % 2)
        inputs = 100 * torch.stack([0 * signs, signs, signs.abs()])[None]
        shift, of_signs, of_ones = unwrapped(norm).forward(inputs.to(x.dtype))[0].float()
        gain = (of_signs - shift) * signs
        unit = cls(
            x.new_ones(len(x), 1).float(),
            gain,
            shift,
            bool((of_ones - shift).norm() < gain.norm() / 2),
        )
        scaled = unit.forward(x.float(), slice(None))
        scale = ((output - shift) * scaled).sum(1) / scaled.square().sum(1)
        return replace(unit, scale=scale.nan_to_num(0)[:, None])

    @classmethod
    def identity(cls, x: Tensor) -> FrozenNorm:
        ones = x.new_ones(x.shape[1], dtype=torch.float32)
        return cls(ones[:1].expand(len(x), 1), ones, 0 * ones, centres=False)

    def without_gain(self) -> FrozenNorm:
        return replace(self, gain=torch.ones_like(self.gain), shift=torch.zeros_like(self.shift))

    def forward(self, x: Tensor, positions: Tensor | slice | int) -> Tensor:
        """Without the shift."""
        return self._centred(x) * self.scale[positions] * self.gain

    def backward(
        self, gradient: Tensor, bias: Tensor, positions: Tensor | slice | None = None
    ) -> Tensor:
        """`positions` are those of the gradient's second axis, or else one for each target."""
        bias += gradient.sum(1) @ self.shift
        index = positions[:, None] if isinstance(positions, Tensor) else positions
        return self.fold(gradient).mul_(
            self.scale[slice(gradient.shape[1]) if index is None else index]
        )

    def fold(self, rows: Tensor) -> Tensor:
        """Fold the gain and the centring into weight rows. The caller applies the scale."""
        return self._centred(rows * self.gain)

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


@dataclass(frozen=True)
class LinearisedMlp:
    """RelP's rule (arXiv 2508.21258): hold each neuron's ratio of activation to pre-activation.

    In a gated MLP, the gate and the up projection get half of their product each.
    """

    ups: list[tuple[Projection, Tensor]]
    """Each with its ratios (position, 1 or 2, neurons): 2 if it holds both gate and up."""
    down: Projection

    @classmethod
    def of(
        cls, ups: list[tuple[Projection, Tensor]], down: Projection, hidden: Tensor
    ) -> LinearisedMlp:
        """`ups` come with their outputs. `hidden` (position, neurons) is the input of `down`."""
        n_factors = sum(z.shape[1] for _, z in ups) // hidden.shape[1]
        share = hidden.float()[:, None] / n_factors
        ratios = [
            (share / z.unflatten(1, (-1, hidden.shape[1]))).nan_to_num_(0, 0, 0) for _, z in ups
        ]
        return cls([(up, ratio) for (up, _), ratio in zip(ups, ratios, strict=True)], down)

    def backward(self, gradient: Tensor, bias: Tensor) -> Tensor:
        at_hidden = self.down.backward(gradient, bias)[:, :, None]
        first, *others = (
            up.backward((at_hidden * ratios[: gradient.shape[1]]).flatten(2), bias)
            for up, ratios in self.ups
        )
        return sum(others, first)


class LowRank(NamedTuple):
    """`coefficients` (targets, position, rank) @ `directions` (targets, rank, width)."""

    coefficients: Tensor
    directions: Tensor


class FrozenAttention(Protocol):
    """From a block's input to what its attention adds to the residual stream."""

    @property
    def n_heads(self) -> int: ...

    def backward(
        self, gradient: Tensor, bias: Tensor, into: Tensor, heads: Tensor | None = None
    ) -> None:
        """Adds the result to `into`, which may be `gradient`. `heads` masks (targets, heads)."""

    def backward_from(
        self, vectors: Tensor, positions: Tensor, bias: Tensor, into: Tensor
    ) -> LowRank | None:
        """The same for gradients that are `vectors` (targets, width) at `positions` alone.

        `into` must hold just those. Gives its new value in low rank too, if it has that form.
        """

    def backward_low_rank(self, gradient: LowRank, bias: Tensor, into: Tensor) -> bool:
        """The same for a gradient of low rank, if that is faster. Says whether it was done."""


@dataclass(frozen=True)
class FrozenBlock:
    attention: FrozenAttention
    mlp_norm: FrozenNorm
    mlp: LinearisedMlp | None
    """None for a mixture of experts, whose routing is not linearised."""
    output_norm: FrozenNorm | None
    is_parallel: bool
    """Whether the MLP reads the block's input, and not the stream after attention."""
    last_input: Tensor
    """The real residual stream before this block, at the last position."""
