"""Ablations that change the whole prompt: its scaffold, or a direction at every token and layer."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sae_lens_transcoders.data.vocabulary import Vocabulary
from sae_lens_transcoders.data.words import Role, content_of, spans_by_role, without
from sae_lens_transcoders.decisions import intervals
from sae_lens_transcoders.decisions.branches import BranchRunner
from sae_lens_transcoders.decisions.contrast import Contrast, scores_of
from sae_lens_transcoders.decisions.intervals import Estimate
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.models.points import Point

SCAFFOLD: tuple[Role, ...] = ("system text", "tool schemas", "format text")
FILLER = " ."


@dataclass(frozen=True)
class Ablation:
    """The token's probability and margin on all held-out prompts, screened or not."""

    name: str
    clean_probability: Estimate
    corrupt_probability: Estimate
    clean_margin: Estimate
    corrupt_margin: Estimate


def ablate_scaffold(contrast: Contrast) -> list[Ablation]:
    """Delete the system text, the schemas or the format text, or put filler in its place."""
    vocabulary, found = Vocabulary(contrast.tokenizer), [_measure(contrast, "nothing")]
    filler = contrast.tokenizer(FILLER, add_special_tokens=False)["input_ids"][-1]

    def edit(role: Role, fills: bool, prompt: list[int]) -> list[int]:
        tokens = vocabulary.in_context(prompt)
        places = {
            at for s, own in spans_by_role(tokens) if own == role for at in content_of(tokens, s)
        }
        filled = [filler if at in places else token for at, token in enumerate(prompt)]
        return filled if fills else without(prompt, list(places))

    for role in SCAFFOLD:
        if any(edit(role, False, pair.clean) != pair.clean for pair in contrast.held_out):
            found.append(_measure(contrast, f"{role}, deleted", partial(edit, role, False)))
            found.append(_measure(contrast, f"{role}, as filler", partial(edit, role, True)))
    return found


def ablate_direction(contrast: Contrast, vector: Vector) -> list[Ablation]:
    """Project the vector's direction out of the stream everywhere, and then a random one."""
    model, found = contrast.adapter, []
    vector.require_own_model(model)

    def project_out(direction: Tensor, stream: Tensor) -> Tensor:
        u = direction.to(stream.device)
        return (stream - (stream.float() @ u)[..., None] * u).to(stream.dtype)

    (random,) = random_like(vector.direction, 1)
    for name, direction in (
        ("the vector's direction", vector.direction),
        ("a random direction", random),
    ):
        with model.exclusive_eval(), ExitStack() as stack:
            for module in (*model.block_modules, model.final_norm):
                stack.enter_context(Point(module, "input").attach(partial(project_out, direction)))
            found.append(_measure(contrast, name))
    return found


def random_like(values: Tensor, count: int, seed: int = 0) -> Tensor:
    """(count, width): Gaussian vectors of the same norm, orthogonal to it."""
    u = torch.nn.functional.normalize(values.float().cpu(), dim=0)
    noise = torch.randn(count, len(u), generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.normalize(noise - (noise @ u)[:, None] * u, dim=1) * float(
        values.norm()
    )


def _measure(
    contrast: Contrast, name: str, edit: Callable[[list[int]], list[int]] = list
) -> Ablation:
    prompts = [edit(prompt) for pair in contrast.held_out for prompt in (pair.clean, pair.corrupt)]
    runner, probabilities, margins = BranchRunner.for_prompts(contrast.replacement, prompts), [], []
    for logits in map(runner.logits, contrast.progress(prompts, f"Ablating {name}", "prompt")):
        probabilities.append(logits.softmax(0)[contrast.token])
        margins.append(scores_of(logits, contrast.token).margin)
    sides = probabilities[::2], probabilities[1::2], margins[::2], margins[1::2]
    return Ablation(name, *(intervals.mean(torch.stack(side)) for side in sides))
