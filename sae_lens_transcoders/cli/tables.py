"""Print results as tables or JSON."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sae_lens_transcoders.data.spans import is_control_token

_EVALUATION_ROWS = {
    "n_tokens": "Tokens",
    "tokens_left_out": "Tokens left out",
    "variance_explained": "Variance explained (per channel)",
    "variance_explained_release": "Variance explained, scalar mean (release)",
    "n_turn_starts": "Starts of the assistant's turn",
    "variance_explained_turn_starts": "  variance explained there",
    "l0": "L0",
    "n_features": "Features",
    "silent_features": "  never fired on this text",
    "dead_features": "  dead",
    "dense_features": "  dense (fire on over 10% of tokens)",
    "twin_share": "  share of near-duplicates (twins)",
    "loss_clean": "Loss, original model",
    "loss_spliced": "Loss, transcoder spliced in",
    "loss_ablated": "Loss, MLP zero-ablated",
    "kl_spliced": "KL, transcoder spliced in",
    "kl_ablated": "KL, MLP zero-ablated",
}
_TOGETHER_ROWS = {
    "loss_clean": "Loss, original model",
    "loss_spliced": "Loss, all layers spliced in",
    "kl_spliced": "KL, all layers spliced in",
    "top_token_agreement": "Agreement on the top token",
    "n_turns": "Turns of the assistant",
    "call_rate_clean": "  share that call a tool, original model",
    "call_rate_spliced": "  share that call a tool, spliced",
    "call_agreement": "  agreement on whether to call",
    "n_graphs": "Attribution graphs",
    "replacement_score": "  mean replacement score",
    "completeness_score": "  mean completeness score",
}
_LAYER_COLUMNS = {
    "layer": "Layer",
    "n_tokens": "Tokens",
    "variance_explained": "Variance explained",
    "l0": "L0",
    "silent_features": "Never fired",
    "loss_spliced": "Loss, spliced alone",
    "kl_spliced": "KL, spliced alone",
}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*(Column(_cell(name), overflow="fold") for name in headers), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 240  # a pipe has no width to wrap to
    console.print(table)


def print_text(title: str, text: str) -> None:
    """Print text under a title, escaping control characters so that a terminal ignores them."""
    print(f"--- {_cell(title)}", *map(_cell, text.split("\n")), "", sep="\n")


def print_evaluations(columns: Sequence[dict[str, Any]]) -> None:
    """Print one column for each source, leaving out the rows that apply to none of them."""
    labels = dict(_EVALUATION_ROWS)
    if not any(column.get("n_turn_starts") for column in columns):
        del labels["n_turn_starts"], labels["variance_explained_turn_starts"]
    rows = ([label, *(c.get(key) for c in columns)] for key, label in labels.items())
    print_table(
        ["", *(column["data"] for column in columns)],
        (row for row in rows if any(value is not None for value in row[1:])),
    )


def print_set_evaluations(results: Sequence[dict[str, Any]]) -> None:
    """Print each source's layers, and then one column for each with all layers together."""
    for result in results:
        keys = [key for key in _LAYER_COLUMNS if result["layers"][0][key] is not None]
        print(_cell(result["data"]))
        rows = ([layer[key] for key in keys] for layer in result["layers"])
        print_table([_LAYER_COLUMNS[key] for key in keys], rows)
    together = [
        [label, *(result["together"][key] for result in results)]
        for key, label in _TOGETHER_ROWS.items()
        if any(
            r["together"][key] if key.startswith("n_") else r["together"][key] is not None
            for r in results
        )
    ]
    if together:
        print_table(["All layers together", *(result["data"] for result in results)], together)


def print_explanation(result: Any) -> None:
    scores, pairs = result.scores, result.pairs
    effects = {
        "Corrupt + the vector (sufficiency)": scores.sufficiency,
        "Corrupt + random vectors": scores.random_sufficiency,
        "Clean - the vector (necessity)": scores.necessity,
        "Clean - random vectors": scores.random_necessity,
        "Corrupt, patched from clean": scores.patch,
    }
    title = f"Layer {result.layer}, {pairs['held_out_kept']} of {pairs['held_out']} held-out pairs"
    rows = ([name, e.logit.value, e.margin.value, e.flips.value] for name, e in effects.items())
    print_table([title, "Logit gap closed", "Margin gap closed", "Share flipped"], rows)
    print_features(result)
    if result.generations:
        texts = ([one.side, one.before, one.after] for one in result.generations)
        print_table(["Prompt", "Before", "With the vector added or subtracted"], texts)
    for note in result.notes:
        print(note)


def print_features(result: Any) -> None:
    """Of an explanation: the gap that a few close, and the first five."""
    if not result.features:
        return
    rows: dict[str, list[Any]] = {}
    for one in result.swaps:
        where = "in any layer" if one.scope == "any_layer" else f"before layer {result.layer}"
        rows.setdefault(f"{one.kind.capitalize()} {where}", []).append(
            _share(one.effect.margin.value)
        )
    print_table(
        ["Held-out gap closed by swapping", "5", "20", "50"],
        ([name, *own] for name, own in rows.items()),
    )
    labels = {(card.layer, card.feature): card.label for card in result.profiles.profiles}
    print_table(
        ["Feature", "Label", "Role", "Estimated effect", "Steered", "Kappa"],
        (
            [
                f"{f.layer}:{f.feature}",
                labels[f.layer, f.feature],
                f.role,
                _share(f.effect),
                _share(f.steered),
                f.kappa,
            ]
            for f in result.features[:5]
        ),
    )


def print_card(card: Any) -> None:
    """Each context up to its peak, with a dot for each control token."""
    texts = [
        ["·" if is_control_token(token) else token for token in one.tokens[: one.peak + 1]]
        for one in card.contexts[:4]
    ]
    title = f"{card.layer}:{card.feature}, {card.label}"
    print_table([title], ([f"{''.join(own[:-1])[-80:]}[[{own[-1]}]]"] for own in texts))


def print_why(result: Any) -> None:
    print_sentences(result)
    rows = [["As it is", result.margin, result.text]]
    rows += [["After that removal", result.edit.margin, result.edit.text]] if result.edit else []
    print_table(["Prompt", "Margin", "The model writes"], rows)


def print_fix(result: Any) -> None:
    def rates(outcome: Any) -> list[str | None]:
        return [_share(one.value) for one in (outcome.stopped, outcome.induced, outcome.right)]

    print_table(
        [
            "Strength",
            "Calls stopped",
            "Induced",
            "Right",
            "Random: stopped",
            "Induced",
            "Right",
            "KL on text",
        ],
        (
            [one.strength, *rates(one.fix), *rates(one.control), round(one.kl, 3)]
            for one in result.sweep
        ),
    )
    print_sentences(result)


def print_sentences(result: Any) -> None:
    for sentence in repr(result).split("\n"):
        print(
            textwrap.fill(str(_cell(sentence)), 100, initial_indent=" - ", subsequent_indent="   ")
        )


def _share(value: float | None) -> str | None:
    return None if value is None else f"{value:z.0%}"


def _cell(value: Any) -> Text:
    """Format a value as rich `Text`, so that square brackets are not read as markup."""
    match value:
        case None:
            return Text("-")
        case bool() | str():
            return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value)))
        case int():
            return Text(f"{value:,}")
        case float():
            return Text(f"{value:.4g}")
        case dict():
            return Text("\n").join(_cell(f"{key}: {item}") for key, item in value.items())
    return _cell(str(value))


def print_memory(needs: list[dict[str, Any]], n_ranks: int) -> None:
    """Print peak memory by rank. `needs` holds rank 0, and rank 1 to stand for all the others."""
    rows = (
        [
            f"1 (and each up to {n_ranks - 1})" if need["rank"] and n_ranks > 2 else need["rank"],
            need["device"],
            f"{need['bytes'] / 1e9:.2f}",
            ", ".join(f"{part} {size / 1e9:.2f}" for part, size in need["parts"].items()),
        ]
        for need in needs
    )
    print_table(["Rank", "Device", "Peak GB", "Breakdown (GB)"], rows)
