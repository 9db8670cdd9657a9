"""Measure a contrast of prompts at their last token: the steps of Gong et al. (arXiv 2610.09624).

`observe` runs the training pairs once, and all that is fitted or selected comes from its result.
`intervene` runs the held-out pairs once, with every edit that is to be scored.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.pairs import Pair, read_pairs
from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.decisions.branches import BranchRunner, Trace, Variant, linear_site
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.models.identity import ModelIdentity
from sae_lens_transcoders.models.prefix import can_run_in_parts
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

    def at(self, index: Any) -> "Scores":
        return Scores(self.logit[index], self.margin[index])


@dataclass(frozen=True)
class Side:
    """One side of some pairs. Activations are (pairs, layers, d_model), at the last token."""

    scores: Scores
    edited: dict[Hashable, Scores]
    block_input: Tensor
    x: Tensor
    y: Tensor

    def at(self, kept: Tensor) -> "Side":
        edited = {name: scores.at(kept) for name, scores in self.edited.items()}
        activations = (t[kept] for t in (self.block_input, self.x, self.y))
        return Side(self.scores.at(kept), edited, *activations)


@dataclass(frozen=True)
class Observation:
    pairs: list[Pair]
    clean: Side
    corrupt: Side
    contrast: "Contrast"

    def screened(self) -> "Observation":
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
        if self.adapter.hugging_face is None:
            raise ValueError(
                "A contrast runs on a TransformerBridge or a Hugging Face model. "
                f'Use sae_lens_transcoders.load_model("{self.adapter.name}").'
            )
        self.tokenizer, self.residual_scale = self.adapter.tokenizer, self.adapter.residual_scale
        pairs = read_pairs(pairs, self.tokenizer, self.replacement.transcoders.template_date)
        self.token = token_id(self.tokenizer, token)
        self.training, self.held_out = split(pairs, self.adapter.max_positions)
        prompts = [prompt for pair in pairs for prompt in (pair.clean, pair.corrupt)]
        self._runner = BranchRunner(self.replacement, prompts)

    def require_observed(self, transcoders: Transcoders) -> None:
        """Refuse transcoders whose x and y are not the ones that the observations hold."""
        other = ReplacementModel(self.model, transcoders)
        for layer in other.transcoders.layers:
            site, observed = linear_site(other, layer), self._runner.sites[layer]
            name = other.transcoders.at(layer).cfg.metadata.hook_name
            if site.read != observed.read or bool(site.normalise) != bool(observed.normalise):
                raise ValueError(
                    f"This transcoder reads {name}, "
                    "which was not observed. Give it to `Contrast` among its `transcoders`."
                )

    def observe(self, sweep: bool = True) -> Observation:
        """Run the training pairs. With `sweep`, also patch the clean state in at each layer."""
        layers = range(1, self.adapter.n_layers) if sweep else ()
        return self._run(self.training, "Training pairs", {}, lambda clean: patches(clean, layers))

    def intervene(self, on_clean: Edits, on_corrupt: Callable[[Trace], Edits]) -> Observation:
        """Run the held-out pairs with edits. `on_corrupt` gets the clean prompt's trace."""
        return self._run(self.held_out, "Held-out pairs", on_clean, on_corrupt)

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
        tail: Literal["last", "verb"] = "last",
    ) -> Observation:
        cleans, corrupts = [], []
        with self.adapter.exclusive_eval():
            run = partial(self._one, can_run_in_parts(self.adapter))
            for pair in tqdm(pairs, desc=title, unit="pair", disable=not self._progress):
                shortest = min(len(pair.clean), len(pair.corrupt))
                n_tail = 1 if tail == "last" else min(pair.shared_end + 1, shortest)
                trace, side = run(pair.clean, on_clean, n_tail)
                cleans.append(side)
                corrupts.append(run(pair.corrupt, on_corrupt(trace), n_tail)[1])
        return Observation(pairs, _stacked(cleans), _stacked(corrupts), self)

    def _one(
        self, in_parts: bool, prompt: list[int], edits: Edits, tail: int
    ) -> tuple[Trace, Side]:
        trace, logits = self._runner.run(prompt, list(edits.values()), tail, in_parts)
        if not trace.logits.isfinite().all():
            raise FloatingPointError("The model's logits are not finite. Is it in float16?")
        edited = {name: scores_of(row, self.token) for name, row in zip(edits, logits, strict=True)}
        last_token = (activations[:, -1].clone() for activations in trace[1:])
        return trace, Side(scores_of(trace.logits, self.token), edited, *last_token)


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
    return Variant(residual={layer: lambda residual: residual + values.to(residual.device)})


def split(pairs: Sequence[Pair], longest: int) -> tuple[list[Pair], list[Pair]]:
    """The training and the held-out pairs, checked."""
    training, held_out = ([p for p in pairs if p.held_out == side] for side in (False, True))
    if not training or not held_out:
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


def _stacked(sides: list[Side]) -> Side:
    def stack(scores: list[Scores]) -> Scores:
        return Scores(*map(torch.stack, zip(*scores, strict=True)))

    edited = {name: stack([side.edited[name] for side in sides]) for name in sides[0].edited}
    activations = (torch.stack([getattr(s, name) for s in sides]) for name in Trace._fields[1:])
    return Side(stack([side.scores for side in sides]), edited, *activations)
