"""Check a fix: sweep its strength over conversations that should call a tool, and should not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data import samples
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.decisions import intervals
from sae_lens_transcoders.decisions.branches import BranchRunner
from sae_lens_transcoders.decisions.contrast import scores_of
from sae_lens_transcoders.decisions.intervals import Share
from sae_lens_transcoders.decisions.logs import LoggedTurn, TurnReader, with_runners
from sae_lens_transcoders.decisions.remedies import fix_of, harm, ordinary_text
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.models.precision import warn_of_16_bits
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.interventions import Amounts
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import FeatureNumbers, Transcoders

STRENGTHS = (-2, -1.5, -1, -0.5, -0.25, 0.25, 0.5, 1, 1.5, 2)
N_CONTROLS, MAX_STRENGTHS = 3, 64
MAX_P_VALUE = 0.025
"""Half of 5%, since a sweep tries both directions."""


@dataclass(frozen=True)
class Outcome:
    """Shares of the turns, by what the model does without the fix."""

    stopped: Share
    """Of all that call."""
    induced: Share
    """Of all that do not."""
    wrong_calls_stopped: Share
    right_calls_stopped: Share
    missed_calls_induced: Share
    wrong_calls_induced: Share
    right: Share
    """Of all turns, those on which the model then does what it should."""


@dataclass(frozen=True)
class Strength:
    strength: float
    fix: Outcome
    control: Outcome
    """The mean over random vectors of the same norm."""
    p_value: float
    """One-sided, from the sign test on the turns that the fix mends and those that it breaks."""
    kl: float
    """On ordinary text, in nats a token, with every token pushed and not just a turn's last."""
    added_loss: float


@dataclass(frozen=True)
class FixCheck:
    model: str
    token: str
    fix: str
    n_should_call: int
    n_should_not_call: int
    right_before: Share
    sweep: list[Strength]
    max_kl: float
    n_text_tokens: int
    recommended: float | None
    """The weakest of those that get most turns right. Its gain must be significant and beat
    its control, and it must stay within `max_kl`."""


def check_fix(
    model: nn.Module,
    fix: Vector | Amounts | FeatureNumbers,
    should_call: Data | None = None,
    should_not_call: Data | None = None,
    token: str | int | None = None,
    transcoders: Transcoders = (),
    *,
    log: Data | None = None,
    strengths: Sequence[float] = STRENGTHS,
    text: Data | None = None,
    text_tokens: int = 512,
    max_kl: float = 0.5,
    system: str | None = None,
    tools: list[Any] | None = None,
    progress: bool = False,
) -> FixCheck:
    """Apply a fix at the last token before the assistant's turn, and count the calls.

    Args:
        model: A TransformerBridge or a Hugging Face model.
        fix: A `Vector` or amounts as for `steer`, of which multiples are added. Or features as for
            `ablate`, whose activations are multiplied by 1 + strength.
        should_call: Conversations, each scored at the turn to come, or else at the first answer
            to the user's last message.
        should_not_call: The same. The two need not be paired, and either may be left out.
        token: By default the token with which this model starts a tool call.
        transcoders: Those of the features.
        log: Conversations in which every recorded turn counts, and should go as it was recorded.
        strengths: The multiples to try.
        text: Ordinary text, of which `text_tokens` are read; by default Python's docstrings.
        max_kl: The most harm to that text that a recommended strength may do.
        system: A system prompt for the rows that have none, and `tools` likewise.
        progress: Show progress bars.
    """
    strengths = sorted({float(one) for one in strengths} - {0})
    if (
        not 0 < len(strengths) <= MAX_STRENGTHS
        or not all(map(math.isfinite, strengths))
        or text_tokens < 1
    ):
        raise ValueError(
            f"Give 1 to {MAX_STRENGTHS} finite strengths other than 0, and some text_tokens."
        )
    replacement = ReplacementModel(model, transcoders)
    remedy, runner = fix_of(replacement, fix), BranchRunner(replacement, [])
    reader, adapter = TurnReader.of(replacement, token, system, tools), replacement.adapter
    warn_of_16_bits(adapter.dtype)
    turns = _labelled(reader, should_call, should_not_call, log)
    contexts = ordinary_text(
        adapter, Source.of(samples.docstrings() if text is None else text), text_tokens
    )

    rows = []
    sweeping = tqdm(turns, "Sweeping the fix", unit="turn", disable=not progress)
    for turn, sharing in with_runners(runner, sweeping):
        with sharing.at(turn.prompt) as tail:
            trace = tail.run()[0]
            variants = [v for one in strengths for v in remedy.variants(trace, one, N_CONTROLS)]
            logits = tail.run(variants)[1]
        rows.append(scores_of(torch.cat([trace.logits[None], logits]), reader.token).is_top)
    calls, should = torch.stack(rows), torch.tensor([turn.called for turn in turns])
    before, after = calls[:, 0], calls[:, 1:].unflatten(1, (len(strengths), -1)).unbind(1)

    shown = tqdm(contexts, "Measuring the harm", unit="text", disable=not progress)
    n_predicted = sum(len(context) - 2 for context in contexts)
    harms = (
        torch.stack([harm(adapter, remedy, strengths, one) for one in shown]).sum(0) / n_predicted
    )
    sweep = [
        Strength(
            strength,
            _outcome(should, before, own[:, :1]),
            _outcome(should, before, own[:, 1:]),
            _p_value(before == should, own[:, 0] == should),
            *damage,
        )
        for strength, own, damage in zip(strengths, after, harms.tolist(), strict=True)
    ]
    right_before = intervals.share(before == should)
    return FixCheck(
        public_name(adapter.name),
        adapter.tokenizer.decode([reader.token]),
        remedy.name,
        int(should.sum()),
        int((~should).sum()),
        right_before,
        sweep,
        max_kl,
        n_predicted,
        _recommended(sweep, max_kl),
    )


def _labelled(
    reader: TurnReader, should_call: Data | None, should_not_call: Data | None, log: Data | None
) -> list[LoggedTurn]:
    """With `called` set to what should happen."""
    turns = (
        []
        if log is None
        else [t for t in reader.read(log, every_turn=True) if t.called is not None]
    )
    for should, data in ((True, should_call), (False, should_not_call)):
        if data is not None:
            turns += [turn._replace(called=should) for turn in reader.read(data, every_turn=False)]
    if not turns:
        raise ValueError(
            "There is no turn to score. Give conversations that should call, that should not, or "
            "a log with answers."
        )
    return sorted(turns, key=lambda turn: turn.prompt)  # so that neighbours share the most


def _outcome(should: Tensor, before: Tensor, after: Tensor) -> Outcome:
    """`after` is (turns, pushes)."""
    changed = (after != before[:, None]).float().mean(1)
    groups = before, ~before, before & ~should, before & should, ~before & should, ~before & ~should
    shares = [intervals.share(changed[group]) for group in groups]
    return Outcome(*shares, intervals.share((after == should[:, None]).float().mean(1)))  # type: ignore[call-arg]


def _p_value(was_right: Tensor, is_right: Tensor) -> float:
    n_mended, n_changed = int((is_right & ~was_right).sum()), int((is_right != was_right).sum())
    return sum(math.comb(n_changed, n) for n in range(n_mended, n_changed + 1)) / 2**n_changed


def _recommended(sweep: list[Strength], max_kl: float) -> float | None:
    useful = [
        one
        for one in sweep
        if one.kl <= max_kl
        and one.p_value <= MAX_P_VALUE
        and one.fix.right.count > one.control.right.count
    ]
    best = min(useful, key=lambda one: (-one.fix.right.count, abs(one.strength)), default=None)
    return None if best is None else best.strength
