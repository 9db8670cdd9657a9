"""Run a prompt once, and freeze each block from the activations that it had."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sae_lens_transcoders.graphs.frozen.attention import HeadOutput, SoftmaxAttention, Values
from sae_lens_transcoders.graphs.frozen.delta_net import GatedDeltaNet, causal_convolution
from sae_lens_transcoders.graphs.frozen.parts import (
    FrozenAttention,
    FrozenBlock,
    FrozenNorm,
    LinearisedMlp,
    Projection,
)
from sae_lens_transcoders.graphs.frozen.patterns import PatternCatcher
from sae_lens_transcoders.models.adapter import Block, ModelAdapter
from sae_lens_transcoders.models.inner_parts import has_experts, linears
from sae_lens_transcoders.models.layout import unwrapped
from sae_lens_transcoders.models.points import Point

_VALUE_NAMES = ("v", "v_proj", "c_attn", "qkv_proj", "Wqkv", "query_key_value")


@dataclass(frozen=True)
class FrozenModel:
    blocks: list[FrozenBlock]
    final_norm: FrozenNorm
    residual_scale: float
    inputs: dict[int, Tensor]
    """By layer, the residual stream (position, d_model) before block 0 and the graph's first."""
    positional: Tensor | None
    """The part of the stream before block 0 that embeds the position, and not the token."""
    unfrozen_outputs: dict[int, Tensor]
    """By layer, the y of each MLP that is not linearised."""
    last_hidden: Tensor
    """The unembedding's input at the last position."""


def freeze(model: ModelAdapter, tokens: Tensor, first_layer: int) -> FrozenModel:
    length, seen = tokens.shape[1], dict[Point, Tensor]()
    recorders = [_BlockRecorder(model, model.block(n), length) for n in range(model.n_layers)]
    table = getattr(model.trunk, "wpe", None) or getattr(model.trunk, "embed_positions", None)
    entrances = {n: Point(model.block_modules[n], "input") for n in (0, first_layer)}
    final = Point(model.final_norm, "input")
    with ExitStack() as stack:
        for point in (*entrances.values(), final, *([Point(table)] if table else [])):
            stack.enter_context(point.attach(partial(_keep, seen, length, point)))
        for recorder in recorders:
            recorder.attach(stack)
        hidden = model.hidden(partial(model.logits, tokens))[0]
    return FrozenModel(
        [recorder.frozen for recorder in recorders],
        FrozenNorm.of(model.final_norm, seen[final], hidden),
        model.residual_scale,
        {layer: seen[point].float() for layer, point in entrances.items()},
        seen[Point(table)].float() if table else None,
        {n: one.y for n, one in enumerate(recorders) if one.frozen.mlp is None},
        hidden[-1].float(),
    )


def _keep(seen: dict[Point, Tensor], length: int, point: Point, value: Tensor) -> None:
    seen[point] = value.reshape(length, -1)


class _BlockRecorder:
    """Keeps a block's activations while it runs, and freezes it when it ends."""

    frozen: FrozenBlock
    y: Tensor

    def __init__(self, model: ModelAdapter, block: Block, length: int) -> None:
        if block.attention is None:
            raise ValueError(f"Layer {block.layer} of this model has no attention that we know.")
        self._model, self._block, self._attention, self._length = (
            model,
            block,
            block.attention,
            length,
        )
        self._seen: dict[Point, Tensor] = {}
        self._projections = linears(block.attention)
        self._has_experts = has_experts(block)
        others = () if self._has_experts else linears(block.module)
        self._mlp_projections = [module for module in others if module not in self._projections]
        self._head_norm = getattr(unwrapped(block.attention), "norm", None)
        config: Any = model.root.config
        self._catcher = PatternCatcher(
            getattr(config.get_text_config(), "attn_logit_softcapping", None)
        )

    def attach(self, stack: ExitStack) -> None:
        block, catching = self._block, stack.enter_context(ExitStack())
        norms = block.attention_norm, block.attention_output_norm, block.mlp_norm, block.output_norm
        parts = [
            *filter(None, (*norms, self._head_norm)),
            *self._projections,
            *self._mlp_projections,
        ]
        for module in {block.module, *block.mlps, *parts}:
            for point in (Point(module, "input"), Point(module)):
                stack.enter_context(point.attach(partial(_keep, self._seen, self._length, point)))

        def start_catching(_: Tensor) -> None:
            catching.enter_context(self._catcher)

        stack.enter_context(Point(self._attention, "input").attach(start_catching))
        stack.enter_context(Point(self._attention).attach(lambda _: catching.close()))
        stack.enter_context(Point(block.module).attach(self._freeze))

    def _input(self, module: nn.Module) -> Tensor:
        return self._seen[Point(module, "input")]

    def _fired(self, modules: Any) -> list[Any]:
        """Those of the modules that ran, in their order."""
        return [p.module for p in self._seen if p.side == "output" and p.module in modules]

    def _norm(self, norm: nn.Module | None) -> FrozenNorm | None:
        return (
            None
            if norm is None
            else FrozenNorm.of(norm, self._input(norm), self._seen[Point(norm)])
        )

    def _freeze(self, _: Tensor) -> None:
        block, stream = self._block, self._input(self._block.module)
        if self._has_experts:
            self.y = torch.stack([self._seen[Point(mlp)].float() for mlp in block.mlps]).sum(0)
        norms = block.attention_norm, block.attention_output_norm, block.mlp_norm, block.output_norm
        before_attention, after_attention, before_mlp, after_mlp = map(self._norm, norms)
        identity = FrozenNorm.identity(stream)
        self.frozen = FrozenBlock(
            self._frozen_attention(before_attention or identity, after_attention),
            before_mlp or identity,
            None if self._has_experts else self._linearised_mlp(),
            after_mlp,
            block.is_parallel,
            stream[-1].float().clone(),
        )
        self._seen.clear()

    def _linearised_mlp(self) -> LinearisedMlp:
        *ups, down = self._fired(self._mlp_projections)
        with_outputs = [(Projection.of(up), self._seen[Point(up)]) for up in ups]
        return LinearisedMlp.of(with_outputs, Projection.of(down), self._input(down))

    def _frozen_attention(
        self, norm: FrozenNorm, output_norm: FrozenNorm | None
    ) -> FrozenAttention:
        fired = {self._projections[module]: module for module in self._fired(self._projections)}
        pattern, gate, n_heads = self._catcher.pattern, self._catcher.gate, self._catcher.n_heads
        name = next((name for name in _VALUE_NAMES if name in fired), None)
        if "in_proj_qkv" not in fired and (pattern is None or name is None):
            raise ValueError(
                f"The attention of layer {self._block.layer} is not one that we can freeze: "
                "softmax attention in its sdpa or eager form, or Qwen3.5's linear attention."
            )
        last = Projection.of([*fired.values()][-1])
        output = partial(
            HeadOutput, projection=last, norm=output_norm, residual_scale=self._model.residual_scale
        )
        if pattern is None or name is None:
            return self._delta_net(fired, norm, output)
        values = _value_part(Projection.of(fired[name]), name, n_heads, last.weight.shape[1])
        gate = None if gate is None else gate.reshape(self._length, -1).float()
        return SoftmaxAttention(Values(norm, values), pattern, output(gate), n_heads)

    def _delta_net(self, fired: dict[str, Any], norm: FrozenNorm, output: Any) -> GatedDeltaNet:
        net: Any = unwrapped(self._attention)
        qkv, z, b, a = (
            self._seen[Point(fired[f"in_proj_{n}"])].float() for n in ("qkv", "z", "b", "a")
        )
        kernels, value_part = net.conv1d.weight[:, 0].float(), slice(2 * net.key_dim, None)
        convolved = causal_convolution(qkv, kernels)
        queries, keys = (
            F.silu(convolved[:, : value_part.start])
            .view(len(qkv), 2, net.num_k_heads, -1)
            .permute(1, 2, 0, 3)
        )
        queries, keys = (
            t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (queries, keys)
        )
        heads = self._input(net.norm).float().unflatten(1, (net.num_v_heads, -1))
        scale = (heads.square().mean(-1, keepdim=True) + net.layer_norm_epsilon).rsqrt()
        return GatedDeltaNet(
            Values(norm, Projection.of(fired["in_proj_qkv"]).outputs(value_part)),
            kernels[value_part],
            convolved[:, value_part].sigmoid(),
            queries * net.head_k_dim**-0.5,
            keys,
            b.sigmoid().T,
            (-net.A_log.float().exp() * F.softplus(a + net.dt_bias)).T,
            output((scale * net.norm.weight).flatten(1) * F.silu(z)),
            net.num_v_heads,
        )


def _value_part(projection: Projection, name: str, n_heads: int, heads_width: int) -> Projection:
    """The outputs that are values, of a layer that may also make the queries and the keys."""
    n_outputs = len(projection.weight)
    if name in ("v", "v_proj"):
        return projection
    if name == "query_key_value" and n_outputs == 3 * heads_width:  # head by head, as in Pythia
        return projection.outputs(torch.arange(n_outputs).view(n_heads, 3, -1)[:, 2].flatten())
    return projection.outputs(slice((n_outputs + heads_width) // 2, None))
