"""Print results as tables or JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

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


def print_explanation(result: Any) -> None:
    scores, pairs = result.scores, result.pairs
    effects = {
        "Corrupt + the vector (sufficiency)": scores.sufficiency,
        "Corrupt + random vectors": scores.random_sufficiency,
        "Clean - the vector (necessity)": scores.necessity,
        "Clean - random vectors": scores.random_necessity,
        "Corrupt, patched from clean": scores.patch,
    }
    for check in result.checks:
        if name := {"top": "the top features", "controls": "control features"}.get(check.name):
            effects |= {f"Corrupt, steered by {name}": check.steer_corrupt}
            effects |= {f"Clean, steered by {name}": check.steer_clean}
    title = f"Layer {result.layer}, {pairs['held_out_kept']} of {pairs['held_out']} held-out pairs"
    rows = ([name, e.logit.value, e.margin.value, e.flips.value] for name, e in effects.items())
    print_table([title, "Logit gap closed", "Margin gap closed", "Share flipped"], rows)
    if result.features:
        shares = ([one.layer, one.write, one.unexplained] for one in result.layers)
        print_table(["Layer", "MLP's contribution to the vector", "Share unexplained"], shares)
        top = ([f.layer, str(f.feature), f.role, f.kappa] for f in result.features[:5])
        print_table(["Layer", "Feature", "Role", "Attribution (kappa)"], top)
    if result.generations:
        texts = ([one.side, one.before, one.after] for one in result.generations)
        print_table(["Prompt", "Before", "With the vector added or subtracted"], texts)
    for note in result.notes:
        print(note)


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
