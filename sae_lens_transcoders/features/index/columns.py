"""A tally as Arrow columns with one row for each feature, and back."""

from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from sae_lens_transcoders.features.index.histogram import N_BINS
from sae_lens_transcoders.features.index.leaderboard import Fields, Leaderboard
from sae_lens_transcoders.features.index.tally import WINDOW, Tally

_EXAMPLES = ("contexts", "samples")


def columns_of(tally: Tally, rows: slice) -> dict[str, pa.Array]:
    firings, n_tokens = tally.firings[rows].cpu(), torch.tensor(tally.n_tokens)
    columns = {
        "firing_rate": array(firings.sum(1).double() / n_tokens.sum().clamp_min(1)),
        "max_activation": array(tally.contexts.fields["activation"][rows, 0]),
        "firings": array(firings),
        "firing_rates": array(firings.double() / n_tokens.clamp_min(1)),
        "histogram": array(tally.histograms.counts[rows]),
        "top_bin": array(tally.histograms.top_bins[rows]),
    }
    for name in (*_EXAMPLES, "peak_tokens"):
        lengths, fields = _entries(getattr(tally, name), tally.n_features, rows)
        if name == "peak_tokens":
            fields["token_id"] = fields.pop("key")
        else:
            fields["window"] = fields["window"].float() * fields["activation"][:, None]
        structs = pa.StructArray.from_arrays(list(map(array, fields.values())), list(fields))
        columns[name] = lists(lengths, structs)
    return columns


def merge_columns(tally: Tally, table: pa.Table, first: int) -> None:
    """Add what `columns_of` gave for the features from `first` on."""
    features = torch.arange(first, first + len(table), device=tally.device)

    def values(column: Any) -> Tensor:
        return tensor(column).to(tally.device)

    firings = values(table["firings"]).view(len(table), -1)
    tally.firings[features, : firings.shape[1]] += firings
    counts = values(table["histogram"]).view(-1, N_BINS)
    tally.histograms.merge(features, values(table["top_bin"]), counts)
    for name in (*_EXAMPLES, "peak_tokens"):
        column = table[name].combine_chunks()
        owners, structs = first + values(column.value_parent_indices()), column.flatten()
        fields = {n: values(structs.field(n)) for n in structs.type.names if n != "token"}
        if name == "peak_tokens":
            tally.offer_tokens(owners, fields["activation"], fields["token_id"].long())
            continue
        fields["window"] = fields["window"].view(-1, WINDOW) / fields["activation"][:, None]
        entries = owners, fields["activation"], fields["key"].long()
        tally.offer(name, *entries, partial(_chosen, fields))


def _chosen(fields: Fields, some: Tensor) -> Fields:
    return {name: field[some] for name, field in fields.items()}


def _entries(board: Leaderboard, n_features: int, rows: slice) -> tuple[Tensor, Fields]:
    """How many entries each feature has, and all of them, each feature's best first."""
    scores, order = board.scores.view(n_features, -1)[rows].sort(descending=True, stable=True)
    is_taken = scores > -torch.inf
    places = is_taken.nonzero()[:, 0], order[is_taken]
    fields = {
        name: field.view(n_features, -1, *field.shape[2:])[rows][places]
        for name, field in board.fields.items()
    }
    return is_taken.sum(1), fields


def array(values: Tensor) -> pa.Array:
    """Of numbers, or for a matrix of lists."""
    flat = pa.array(values.flatten().cpu().numpy())
    return flat if values.ndim == 1 else lists(torch.full((len(values),), values.shape[1]), flat)


def lists(lengths: Tensor, items: pa.Array) -> pa.Array:
    offsets = torch.nn.functional.pad(lengths.cpu().cumsum(0), (1, 0)).int()
    return pa.ListArray.from_arrays(offsets.numpy(), items)


def tensor(column: Any) -> Tensor:
    """A column's numbers, with any lists flattened."""
    flat = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return torch.tensor(flat.to_numpy())
