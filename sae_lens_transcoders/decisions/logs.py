"""Score the assistant's turns of a log. What a turn's prompt shares with the next runs once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from torch import nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.data.documents import naming, unless_bad
from sae_lens_transcoders.data.pairs import pair_template
from sae_lens_transcoders.data.rows import Data, Row, Source
from sae_lens_transcoders.data.turns import call_token, last_answer, rows_with, turns_of
from sae_lens_transcoders.decisions.branches import BranchRunner
from sae_lens_transcoders.decisions.contrast import scores_of
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.models.prefix import common_length
from sae_lens_transcoders.replacement.model import ReplacementModel


class LoggedTurn(NamedTuple):
    row: int
    """From 1."""
    turn: int
    called: bool | None
    prompt: list[int]


@dataclass(frozen=True)
class TurnScore:
    row: int
    turn: int
    n_tokens: int
    recorded_call: bool | None
    """None for a turn that is still to come."""
    probability: float
    margin: float
    along_vector: float | None


@dataclass(frozen=True)
class TurnReader:
    template: ChatTemplate
    token: int
    max_positions: int
    system: str | None
    tools: list[Any] | None

    @classmethod
    def of(
        cls,
        replacement: ReplacementModel,
        token: str | int | None,
        system: str | None,
        tools: list[Any] | None,
    ) -> TurnReader:
        template = pair_template(
            replacement.adapter.tokenizer, replacement.transcoders.template_date
        )
        return cls(
            template, call_token(template, token), replacement.adapter.max_positions, system, tools
        )

    def read(self, data: Data | Source, every_turn: bool) -> Iterator[LoggedTurn]:
        """All of each row's turns, or just its `last_answer`."""
        is_empty = True
        for number, row in enumerate(rows_with(data, self.system, self.tools), 1):
            with unless_bad(Source.of(data)):
                yield from (found := self._in_row(number, row, every_turn))
                is_empty = is_empty and not found
        if is_empty:
            raise ValueError(f"There is no turn of an assistant's to score in {Source.of(data)}.")

    def _in_row(self, number: int, row: Row, every_turn: bool) -> list[LoggedTurn]:
        turns = turns_of(row, self.template, self.token)
        with naming(row):
            turns = turns if every_turn else [last_answer(turns)]
        found = [LoggedTurn(number, one.number, one.called, one.prompt()) for one in turns]
        if (length := max((len(one.prompt) for one in found), default=0)) > self.max_positions:
            raise ValueError(
                f"{row.place} has {length} tokens, and the model reads only {self.max_positions}."
            )
        return found


def with_runners(
    runner: BranchRunner, turns: Iterable[LoggedTurn]
) -> Iterator[tuple[LoggedTurn, BranchRunner]]:
    """Each turn, with a runner that has the tokens which it shares with the next."""
    for turn, following in pairwise(chain(turns, [None])):
        assert turn is not None
        n_shared = common_length([turn.prompt[:-1], following.prompt]) if following else 0
        if n_shared > runner.shared.n_reused(turn.prompt[:-1]):
            runner = runner.sharing(turn.prompt[:n_shared])
        yield turn, runner


def score_turns(
    model: nn.Module,
    log: Data | Source,
    token: str | int | None = None,
    vector: Vector | None = None,
    *,
    system: str | None = None,
    tools: list[Any] | None = None,
    progress: bool = False,
) -> list[TurnScore]:
    """How near the model is to a call at every assistant turn of every conversation.

    Args:
        model: A TransformerBridge or a Hugging Face model.
        log: Any source of conversations.
        token: By default the token with which this model starts a tool call.
        vector: Also give the residual stream along its direction.
        system: A system prompt for the rows that have none, and `tools` likewise.
        progress: Show a progress bar.
    """
    replacement, scores = ReplacementModel(model), []
    if vector is not None:
        vector.require_own_model(replacement.adapter)
    reader, runner = TurnReader.of(replacement, token, system, tools), BranchRunner(replacement, [])
    turns = tqdm(reader.read(log, every_turn=True), "Scoring", unit="turn", disable=not progress)
    for turn, own in with_runners(runner, turns):
        with own.at(turn.prompt) as tail:
            trace = tail.run()[0]
        logits, along = trace.logits, None
        if vector is not None:
            along = float(trace.block_input[vector.layer, -1] @ vector.direction.float().cpu())
        probability, margin = (
            logits.softmax(0)[reader.token],
            scores_of(logits, reader.token).margin,
        )
        place = turn.row, turn.turn, len(turn.prompt)
        scores.append(TurnScore(*place, turn.called, float(probability), float(margin), along))
    return scores
