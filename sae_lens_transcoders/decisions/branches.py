"""Run many nearly equal prompts, and many edits of each, without repeating any work.

The tokens that all prompts share run once. The rest of a prompt runs once, up to its tail, which is
usually the last token. The tail then runs with all its edits in one pass: each edit is a row of the
batch, which branches off the unedited row at the first layer that it touches. Nothing is padded, so
recurrent layers see what they would see alone.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.models.points import Point
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.layer_state import FeatureEdit
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.sites import Site, mlp_site

ROW_TOKEN_BUDGET = 2**17
"""Rows x prompt length in one pass: each row needs its own copy of one layer's cache."""


@dataclass(frozen=True)
class Variant:
    """The edits of one row, by layer."""

    residual: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """Of a block's input at the tail, (tail, d_model)."""
    features: Mapping[int, FeatureEdit] = field(default_factory=dict)
    """At the last token."""

    @property
    def first_layer(self) -> int:
        return min([*self.residual, *self.features], default=0)


class Trace(NamedTuple):
    """The unedited tail, in float32 on the CPU.

    All but the logits are (layers, 2, d_model): at the tail's first token, and at its last.
    """

    logits: Tensor
    """(vocabulary,), at the last token"""
    block_input: Tensor
    x: Tensor
    y: Tensor


class BranchRunner:
    def __init__(self, replacement: ReplacementModel, prompts: Sequence[list[int]]) -> None:
        self._replacement, self._model = replacement, replacement.adapter
        self.sites = [
            mlp_site(self._model, n, after_norm=True) for n in range(self._model.n_layers)
        ]
        """Their y is what joins the residual stream, and their x what any transcoder reads."""
        for layer in replacement.transcoders.layers:
            self.sites[layer] = linear_site(replacement, layer)
        self._shared = prompts[0][: prefix.common_length([prompt[:-1] for prompt in prompts])]

    @torch.no_grad()
    def run(
        self, prompt: list[int], variants: Sequence[Variant], tail: int, in_parts: bool
    ) -> tuple[Trace, Tensor]:
        """The unedited trace, and each variant's logits (variants, vocabulary).

        A long tail runs as part of the whole prompt. Without `in_parts`, no work is shared at all.
        """
        n_run = tail if in_parts and tail <= prefix.MAX_EXTENSION else len(prompt)
        head = prompt[:-n_run]
        n_shared = len(self._shared) if head[: len(self._shared)] == self._shared else 0
        order = sorted(range(len(variants)), key=lambda i: variants[i].first_layer)
        size, edited = max(1, ROW_TOKEN_BUDGET // max(len(prompt), 32 * n_run)), []
        with prefix.borrowed(self._shared_state if n_shared else None) as state:
            state = prefix.extended(self._model, state, head[n_shared:])
            for start in range(0, max(1, len(order)), size):
                some = [variants[i] for i in order[start : start + size]]
                trace, logits = self._run_rows(state, prompt[-n_run:], some, tail, in_parts)
                edited.append(logits)
        return trace, torch.cat(edited)[torch.tensor(order, dtype=torch.long).argsort()]

    @cached_property
    def _shared_state(self) -> Any:
        return prefix.extended(self._model, None, self._shared)

    def _run_rows(
        self, state: Any, tokens: list[int], variants: list[Variant], tail: int, in_parts: bool
    ) -> tuple[Trace, Tensor]:
        """Row 0 is unedited, and row i + 1 is variant i."""
        replacement, ends = self._replacement, [-tail, -1]
        seen: dict[str, list[Tensor]] = {name: [] for name in Trace._fields[1:]}

        def branch(layer: int, hidden: Tensor) -> Tensor:
            seen["block_input"].append(hidden[0, ends])
            n_new = sum(variant.first_layer == layer for variant in variants) if in_parts else 0
            hidden = torch.cat([hidden, hidden[:1].expand(n_new, -1, -1)])
            for row, variant in enumerate(variants, 1):
                if layer in variant.residual:
                    hidden[row, -tail:] = variant.residual[layer](hidden[row, -tail:])
            return hidden

        def edit(site: Site, forward_pass: ForwardPass, y: Tensor) -> Tensor:
            seen["x"].append(forward_pass.x(site)[0, ends])
            seen["y"].append(y[0, ends])
            for row, variant in enumerate(variants, 1):
                if site.layer in variant.features:
                    mask = torch.zeros(y.shape[:2], dtype=torch.bool)
                    mask[row, -1] = True
                    replacement.state(forward_pass, site.layer).edit(
                        variant.features[site.layer], mask
                    )
            if site.layer not in replacement.transcoders.layers:
                return y
            return forward_pass.write(replacement.state(forward_pass, site.layer), site.layer, y)

        with ExitStack() as stack:
            for layer, block in enumerate(self._model.block_modules):
                stack.enter_context(Point(block, "input").attach(partial(branch, layer)))
            stack.enter_context(replacement.running((s, partial(edit, s)) for s in self.sites))
            rows = torch.tensor([tokens] * (1 if in_parts else 1 + len(variants)))
            forward = partial(prefix.logits_after, self._model, state, rows)
            hidden = self._model.hidden(forward)
        logits = self._model.readout(hidden[:, -1:])[:, 0].float().cpu()
        stacked = (torch.stack([t.float().cpu() for t in parts]) for parts in seen.values())
        return Trace(logits[0], *stacked), logits[1:]


def linear_site(replacement: ReplacementModel, layer: int) -> Site:
    """The transcoder's site, if its output reaches the residual stream as other MLPs' y does."""
    replacement.transcoders.require_per_layer()
    site = replacement.writing_site(layer)
    if site.write != site.block.normed_y or site.gain != 1:
        raise ValueError(
            "The model norms or scales this transcoder's output before adding it, so its features "
            "have no fixed write along a vector. Explain without it, or use `trace_circuit`."
        )
    return site
