"""Run many nearly equal prompts, and many edits of each, without repeating any work.

The tokens that all prompts share run once. The rest of a prompt runs once, up to its tail, which is
usually the last token. The tail then runs with all its edits in one pass: each edit is a row of the
batch, which branches off the unedited row at the first layer that it touches. Nothing is padded, so
recurrent layers see what they would see alone.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.models.inner_parts import inner_parts, watch_attention
from sae_lens_transcoders.models.points import Point
from sae_lens_transcoders.models.shared_prefix import SharedPrefix
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.layer_state import FeatureEdit
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.sites import Site, mlp_site

ROW_TOKEN_BUDGET = 2**17
"""Rows x prompt length in one pass: each row needs its own copy of one layer's cache."""


class Part(NamedTuple):
    """An activation of the last token.

    "heads" is all heads' outputs side by side, "neurons" an MLP's hidden layer, "mlp" its output,
    "pattern" the attention (heads, keys), and "final" the stream before the final norm.
    """

    kind: Literal["heads", "neurons", "mlp", "pattern", "final"]
    layer: int


Parts = dict[Part, Tensor]
Edit = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Variant:
    """The edits of one row, by layer."""

    residual: Mapping[int, Edit] = field(default_factory=dict)
    """Of a block's input at the tail, (tail, d_model)."""
    features: Mapping[int, FeatureEdit] = field(default_factory=dict)
    """At the last token, like `parts`."""
    parts: Mapping[Part, Edit] = field(default_factory=dict)

    @property
    def first_layer(self) -> int:
        return min(
            [*self.residual, *self.features, *(part.layer for part in self.parts)], default=0
        )


class Trace(NamedTuple):
    """The first row's tail, in float32 on the CPU.

    `block_input`, x and y are (layers, 2, d_model): at the tail's first token, and at its last.
    """

    logits: Tensor
    """(vocabulary,), at the last token"""
    block_input: Tensor
    x: Tensor
    y: Tensor
    parts: Parts


class BranchRunner:
    def __init__(self, replacement: ReplacementModel, shared: list[int]) -> None:
        """Prompts that start with the `shared` tokens, or with some of them, run faster."""
        self._replacement, model = replacement, replacement.adapter
        if model.hugging_face is None:
            raise ValueError(
                "This analysis runs on a TransformerBridge or a Hugging Face model. "
                f'Use sae_lens_transcoders.load_model("{model.name}").'
            )
        self.sites = [mlp_site(model, n, after_norm=True) for n in range(model.n_layers)]
        """Their y is what joins the residual stream, and their x what any transcoder reads."""
        for layer in replacement.transcoders.layers:
            self.sites[layer] = linear_site(replacement, layer)
        self.shared, self.inner_parts = SharedPrefix(model, shared), inner_parts(model)
        self.points = {Part("mlp", site.layer): site.write for site in self.sites}
        for layer, (heads, _, neurons) in enumerate(self.inner_parts):
            for part, module in ((Part("heads", layer), heads), (Part("neurons", layer), neurons)):
                self.points |= {part: Point(module, "input")} if module else {}
        self.points[Part("final", model.n_layers)] = Point(model.final_norm, "input")

    @classmethod
    def for_prompts(cls, replacement: ReplacementModel, prompts: list[list[int]]) -> BranchRunner:
        return cls(replacement, prompts[0][: prefix.common_length([one[:-1] for one in prompts])])

    @contextmanager
    def at(self, prompt: list[int], tail: int = 1) -> Iterator[Tail]:
        """Run a prompt up to its tail. A long tail, or a user's hooks, leave all of it to run."""
        model = self._replacement.adapter
        with model.exclusive_eval(), torch.inference_mode(False), torch.no_grad():
            if (in_parts := prefix.can_run_in_parts(model)) and tail <= prefix.MAX_EXTENSION:
                with self.shared.state_after(prompt[:-tail]) as state:
                    yield Tail(self._replacement, self, state, prompt, tail, tail, in_parts)
            else:
                yield Tail(self._replacement, self, None, prompt, len(prompt), tail, in_parts)

    def logits(self, prompt: list[int]) -> Tensor:
        """(vocabulary,), unedited, and from one pass if few tokens are new."""
        n_new = max(1, len(prompt) - self.shared.n_reused(prompt))
        with self.at(prompt, n_new if n_new <= prefix.MAX_EXTENSION else 1) as tail:
            return tail.logits()

    def sharing(self, tokens: list[int]) -> BranchRunner:
        """Another runner, which shares these tokens instead."""
        other, model = copy.copy(self), self._replacement.adapter
        with model.exclusive_eval(), torch.inference_mode(False):
            if prefix.can_run_in_parts(model):
                other.shared = self.shared.moved_to(tokens)
        return other


@dataclass(frozen=True)
class Tail:
    """A prompt whose last `n_to_run` tokens can be run again and again from `state`."""

    replacement: ReplacementModel
    runner: BranchRunner
    state: Any
    prompt: list[int]
    n_to_run: int
    length: int
    rows_join_late: bool

    def logits(self, n_rows: int = 1) -> Tensor:
        """(vocabulary,) at the last token, or (rows, vocabulary) if hooks have made several."""
        model, rows = (
            self.replacement.adapter,
            torch.tensor([self.prompt[-self.n_to_run :]] * n_rows),
        )
        hidden = model.hidden(partial(prefix.logits_after, model, self.state, rows))
        logits = model.readout(hidden[:, -1:])[:, 0].float().cpu()
        if not logits[0].isfinite().all():
            raise FloatingPointError("The model's logits are not finite. Is it in float16?")
        return logits.squeeze(0)

    def run(self, variants: Sequence[Variant] = ()) -> tuple[Trace, Tensor]:
        """The unedited trace, and each variant's logits (variants, vocabulary)."""
        order = sorted(range(len(variants)), key=lambda i: variants[i].first_layer)
        size, edited = max(1, ROW_TOKEN_BUDGET // max(len(self.prompt), 32 * self.n_to_run)), []
        for start in range(0, max(1, len(order)), size):
            trace, logits = self._run_rows(
                [Variant(), *(variants[i] for i in order[start : start + size])]
            )
            edited.append(logits[1:])
        return trace, torch.cat(edited)[torch.tensor(order, dtype=torch.long).argsort()]

    def trace(self, variant: Variant) -> Trace:
        return self._run_rows([variant])[0]

    def gradients(self, metric: Callable[[Tensor], Tensor], first_layer: int = 0) -> Parts:
        """Of a function of the last token's logits, at its parts from one layer up."""
        model, kept = self.replacement.adapter, Parts()

        def keep(part: Part, value: Tensor) -> Tensor:
            kept[part] = value if value.requires_grad else value.detach().requires_grad_()
            return kept[part].clone()  # which the model may change in place

        with ExitStack() as stack, torch.enable_grad(), model.without_weight_gradients():
            for part, point in self.runner.points.items():
                if part.layer >= first_layer:
                    stack.enter_context(point.attach(partial(keep, part)))
            value = metric(self.logits())
            found = torch.autograd.grad(value, list(kept.values()), materialize_grads=True)
        return {part: _last(one, self.n_to_run) for part, one in zip(kept, found, strict=True)}

    def _run_rows(self, variants: list[Variant]) -> tuple[Trace, Tensor]:
        """Row i has variant i's edits. It starts as a copy of row 0, which is traced."""
        replacement, model, ends = self.replacement, self.replacement.adapter, [-self.length, -1]
        seen, parts = {name: list[Tensor]() for name in ("block_input", "x", "y")}, Parts()

        def branch(layer: int, hidden: Tensor) -> Tensor:
            seen["block_input"].append(hidden[0, ends])
            n_new = sum(v.first_layer == layer for v in variants[1:]) if self.rows_join_late else 0
            hidden = torch.cat([hidden, hidden[:1].expand(n_new, -1, -1)])
            for row, variant in enumerate(variants):
                if edit := variant.residual.get(layer):
                    hidden[row, -self.length :] = edit(hidden[row, -self.length :])
            return hidden

        def edit_part(part: Part, value: Tensor) -> Tensor:
            edits = {row: one.parts[part] for row, one in enumerate(variants) if part in one.parts}
            rows = (value.clone() if edits else value).reshape(-1, self.n_to_run, value.shape[-1])
            for row, edit in edits.items():
                rows[row, -1] = edit(rows[row, -1])
            parts[part] = _last(rows, self.n_to_run)
            return rows.reshape(value.shape)

        def edit_features(site: Site, forward_pass: ForwardPass, y: Tensor) -> Tensor:
            seen["x"].append(forward_pass.x(site)[0, ends])
            seen["y"].append(y[0, ends])
            if site.layer not in replacement.transcoders.layers:
                return y
            state = replacement.state(forward_pass, site.layer)
            for row, variant in enumerate(variants):
                if edit := variant.features.get(site.layer):
                    mask = torch.zeros(y.shape[:2], dtype=torch.bool)
                    mask[row, -1] = True
                    state.edit(edit, mask)
            for source in replacement.sources(forward_pass, site.layer):
                y = forward_pass.write(source, site.layer, y)
            return y

        with ExitStack() as stack:
            for layer, block in enumerate(model.block_modules):
                stack.enter_context(Point(block, "input").attach(partial(branch, layer)))
            for part, point in self.runner.points.items():
                stack.enter_context(point.attach(partial(edit_part, part)))
            patterns = watch_attention(model, stack)
            actions = ((site, partial(edit_features, site)) for site in self.runner.sites)
            stack.enter_context(replacement.running(actions))
            logits = torch.atleast_2d(self.logits(1 if self.rows_join_late else len(variants)))
        for layer, own in patterns.items():  # a sliding window lacks the first keys
            parts[Part("pattern", layer)] = torch.nn.functional.pad(
                own, (len(self.prompt) - own.shape[1], 0)
            )
        block_input, x, y = (torch.stack([t.float().cpu() for t in own]) for own in seen.values())
        return Trace(logits[0], block_input, x, y, parts), logits


def _last(value: Tensor, length: int) -> Tensor:
    """The first row's last token. Some models flatten rows and positions into one axis."""
    return value.reshape(-1, value.shape[-1])[length - 1].to("cpu", torch.float32, copy=True)


def replacing(values: Tensor, where: Tensor | slice = slice(None)) -> Edit:
    """The edit that takes some entries from another run's values."""

    def edit(own: Tensor) -> Tensor:
        own = own.clone()
        own[..., where] = values[..., where].to(own)
        return own

    return edit


def adding(values: Tensor) -> Edit:
    return lambda own: (own + values.to(own.device)).to(own.dtype)


def linear_site(replacement: ReplacementModel, layer: int) -> Site:
    """The transcoder's site, if its output reaches the residual stream as other MLPs' y does."""
    site = replacement.writing_site(layer)
    if site.write != site.block.normed_y or site.gain != 1:
        raise ValueError(
            "The model norms or scales this transcoder's output before adding it, so its features "
            "have no fixed write along a vector. Explain without it, or use `trace_circuit`."
        )
    return site
