"""Run many nearly equal prompts, and many edits of each, without repeating any work.

The tokens that all prompts share run once. The rest of a prompt runs once, up to its tail, which is
usually the last token. The tail then runs with all its edits in one pass: each edit is a row of the
batch, which branches off the unedited row at the first layer that it touches. Nothing is padded, so
recurrent layers see what they would see alone.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from sae_lens_transcoders.models.parts import blocks_of, device_of
from sae_lens_transcoders.models.prefix_cache import branching
from sae_lens_transcoders.models.sites import Site, write_site

ROW_TOKEN_BUDGET = 2**17
"""Rows x prompt length in one pass: each row needs its own copy of one layer's cache."""


@dataclass(frozen=True)
class Variant:
    """Edits of the tail, by layer. Each takes and returns (tail, d_model)."""

    residual: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """Of a block's input."""
    mlp: Mapping[int, Callable[[Tensor, Tensor], Tensor]] = field(default_factory=dict)
    """Of an MLP's output, given x and y."""

    @property
    def first_layer(self) -> int:
        return min([*self.residual, *self.mlp], default=0)


class Trace(NamedTuple):
    """The unedited tail, in float32 on the CPU.

    All but the logits are (layers, 2, d_model): at the tail's first token, and at its last.
    """

    logits: Tensor
    """(vocabulary,), at the last token"""
    block_input: Tensor
    after_attention: Tensor
    x: Tensor
    y: Tensor


def common_length(prompts: Sequence[list[int]]) -> int:
    """How many tokens all the prompts have in common at their start."""
    columns = zip(*prompts, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


class PrefixRunner:
    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[list[int]], inputs: Iterable[Site] = ()
    ) -> None:
        """`inputs` are sites that take their x elsewhere than at the MLP's input."""
        self.model, self._blocks = model, blocks_of(model)
        self._sites = [write_site(model, layer) for layer in range(len(self._blocks))]
        for site in inputs:
            self._sites[site.layer] = replace(self._sites[site.layer], x_point=site.x_point)
        self._shared = prompts[0][: common_length([prompt[:-1] for prompt in prompts])]
        self._shared_cache = self._extended(None, self._shared)

    @torch.no_grad()
    def run(
        self, prompt: list[int], variants: Sequence[Variant] = (), tail: int = 1
    ) -> tuple[Trace, Tensor]:
        """The unedited trace, and each variant's logits (variants, vocabulary)."""
        head = prompt[:-tail]
        if head[: len(self._shared)] == self._shared:
            cache = self._extended(self._shared_cache, head[len(self._shared) :])
        else:
            cache = self._extended(None, head)
        order = sorted(range(len(variants)), key=lambda i: variants[i].first_layer)
        size = max(1, ROW_TOKEN_BUDGET // max(len(prompt), 32 * tail))
        logits = torch.empty(len(variants), self.model.config.get_text_config().vocab_size)
        for start in range(0, max(1, len(order)), size):
            some = order[start : start + size]
            trace, logits[some] = self._run_tail(cache, prompt[-tail:], [variants[i] for i in some])
        return trace, logits

    @torch.no_grad()
    def _extended(self, cache: Any, tokens: list[int]) -> Any:
        if not tokens:
            return cache
        ids = torch.tensor([tokens], device=device_of(self.model))
        cache = copy.deepcopy(cache)
        return self.model.base_model(ids, past_key_values=cache, use_cache=True).past_key_values

    def _run_tail(
        self, cache: Any, tail: list[int], variants: list[Variant]
    ) -> tuple[Trace, Tensor]:
        branches = _Branches(variants, device_of(self.model))
        with ExitStack() as stack:
            keep = stack.enter_context
            for layer, (block, site) in enumerate(zip(self._blocks, self._sites, strict=True)):
                keep(block.register_forward_pre_hook(partial(branches.before_block, layer)))
                keep(site.norm.register_forward_pre_hook(branches.before_norm))
                keep(site.watch_x(branches.inputs.append))
                y_module = self.model.get_submodule(site.y_hook)
                keep(y_module.register_forward_hook(partial(branches.at_y, site)))
            # After our hooks, so that it sees the rows that they add.
            own_cache = keep(branching(self.model, cache))
            logits = (
                self.model(
                    torch.tensor([tail], device=device_of(self.model)),
                    past_key_values=own_cache,
                    use_cache=cache is not None,
                    logits_to_keep=1,
                )
                .logits[:, -1]
                .float()
                .cpu()
            )
        seen = {name: torch.stack(parts).cpu() for name, parts in branches.seen.items()}
        return Trace(logits[0], **seen), logits[1:]


class _Branches:
    """The hooks of one pass. Row 0 is unedited, and row i + 1 is variant i."""

    def __init__(self, variants: list[Variant], device: torch.device) -> None:
        self._device = device
        self.inputs: list[Tensor] = []
        self._variants = variants
        self.seen: dict[str, list[Tensor]] = {name: [] for name in Trace._fields[1:]}

    def before_block(self, layer: int, _: Any, args: Any) -> Any:
        n_new = sum(variant.first_layer == layer for variant in self._variants)
        hidden = torch.cat([args[0], args[0][:1].expand(n_new, -1, -1)])
        self._record(block_input=hidden)
        for row, variant in enumerate(self._variants, 1):
            if layer in variant.residual:
                hidden[row] = variant.residual[layer](hidden[row])
        return hidden, *args[1:]

    def before_norm(self, _: Any, args: Any) -> None:
        self._record(after_attention=args[0])

    def at_y(self, site: Site, _: Any, __: Any, y: Tensor) -> Tensor:
        layer, x = site.layer, site.x_in(self.inputs)
        self._record(x=x, y=y)
        for row, variant in enumerate(self._variants, 1):
            if layer in variant.mlp:
                y[row] = variant.mlp[layer](x[row], y[row])
        return y

    def _record(self, **activations: Tensor) -> None:
        for name, value in activations.items():
            self.seen[name].append(value[0, [0, -1]].to(self._device, torch.float32))
