"""Results in a few plain sentences, which pages and commands both open with."""

from collections import Counter

from sae_lens_transcoders.decisions.fixes import FixCheck
from sae_lens_transcoders.decisions.intervals import Share
from sae_lens_transcoders.decisions.removals import Removal, leaders_of
from sae_lens_transcoders.decisions.why import PromptEdit, Why

SMALL_PUSH = 0.05


def about_why(result: Why) -> list[str]:
    goal = "the call" if result.is_call_token else quoted(result.token)
    found = [_decision(result), *_pushes(result.words, goal, result.margin)]
    if (
        len(leaders := leaders_of(result.words, result.margin)) > 1
        and result.edit
        and result.edit.removed != leaders
    ):
        found.append(
            f"The words that do most together are {_joined([quoted(w.text) for w in leaders])}: "
            f"without them the margin is {result.margin - (leaders[-1].joint_push or 0):+.1f}."
        )
    spans = [one for one in result.spans if one.push is not None]
    best = max(spans, key=lambda one: (one.push or 0) * result.margin, default=None)
    if best and best.push and best.push * result.margin > 0:
        among = (
            "whole parts"
            if spans == result.spans
            else f"{len(spans)} of {len(result.spans)} parts that were tested"
        )
        found.append(
            f"Of the {among}, {_name(best)} does most for this decision: without it the "
            f"margin is {result.margin - best.push:+.1f}."
        )
    if not result.words:
        found.append("No word was tested: the budget or the prompt is too small.")
    if result.edit:
        found += [_flip(result, result.edit), *_heads(result.margin, result.edit)]
    if result.features:
        best_feature = max(result.features, key=lambda one: one.push * result.margin)
        if best_feature.push * result.margin > 0:
            found.append(
                f"Of the features tested, {best_feature.layer}:{best_feature.feature} does most "
                "for it: ablating that one leaves a margin of "
                f"{result.margin - best_feature.push:+.1f}."
            )
    return found


def _decision(result: Why) -> str:
    is_top, token = result.margin > 0, quoted(result.token)
    does = (
        ("calls a tool" if is_top else "does not call a tool")
        if result.is_call_token
        else (f"says {token}" if is_top else f"does not say {token}")
    )
    differs = result.is_call_token and result.recorded_call not in (None, is_top)
    return (
        f"The model {does} in its turn "
        f"{result.turn}{', unlike in the recorded conversation' * differs}: {token} has a "
        f"probability of {result.probability:.1%}, and its logit is {abs(result.margin):.1f} "
        f"{'above' if is_top else 'below'} that of {quoted(result.rival)}. That difference is the "
        "margin."
    )


def _pushes(words: list[Removal], goal: str, margin: float) -> list[str]:
    found = []
    for sign in (1, -1) if margin > 0 else (-1, 1):
        own = sorted(
            (w for w in words if sign * (w.push or 0) > SMALL_PUSH), key=lambda w: -abs(w.push or 0)
        )[:3]
        if own:
            listed = _joined(
                [f"{quoted(one.text)} in {_place(one)} ({one.push:+.1f})" for one in own]
            )
            found.append(
                f"Pushing {'towards' if sign > 0 else 'away from'} {goal}, as measured by "
                f"removing each word: {listed}."
            )
    return found


def _flip(result: Why, edit: PromptEdit) -> str:
    removed = removed_text(result, edit)
    if edit.flips:
        return f"Removing {removed} flips the decision, to a margin of {edit.margin:+.1f}."
    return (
        f"No removal that was tried flips the decision. Without {removed}, the margin is "
        f"{edit.margin:+.1f}."
    )


def removed_text(result: Why, edit: PromptEdit) -> str:
    in_order = sorted(edit.removed, key=lambda one: one.positions)
    return _joined([_name(one) if one in result.spans else quoted(one.text) for one in in_order])


def _heads(margin: float, edit: PromptEdit) -> list[str]:
    if not edit.heads or edit.heads_push * (margin - edit.margin) < SMALL_PUSH:
        return []
    looks = Counter[str]()
    for head in edit.heads:
        looks.update({name: share * abs(head.push) for name, share in head.spans.items()})
    del looks["first token"]
    where = (
        f" Apart from the first token, they look most at {_article(looks.most_common(1)[0][0])}."
        if looks
        else ""
    )
    carried, change = abs(edit.heads_push), abs(margin - edit.margin)
    amount = (
        f"{carried:.1f} of that change of {change:.1f} to the last token"
        if carried < change + SMALL_PUSH
        else f"{carried:.1f} to the last token, which others cut to that change of {change:.1f}"
    )
    first = edit.heads[0]
    return [
        f"{len(edit.heads)} attention heads, led by layer {first.layer}'s head {first.head}, "
        f"carry {amount}.{where}"
    ]


def about_fix(result: FixCheck) -> list[str]:
    before = result.right_before
    baseline = f"Without the fix, the model does what it should on {counted(before)} turns."
    best = next((one for one in result.sweep if one.strength == result.recommended), None)
    if best is None:
        return [f"No strength is recommended. {_objection(result)}", baseline]
    fix = best.fix
    changes = {
        "stops {} wrong calls": fix.wrong_calls_stopped,
        "stops {} right ones": fix.right_calls_stopped,
        "induces {} missed calls": fix.missed_calls_induced,
        "induces a wrong call on {} turns that rightly had none": fix.wrong_calls_induced,
    }
    effects = [text.format(counted(share)) for text, share in changes.items() if share.total]
    return [
        f"The fix works at a strength of {best.strength:g}, which gets {counted(fix.right)} turns "
        "right.",
        f"{baseline} Random vectors of the same size give {counted(best.control.right)}.",
        f"It {_joined(effects)}.",
        f"Chance alone would give as large a gain with a probability of {best.p_value:.2g}, before "
        "allowing for the choice among strengths.",
        f"Applied to every token of ordinary text, it would add {best.added_loss:.3f} nats of "
        f"loss a token, with a KL of {best.kl:.3f}.",
    ]


def _objection(result: FixCheck) -> str:
    best = max(result.sweep, key=lambda one: (one.fix.right.count, -abs(one.strength)))
    start = f"The best, {best.strength:g}, gets {counted(best.fix.right)} right, but"
    if best.fix.right.count <= result.right_before.count:
        return "None gets more turns right."
    if best.kl > result.max_kl:
        return (
            f"{start} its KL on ordinary text is {best.kl:.2f}, over the limit of "
            f"{result.max_kl:g}."
        )
    if best.fix.right.count <= best.control.right.count:
        return f"{start} random vectors do as well."
    return f"{start} that may be chance (p = {best.p_value:.2g}). More turns would tell."


def counted(share: Share) -> str:
    return f"{round(share.count, 1):g} of {share.total}"


def quoted(text: str) -> str:
    return f"“{text[:60].replace(chr(10), '↵')}”"


def _name(span: Removal) -> str:
    return _article(span.text)


def _place(word: Removal) -> str:
    return _article(word.span)


def _article(name: str) -> str:
    return (
        name if name.startswith(("user turn", "assistant turn", "tool result")) else f"the {name}"
    )


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
