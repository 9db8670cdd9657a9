"""Measure a contrast of prompts at their last token: the steps of Gong et al. (arXiv 2610.09624).

`observe` runs the training pairs once, and all that is fitted or selected comes from its result.
`intervene` runs the held-out pairs once, with every edit that is to be scored.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.pairs import Pair, read_pairs
from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.data.words import ROLES, spans_by_role
from sae_lens_transcoders.decisions.branches import (
    BranchRunner,
    Part,
    Parts,
    Trace,
    Variant,
    adding,
    linear_site,
)
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.models.identity import ModelIdentity
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders

Edits = Mapping[Any, Variant]


class Scores(NamedTuple):
    """How strongly the model predicts the token, for each pair."""

    logit: Tensor
    margin: Tensor
    """The token's logit minus the largest other logit."""

    @property
    def is_top(self) -> Tensor:
        return self.margin > 0


@dataclass(frozen=True)
class Side:
    """One side of some pairs. Activations are (pairs, layers, d_model), at the last token."""

    scores: Scores
    edited: dict[Hashable, Scores]
    block_input: Tensor
    x: Tensor
    y: Tensor
    parts: Parts
    """Each (pairs, ...). A pattern is summed by role: (pairs, heads, roles)."""
    gradients: Parts = field(default_factory=dict)
    """Of the margin, at the MLPs that have a transcoder."""
    traced: Parts = field(default_factory=dict)
    """The parts under the `traced` edit of `Contrast.intervene`."""

    def at(self, kept: Tensor) -> Side:
        return _combined([self], lambda own: own[0][kept])


@dataclass(frozen=True)
class Observation:
    pairs: list[Pair]
    clean: Side
    corrupt: Side
    contrast: Contrast

    def screened(self) -> Observation:
        """Only the pairs whose clean prompt gives the token, and whose corrupt one does not."""
        kept = self.clean.scores.is_top & ~self.corrupt.scores.is_top
        pairs = [pair for pair, is_kept in zip(self.pairs, kept, strict=True) if is_kept]
        return Observation(pairs, self.clean.at(kept), self.corrupt.at(kept), self.contrast)


class Contrast:
    """A model, some pairs, and the token that tells their two sides apart.

    Its observations hold scores (pairs,) and activations (pairs, layers, d_model). Their x is the
    MLP's input, except in the layers of `transcoders`, where it is whatever those read.
    """

    def __init__(
        self,
        model: nn.Module,
        pairs: Sequence[Pair] | Data,
        token: str | int,
        progress: bool = False,
        transcoders: Transcoders = (),
    ) -> None:
        self.replacement = ReplacementModel(model, transcoders)
        self.model, self.adapter, self._progress = model, self.replacement.adapter, progress
        self.tokenizer, self.residual_scale = self.adapter.tokenizer, self.adapter.residual_scale
        pairs = read_pairs(pairs, self.tokenizer, self.replacement.transcoders.template_date)
        self.token = token_id(self.tokenizer, token)
        self.training, self.held_out = split(pairs, self.adapter.max_positions)
        prompts = [prompt for pair in pairs for prompt in (pair.clean, pair.corrupt)]
        self.runner = BranchRunner.for_prompts(self.replacement, prompts)
        self._vocabulary = Vocabulary(self.tokenizer)

    def progress(self, items: Iterable[Any], title: str, unit: str = "pair") -> Iterable[Any]:
        return tqdm(items, desc=title, unit=unit, disable=not self._progress)

    def require_observed(self, transcoders: Transcoders) -> None:
        """Refuse transcoders whose x and y are not the ones that the observations hold."""
        other = ReplacementModel(self.model, transcoders)
        for layer in other.transcoders.layers:
            site, observed = linear_site(other, layer), self.runner.sites[layer]
            name = other.transcoders.at(layer).cfg.metadata.hook_name
            if site.read != observed.read or bool(site.normalise) != bool(observed.normalise):
                raise ValueError(
                    f"This transcoder reads {name}, "
                    "which was not observed. Give it to `Contrast` among its `transcoders`."
                )

    def observe(self, sweep: bool = True) -> Observation:
        """Run the training pairs. With `sweep`, also patch the clean state in at each layer."""
        if not self.training:
            raise ValueError(
                f"There are 0 training and {len(self.held_out)} held-out pairs, and each needs at "
                "least one."
            )
        layers = range(1, self.adapter.n_layers) if sweep else ()
        sweeping = partial(patches, layers=layers)
        return self._run(
            self.training,
            "Training pairs",
            {},
            sweeping,
            differentiate=self.replacement.transcoders.layers,
        )

    def differentiated(self, seen: Observation, layers: list[int]) -> Observation:
        """An observation with gradients at these layers. It runs the pairs again if need be."""
        if all(Part("mlp", layer) in seen.clean.gradients for layer in layers):
            return seen
        return self._run(seen.pairs, "Taking gradients", {}, lambda _: {}, differentiate=layers)

    def intervene(
        self,
        on_clean: Edits,
        on_corrupt: Callable[[Trace], Edits],
        again_on_clean: Callable[[Trace, Trace], Edits] | None = None,
        traced: Variant | None = None,
    ) -> Observation:
        """Run the held-out pairs with edits. `on_corrupt` gets the clean prompt's trace.

        `again_on_clean` gets both traces, at the cost of a second run. `traced` is an edit of the
        corrupt prompt under which its parts are recorded too.
        """
        return self._run(
            self.held_out, "Held-out pairs", on_clean, on_corrupt, again_on_clean, traced
        )

    def sweep_verb(self, pairs: Sequence[Pair]) -> Observation:
        """As `observe`, but patching the last token at which the prompts differ."""
        every_layer = partial(patches, layers=range(1, self.adapter.n_layers))
        return self._run(list(pairs), "Patching the verb", {}, every_layer, tail="verb")

    def fit_vector(self, seen: Observation, layer: int) -> Vector:
        """The mean difference, clean minus corrupt, of a block's input (d_model,)."""
        difference = seen.clean.block_input[:, layer] - seen.corrupt.block_input[:, layer]
        own = ModelIdentity.of(self.adapter, layer).to_metadata()
        facts: dict[str, Any] = own | {"model_name": public_name(own["model_name"])}
        return Vector(difference.mean(0), layer, **facts)

    def _run(
        self,
        pairs: list[Pair],
        title: str,
        on_clean: Edits,
        on_corrupt: Callable[[Trace], Edits],
        again_on_clean: Callable[[Trace, Trace], Edits] | None = None,
        traced: Variant | None = None,
        tail: Literal["last", "verb"] = "last",
        differentiate: Sequence[int] = (),
    ) -> Observation:
        cleans, corrupts = [], []
        for pair in self.progress(pairs, title):
            shortest = min(len(pair.clean), len(pair.corrupt))
            n_tail = 1 if tail == "last" else min(pair.shared_end + 1, shortest)
            run = partial(self._one, n_tail, differentiate)
            clean_trace, clean = run(pair.clean, on_clean)
            corrupt_trace, corrupt = run(pair.corrupt, on_corrupt(clean_trace), traced)
            if again_on_clean:
                clean.edited.update(
                    run(pair.clean, again_on_clean(clean_trace, corrupt_trace))[1].edited
                )
            cleans.append(clean)
            corrupts.append(corrupt)
        return Observation(
            pairs, _combined(cleans, torch.stack), _combined(corrupts, torch.stack), self
        )

    def _one(
        self,
        n_tail: int,
        differentiate: Sequence[int],
        prompt: list[int],
        edits: Edits,
        traced: Variant | None = None,
    ) -> tuple[Trace, Side]:
        with self.runner.at(prompt, n_tail) as tail:
            trace, logits = tail.run(list(edits.values()))
            gradients = (
                tail.gradients(margin_of(self.token), min(differentiate)) if differentiate else {}
            )
            under_edit = tail.trace(traced).parts if traced else {}
        gradients = {
            p: g for p, g in gradients.items() if p.layer in differentiate and p.kind != "heads"
        }
        edited = {name: scores_of(row, self.token) for name, row in zip(edits, logits, strict=True)}
        block_input, x, y = (own[:, -1].clone() for own in (trace.block_input, trace.x, trace.y))
        parts, under_edit = (
            self._kept(prompt, own, gradients) for own in (trace.parts, under_edit)
        )
        scores = scores_of(trace.logits, self.token)
        return trace, Side(scores, edited, block_input, x, y, parts, gradients, under_edit)

    def _kept(self, prompt: list[int], parts: Parts, gradients: Parts) -> Parts:
        """Patterns by role, and of the MLPs' large parts only those that have gradients."""
        roles = torch.zeros(len(prompt), len(ROLES))
        for span, role in spans_by_role(self._vocabulary.in_context(prompt)) if parts else ():
            roles[span.start : span.end, ROLES.index(role)] = 1
        return {
            part: own @ roles if part.kind == "pattern" else own
            for part, own in parts.items()
            if part.kind not in ("neurons", "mlp") or part in gradients
        }


def margin_of(token: int) -> Callable[[Tensor], Tensor]:
    return lambda logits: scores_of(logits, token).margin


def scores_of(logits: Tensor, token: int) -> Scores:
    """For logits (..., vocabulary)."""
    others = logits.index_fill(-1, torch.tensor([token], device=logits.device), -torch.inf)
    return Scores(logits[..., token].clone(), logits[..., token] - others.amax(-1))


def patches(clean: Trace, layers: Sequence[int]) -> Edits:
    """For each layer, the clean state copied in at the tail's first token."""

    def patch(layer: int, residual: Tensor) -> Tensor:
        return torch.cat([clean.block_input[layer, :1].to(residual), residual[1:]])

    return {layer: Variant(residual={layer: partial(patch, layer)}) for layer in layers}


def push(values: Tensor, layer: int) -> Variant:
    return Variant(residual={layer: adding(values)})


def split(pairs: Sequence[Pair], longest: int) -> tuple[list[Pair], list[Pair]]:
    """The training and the held-out pairs, checked."""
    training, held_out = ([p for p in pairs if p.held_out == side] for side in (False, True))
    if not held_out:
        raise ValueError(
            f"There are {len(training)} training and {len(held_out)} held-out pairs, "
            "and each needs at least one."
        )
    trained_on = {(tuple(pair.clean), tuple(pair.corrupt)): pair for pair in training}
    for pair in pairs:
        if (length := max(len(pair.clean), len(pair.corrupt))) > longest:
            raise ValueError(f"Pair {pair.id} has {length} tokens; the model reads only {longest}.")
        if pair.held_out and (twin := trained_on.get((tuple(pair.clean), tuple(pair.corrupt)))):
            raise ValueError(f"The held-out pair {pair.id} repeats the training pair {twin.id}.")
    return training, held_out


def _combined(values: list[Any], combine: Callable[[list[Tensor]], Tensor]) -> Any:
    """Of some `Side`s, or some of their fields: one whose tensors are `combine`d from theirs."""
    match first := values[0]:
        case Side():
            return Side(
                *(_combined([getattr(v, f.name) for v in values], combine) for f in fields(Side))
            )
        case Scores():
            return Scores(*(combine(list(own)) for own in zip(*values, strict=True)))
        case dict():
            return {name: _combined([one[name] for one in values], combine) for name in first}
    return combine(values)
