"""A fix, as vectors that are added at some places in the model, and its harm to ordinary text."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.data.contexts import ContextStream, Layout
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.decisions.ablations import random_like
from sae_lens_transcoders.decisions.branches import BranchRunner, Part, Variant, adding
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.points import Point
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.replacement.interventions import amounts_by_layer
from sae_lens_transcoders.replacement.model import ReplacementModel

CONTEXT_SIZE = 128


@dataclass(frozen=True)
class Push:
    """By layer, what is added to the block's input, and to the MLP's output."""

    residual: dict[int, Tensor]
    mlp: dict[int, Tensor]

    @classmethod
    def of(cls, fix: Any, replacement: ReplacementModel) -> "Push":
        """From a `Vector`, or from amounts as for `steer`."""
        if isinstance(fix, Vector):
            fix.require_own_model(replacement.adapter)
            push = cls({fix.layer: fix.values.float().cpu()}, {})
        else:
            (transcoders := replacement.transcoders).require_some()
            named, writes = amounts_by_layer(transcoders, fix), {}
            for layer, numbers in transcoders.features(named).items():
                rows = transcoders.decoder_rows(layer, numbers, layer).detach().float().cpu()
                writes[layer] = torch.tensor(list(map(float, named[layer].values()))) @ rows
            push = cls({}, writes)
        if (
            not 0
            < sum(own.norm() for own in (*push.residual.values(), *push.mlp.values()))
            < torch.inf
        ):
            raise ValueError("The fix is zero, or not finite.")
        return push

    def control(self, seed: int) -> "Push":
        """Random vectors of the same norms, at the same places."""
        return Push(
            *(
                {n: random_like(v, 1, 1000 * seed + n)[0] for n, v in own.items()}
                for own in (self.residual, self.mlp)
            )
        )

    def variant(self, strength: float) -> Variant:
        residual = {layer: adding(strength * own) for layer, own in self.residual.items()}
        return Variant(
            residual, parts={Part("mlp", n): adding(strength * own) for n, own in self.mlp.items()}
        )


def ordinary_text(model: ModelAdapter, source: Source, n_tokens: int) -> list[list[int]]:
    size = min(CONTEXT_SIZE, model.max_positions)
    layout = Layout.from_settings({"context_size": size}, model.tokenizer, model.max_positions)
    contexts = islice(ContextStream(source, layout), -(-n_tokens // size))
    if not (found := [one.tokens[:size] for one in contexts if len(one.tokens) > 2]):
        raise ValueError(f"{source} has no text to measure the harm on.")
    return found


@torch.no_grad()
def harm(
    model: ModelAdapter,
    runner: BranchRunner,
    push: Push,
    strengths: Sequence[float],
    context: list[int],
) -> Tensor:
    """(strengths, 2): the sums of the KL and of the added loss, with every token pushed."""
    points = {
        Point(model.block_modules[layer], "input"): own for layer, own in push.residual.items()
    }
    points |= {runner.points[Part("mlp", layer)]: own for layer, own in push.mlp.items()}
    tokens, is_pushed = torch.tensor([context]), (torch.arange(len(context)) > 0)[:, None]

    def log_probabilities(strength: float) -> Tensor:
        with ExitStack() as stack:
            for point, own in points.items():
                stack.enter_context(point.attach(adding(strength * own * is_pushed)))
            hidden = model.hidden(partial(model.logits, tokens))
        return model.readout(hidden[:, 1:-1])[0].float().log_softmax(-1).cpu()

    with model.exclusive_eval(), lower_blocks_once(model, min([*push.residual, *push.mlp])):
        p, sums = log_probabilities(0), []
        for q in map(log_probabilities, strengths):
            kl = F.kl_div(q, p, log_target=True, reduction="sum")
            sums.append([kl, F.nll_loss(q - p, tokens[0, 2:], reduction="sum")])
    return torch.tensor(sums)
