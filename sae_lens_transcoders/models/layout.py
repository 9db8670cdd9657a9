"""Find the parts of a decoder by watching one real forward pass, and check how they fit together.

Only the MLP and the attention are known by name. A norm is known by what flows through it: the
MLP's norm is the module whose output is the MLP's input, and so on. Every block must then satisfy

    block output = residual stream after attention + scale * (MLP output, after any norm)

which all analyses rely on. A model that does not is refused.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sae_lens_transcoders.models.points import Point, PointSide, StopForward, stop

MLP_NAMES = ("block_sparse_moe", "shared_mlp", "mlp", "feed_forward", "ffn", "mlp_block", "fc1")
"""Granite 4 with experts has the first two, and adds their outputs."""
_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "linear_attn", "mamba")
_LAST_PROJECTIONS = {
    "BloomBlock": "mlp.dense_4h_to_h",
    "MptBlock": "ffn.down_proj",
    "OPTDecoderLayer": "fc2",
    "XGLMDecoderLayer": "fc2",
}


@dataclass(frozen=True)
class BlockLayout:
    """The names of a block's children."""

    mlps: tuple[str, ...]
    attention: str | None
    attention_norm: str | None
    mlp_norm: str | None
    output_norm: str | None
    attention_output_norm: str | None
    is_parallel: bool
    last_projection: str | None
    """Where the MLP's output is taken, if no module returns it alone."""

    def run_mlp(self, block: Any, x: Tensor) -> Tensor:
        """y for x, both (batch, position, d_model)."""
        first, *others = (block.get_submodule(name) for name in self.mlps)
        if self.mlps == ("fc1",):  # OPT keeps its two matrices in the block itself
            return block.fc2(block.activation_fn(first(x))).view_as(x)
        if self.last_projection:  # BLOOM's and MPT's MLPs add the residual stream themselves
            return first(x, torch.zeros_like(x))
        outputs = (mlp(x) for mlp in (first, *others))
        y, *more = ((one[0] if isinstance(one, tuple) else one).view_as(x) for one in outputs)
        return sum(more, y)


@dataclass(frozen=True)
class ModelLayout:
    blocks: list[BlockLayout]
    final_norm: str | None
    logit_scale: float
    """What the model multiplies the unembedding's output by, before any soft cap."""


def unwrapped(module: nn.Module) -> nn.Module:
    """The Hugging Face module inside a bridge's wrapper, or the module itself."""
    return getattr(module, "original_component", module)


def mlp_names(block: nn.Module) -> tuple[str, ...]:
    children = dict(unwrapped(block).named_children())
    return tuple(name for name in MLP_NAMES if name in children)


class Recording:
    """The input and output of each part in one pass over a few tokens, as (tokens, width)."""

    N_TOKENS = 4

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        trunk: nn.Module,
        blocks: Sequence[nn.Module],
        unembedding: nn.Module,
    ) -> None:
        self.trunk, self.blocks, self.unembedding = trunk, blocks, unembedding
        self._seen: dict[Point, Tensor] = {}
        self.logits: Tensor | None = None
        parts = [part for block in blocks for part in unwrapped(block).modules()]
        with ExitStack() as stack, suppress(StopForward):
            for module in {*trunk.children(), *blocks, *parts, unembedding}:
                for point in (Point(module, "input"), Point(module)):
                    stack.enter_context(point.attach(partial(self._record, point)))
            if not list(unembedding.parameters()):  # a model that was cut short for training
                stack.enter_context(Point(unembedding, "input").attach(stop))
            self.logits = forward(torch.arange(1, 1 + self.N_TOKENS)[None])[0].cpu()

    def _record(self, point: Point, value: Tensor) -> None:
        if value.shape[:-1].numel() == self.N_TOKENS:
            self._seen[point] = value.reshape(self.N_TOKENS, -1).to("cpu", copy=True)

    def input(self, module: nn.Module) -> Tensor:
        return self._seen.get(Point(module, "input"), torch.empty(0))

    def output(self, module: nn.Module) -> Tensor:
        return self._seen.get(Point(module), torch.empty(0))

    def norm(self, parent: nn.Module, side: PointSide, value: Tensor) -> str | None:
        """The name of the child norm whose input or output is `value`."""
        for name, child in parent.named_children():
            seen = self._seen.get(Point(child, side))
            if "Norm" in type(child).__name__ and seen is not None and _equal(seen, value):
                return name
        return None


def read(recording: Recording, residual_scale: float, soft_cap: float | None) -> ModelLayout:
    """Raises a ValueError that says how the model differs from what we support."""
    if not (last_output := recording.output(recording.blocks[-1])).isfinite().all():
        raise FloatingPointError("The model's activations are not finite. Is it in float16?")
    blocks = [_read_block(recording, block, residual_scale) for block in recording.blocks]
    return ModelLayout(
        blocks,
        recording.norm(recording.trunk, "input", last_output),
        _logit_scale(recording, soft_cap),
    )


def _read_block(recording: Recording, block: nn.Module, residual_scale: float) -> BlockLayout:
    body = unwrapped(block)
    child = body.get_submodule
    if not (mlps := mlp_names(block)) or not len(x := recording.input(child(mlps[0]))):
        raise ValueError("a block has no MLP")
    projection = _LAST_PROJECTIONS.get(type(body).__name__)
    y, *more = (recording.output(child(name)) for name in ([projection] if projection else mlps))
    y, block_input = sum(more, y), recording.input(block)
    attention = next((name for name in _ATTENTION_NAMES if getattr(body, name, None)), None)
    attended = recording.output(child(attention)) if attention else torch.empty(0)
    mlp_norm, output_norm = recording.norm(body, "output", x), recording.norm(body, "input", y)
    stream = recording.input(child(mlp_norm)) if mlp_norm else x
    if is_parallel := bool(attention) and _equal(stream, block_input):
        stream = stream + attended
    written = recording.output(child(output_norm)) if output_norm else y
    if written.shape != x.shape or not _close(
        stream + residual_scale * written, recording.output(block)
    ):
        raise ValueError("a block does not simply add its MLP's output to the residual stream")
    return BlockLayout(
        mlps,
        attention,
        attention_norm=recording.norm(body, "input", block_input),
        mlp_norm=mlp_norm,
        output_norm=output_norm,
        attention_output_norm=recording.norm(body, "input", attended),
        is_parallel=is_parallel,
        last_projection=projection,
    )


def _logit_scale(recording: Recording, soft_cap: float | None) -> float:
    raw = recording.output(recording.unembedding)
    if recording.logits is None or _close(soft_capped(raw, soft_cap), recording.logits):
        return 1.0
    scale = float(recording.logits.double().norm() / raw.double().norm())
    if not _close(soft_capped(scale * raw, soft_cap), recording.logits):
        raise ValueError("its logits are not a multiple of its unembedding's output")
    return scale


def soft_capped(logits: Tensor, soft_cap: float | None) -> Tensor:
    return soft_cap * (logits / soft_cap).tanh() if soft_cap else logits


def _equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.to(b.dtype), b)


def _close(a: Tensor, b: Tensor) -> bool:
    """Whether they agree at every token, up to a few roundings."""
    tolerance = max(1e-5, *(2 * torch.finfo(one.dtype).eps for one in (a, b)))
    a, b = a.double(), b.double()
    return a.shape == b.shape and bool(((a - b).norm(dim=1) <= tolerance * b.norm(dim=1)).all())
