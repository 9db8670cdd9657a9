"""Really remove words and spans from a prompt, and look for the fewest that flip its decision.

A removal costs a run of all tokens after it, so the estimates choose which ones are worth that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from sae_lens_transcoders.data.words import (
    content_of,
    span_name,
    spans_by_role,
    text_at,
    without,
    words_of,
)
from sae_lens_transcoders.decisions.branches import BranchRunner
from sae_lens_transcoders.decisions.contrast import scores_of

PASS_COST = 30
"""In tokens: what a pass costs however short it is."""
MAX_WORDS, MAX_REQUEST_WORDS = 40, 20
MAIN_SPANS_SHARE, SPANS_SHARE = 0.75, 0.25
"""Of the budget, what may be spent once the request and the strongest span, and all, are tested."""
N_LEADERS, N_RIVALS = 3, 12
"""The first words are chosen to work together, each from among this many."""
FLIP_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class Removal:
    """A word or a span. Its push is the margin with it minus the margin without it."""

    text: str
    span: str
    positions: list[int]
    estimate: float
    """Its tokens' attribution, with attention held fixed."""
    push: float | None = None
    """Measured. None if the budget did not reach it."""
    joint_push: float | None = None
    """For the first few words, the push of this one together with those before it."""


class Remover:
    def __init__(
        self,
        runner: BranchRunner,
        prompt: list[int],
        token: int,
        margin: float,
        budget: int,
        on_spending: Callable[[int], object],
    ) -> None:
        self._runner, self._prompt, self._token = runner, prompt, token
        self._margin, self._budget, self._on_spending = margin, budget, on_spending
        self._sign, self._spent = 1 if margin > 0 else -1, 0
        self._margins: dict[frozenset[int], float] = {}

    def spans(self, tokens: list[str], attribution: list[float]) -> list[Removal]:
        """In the prompt's order."""
        found = [
            _removal(span_name(span, role), span_name(span, role), places, attribution)
            for span, role in spans_by_role(tokens)
            if words_of(tokens, span)
            and role != "answer's start"
            and (places := [at for at in content_of(tokens, span) if at < len(tokens) - 1])
        ]
        found.sort(key=lambda one: -abs(one.estimate))
        # On a long prompt, the request and the strongest may cost more than the share of all.
        request = [span_name(*one) for one in spans_by_role(tokens) if one[1] == "request"]
        first = [one for place, one in enumerate(found) if one.text in request or place == 0]
        first.sort(key=lambda one: one.text not in request)
        others = [one for one in found if one not in first]
        measured = self._measured(first, MAIN_SPANS_SHARE * self._budget)
        measured += self._measured(others, SPANS_SHARE * self._budget)
        return sorted(measured, key=lambda one: one.positions)

    def words(self, tokens: list[str], attribution: list[float]) -> list[Removal]:
        """Those that were measured, first the ones that do most for the model's decision.

        The request's go first, since they are the cheapest, and are what a user can change.
        """
        found = [
            (
                _removal(text_at(tokens, word), span_name(span, role), word, attribution),
                role == "request",
            )
            for span, role in spans_by_role(tokens)
            if role != "answer's start"
            for word in words_of(tokens, span)
            if word[-1] < len(tokens) - 1  # without it, the model would predict something else
        ]
        found.sort(key=lambda pair: -abs(pair[0].estimate))
        first = [word for word, is_request in found if is_request][:MAX_REQUEST_WORDS]
        chosen = first + [word for word, _ in found if word not in first]
        measured = self._measured(chosen, self._allowing(1 / 2), MAX_WORDS)
        tested = [word for word in measured if word.push is not None]
        return self._leaders_first(sorted(tested, key=lambda word: -self.support(word)))

    def _leaders_first(self, words: list[Removal]) -> list[Removal]:
        """Words can stand in for each other, so each leader is the best with the others gone."""
        leaders, others = [replace(word, joint_push=word.push) for word in words[:1]], words[1:]
        for n_missing in range(N_LEADERS - 1, 0, -1):
            limit = self._allowing(1 / (n_missing + 1))  # which leaves as much for the flip
            margins = (
                self._margin_without(positions_of([*leaders, word]), limit)
                for word in others[:N_RIVALS]
            )
            pushes = {n: self._margin - one for n, one in enumerate(margins) if one is not None}
            best = max(pushes, key=lambda n: self._sign * pushes[n], default=None)
            if best is None or self._sign * (pushes[best] - (leaders[-1].joint_push or 0)) <= 0:
                break
            leaders.append(replace(others.pop(best), joint_push=pushes[best]))
        return leaders + others

    def flip(self, words: list[Removal], spans: list[Removal]) -> list[Removal]:
        """The fewest words found to flip the decision, or else the shortest span, or nothing."""
        leaders = leaders_of(words, self._margin)
        helpful = leaders + [word for word in words[len(leaders) :] if self.support(word) > 0]
        sizes = sorted({n for n in (*FLIP_SIZES, len(helpful)) if 0 < n <= len(helpful)})
        if found := next(filter(self._flips, (helpful[:n] for n in sizes)), None):
            for word in reversed(found):  # some may have been of no help
                fewer = [other for other in found if other != word]
                found = fewer if fewer and self._flips(fewer) else found
            return found
        flipping = [[span] for span in spans if span.push is not None and self._flips([span])]
        return min(flipping, key=lambda one: len(one[0].positions), default=[])

    def support(self, one: Removal) -> float:
        """How much it does for the decision that the model made."""
        return self._sign * (one.push or 0)

    def _allowing(self, share: float) -> float:
        """The limit on spending that allows this share of what is left."""
        return self._spent + share * (self._budget - self._spent)

    def _measured(
        self, removals: list[Removal], limit: float, most: int | None = None
    ) -> list[Removal]:
        found, n_measured = [], 0
        for one in removals:
            margin = None if n_measured == most else self._margin_without(one.positions, limit)
            found.append(one if margin is None else replace(one, push=self._margin - margin))
            n_measured += margin is not None
        return found

    def _flips(self, removals: Sequence[Removal]) -> bool:
        margin = self._margin_without(positions_of(removals), self._budget)
        return margin is not None and (margin > 0) != (self._margin > 0)

    def _margin_without(self, positions: list[int], limit: float) -> float | None:
        """None if that would take the spending past the limit."""
        if (key := frozenset(positions)) not in self._margins:
            n_reused = self._runner.shared.n_reused(self._prompt[: min(positions)])
            cost = PASS_COST + len(self._prompt) - len(positions) - n_reused
            if self._spent + cost > limit or len(self._prompt) - len(key) < 2:
                return None
            logits = self._runner.logits(without(self._prompt, positions))
            self._margins[key], self._spent = (
                float(scores_of(logits, self._token).margin),
                self._spent + cost,
            )
            self._on_spending(cost)
        return self._margins[key]


def leaders_of(words: list[Removal], margin: float) -> list[Removal]:
    """The first words, if together they do something for the decision."""
    leaders = [word for word in words if word.joint_push is not None]
    return leaders if leaders and (leaders[-1].joint_push or 0) * margin > 0 else []


def positions_of(removals: Iterable[Removal]) -> list[int]:
    return sorted(at for one in removals for at in one.positions)


def _removal(text: str, span: str, positions: list[int], attribution: list[float]) -> Removal:
    return Removal(text, span, positions, sum(attribution[at] for at in positions))
