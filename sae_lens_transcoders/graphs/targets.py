"""What a graph explains. Every target is an affine function of one activation."""

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.replacement.model import ReplacementModel

MAX_TOKENS, ENOUGH_PROBABILITY = 10, 0.95


class Margin(NamedTuple):
    """One token's logit minus another's. By default the other is the likeliest of all the rest."""

    token: str | int
    against: str | int | None = None


class Preactivation(NamedTuple):
    """A feature's input to its activation function, at one position."""

    layer: int
    feature: int
    position: int = -1


@runtime_checkable
class Direction(Protocol):
    """A `Vector`: the input of block `layer` along `direction`, at the last position."""

    @property
    def layer(self) -> int: ...

    @property
    def direction(self) -> Tensor: ...

    def require_own_model(self, model: ModelAdapter) -> None: ...


TargetChoice = str | int | Margin | Preactivation | Direction | None


@dataclass(frozen=True)
class Target:
    """A choice of target, with all its defaults settled. A saved graph keeps these."""

    kind: Literal["logit", "direction", "feature"]
    label: str
    layer: int
    position: int
    weight: float = 1.0
    """Its share of the influence: among the likeliest tokens, its probability."""
    number: int = -1
    """The token or the feature."""
    against: int | None = None
    """For a logit, the token whose logit is subtracted. None stands for the mean of all."""
    probability: float = 1.0
    direction: tuple[float, ...] = ()

    def readout(self, replacement: ReplacementModel) -> tuple[Tensor, Tensor]:
        """The vector and bias that give its value from the activation that it reads."""
        if self.kind == "direction":
            return torch.tensor(self.direction), torch.zeros(())
        if self.kind == "feature":
            formula = replacement.transcoders.formula(self.layer)
            return formula.W_enc[self.number].float(), formula.b_enc[self.number].float()
        model, tokens = replacement.adapter, (self.number, self.against)
        own, other = (model.cached(t, partial(model.unembedding_row, t)) for t in tokens)
        return own[0] - other[0], own[1] - other[1]


def check_choice(choice: TargetChoice, replacement: ReplacementModel, length: int) -> Any:
    """Before the model runs. Gives a `Target`, or token ids that still need its logits."""
    model, lowest = replacement.adapter, min(replacement.transcoders.layers, default=0)
    match choice:
        case Preactivation(layer, feature, position):
            (number,) = replacement.transcoders.features({layer: [feature]})[layer].tolist()
            if not -length <= operator.index(position) < length:
                raise ValueError(f"The prompt has {length} tokens, and no position {position}.")
            return Target(
                "feature", f"Feature {layer}:{number}", layer, position % length, number=number
            )
        case Margin(token, against):
            ids = [
                None if one is None else token_id(model.tokenizer, one) for one in (token, against)
            ]
            if ids[0] == ids[1]:
                raise ValueError("A margin needs two different tokens.")
            return Margin(*ids)  # type: ignore[arg-type]
        case Direction():
            choice.require_own_model(model)
            if choice.layer <= lowest or not choice.direction.isfinite().all():
                raise ValueError(
                    f"The vector must not be zero, and must be read after layer {lowest}, the "
                    f"lowest with a transcoder. It is read before layer {choice.layer}."
                )
            values = tuple(choice.direction.tolist())
            return Target("direction", "The vector", choice.layer, length - 1, direction=values)
    is_id = type(choice) is int or getattr(choice, "ndim", None) == 0
    if not (is_id or isinstance(choice, str | None)):
        raise ValueError(
            f"A target is a token, a `Margin`, a `Preactivation` or a `Vector`, not {choice!r:.60}."
        )
    return None if choice is None else token_id(model.tokenizer, choice)


def resolve_targets(checked: Any, model: ModelAdapter, logits: Tensor, length: int) -> list[Target]:
    """`checked` is from `check_choice`, and `logits` (vocabulary,) are at the last position."""
    probabilities = logits.float().softmax(0)

    def logit(token: int, against: int | None = None, weight: float = 1.0) -> Target:
        label = " against ".join(
            f'"{model.tokenizer.decode([t])}"' for t in (token, against) if t is not None
        )
        place = model.n_layers, length - 1
        return Target("logit", label, *place, weight, token, against, float(probabilities[token]))

    match checked:
        case Target():
            return [checked]
        case Margin(int(token), against):
            rival = next(t for t in logits.topk(2).indices.tolist() if t != token)
            return [logit(token, rival if against is None else int(against))]
        case int():
            return [logit(checked)]
    top = probabilities.topk(min(MAX_TOKENS, len(logits)))
    n_tokens = 1 + int((top.values.cumsum(0) < ENOUGH_PROBABILITY).sum())
    return [logit(t, weight=float(probabilities[t])) for t in top.indices[:n_tokens].tolist()]
