"""Read and write the MI4ToolCalling release's `transcoder_layer<N>.pt` files."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sae_lens_transcoders.files import staged_file
from sae_lens_transcoders.formats.catalog import Released
from sae_lens_transcoders.formats.inert_pickle import Inert, fields_of
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.formats.stored import NOTE, TENSORS, StoredTranscoder, compact, read_note
from sae_lens_transcoders.formats.torch_archive import (
    StoredTensor,
    TorchArchive,
    as_plain,
    as_tensor,
)

_DEFAULTS: dict[str, Any] = {
    "context_size": 128,
    "prepend_bos": True,
    "sae_lens_training_version": None,
}
"""Settings that SAELens's tools need and the model card does not give: SAELens's defaults."""


def read(path: Path, entry: Released | None, layer: int | None, k: int | None) -> StoredTranscoder:
    """Memory-map a file. `layer` and `k` (0 for ReLU) are for a file that does not record them."""
    archive = TorchArchive(path)
    if (payload := fields_of(archive.content)) is None:
        raise ValueError(f"it holds a {type(archive.content).__name__}, not a dict of tensors")
    tensors = {name: archive.map(stored) for name, stored in _find_tensors(payload).items()}
    claims = {
        "its content says": _whole_number(payload.get("layer"), "layer"),
        "its name says": layer_in_name(path),
        "its id says": entry and entry.layer,
        "the call asks for": layer,
    }
    metadata = site_metadata(_agreed_layer(claims), **_DEFAULTS | read_note(payload.get(NOTE)))
    return StoredTranscoder(tensors, metadata, *_activation(_find_args(payload), path, entry, k))


def top_level_keys(path: Path) -> list[str]:
    return list(fields_of(TorchArchive(path).content) or ())


def layer_in_name(path: Path) -> int | None:
    return (
        int(match[1])
        if (match := re.fullmatch(r"transcoder_layer(\d+)\.pt", path.name.lower()))
        else None
    )


def _agreed_layer(claims: dict[str, Any]) -> int:
    """The layer number. `claims` maps each source of it to its value, and all must agree."""
    layers = {source: layer for source, layer in claims.items() if layer is not None}
    if not layers:
        raise ValueError("neither its name nor its content gives its layer; pass `layer`")
    if len(set(layers.values())) > 1:
        raise ValueError(", but ".join(f"{source} layer {n}" for source, n in layers.items()))
    return next(iter(layers.values()))


def _activation(
    args: dict[Any, Any] | None, path: Path, entry: Released | None, asked: int | None
) -> tuple[int, bool]:
    """Return k (0 for ReLU), and whether TopK keeps negative values."""
    listed = None if entry is None else entry.k
    if args is not None and "topk" not in args:
        has_lookalike = entry is None and any(args.get(name) for name in ("k", "top_k"))
        args = None if asked is not None or has_lookalike else args
    if args is None:
        if (k := listed if asked is None else asked) is None:
            raise ValueError(
                "it has no readable `args.topk` and is not in a folder named as on the hub, so its "
                "activation is unknown; pass `k` (0 for ReLU)"
            )
        return k, False
    if "topk" not in args and listed:
        warnings.warn(
            f"{path} is read as ReLU, because its `args` have no `topk`; the card says "
            f"TopK-{listed}. Check it with `sae-lens-transcoders eval`.",
            stacklevel=2,
        )
    k = _whole_number(args.get("topk"), "args.topk") or 0
    if (rule := args.get("topk_input") if k else None) not in (None, "relu", "preactivation"):
        raise ValueError(f"args.topk_input is {_safe_repr(rule)}, not 'relu' or 'preactivation'")
    return k, rule == "preactivation"


def _safe_repr(value: Any) -> str:
    """A short repr. Containers give only their type: shared references can make theirs huge."""
    return f"{value!r:.40}" if isinstance(value, str | int | float) else f"a {type(value).__name__}"


def _find_tensors(payload: dict[Any, Any]) -> dict[str, StoredTensor]:
    places = (fields_of(payload.get(key)) or {} for key in ("transcoder", "model"))
    state = max([*places, payload], key=lambda place: sum(name in place for name in TENSORS))
    for name, value in state.items():
        if re.search("skip|threshold|b_pre", name) and as_tensor(value):
            raise ValueError(f"it has {name}, for which the release's formula has no place")
    tensors = {}
    for name in TENSORS:
        if (stored := as_tensor(state.get(name))) is None:
            raise ValueError(f"it has no tensor {name} under 'transcoder', 'model' or at the top")
        if stored.dtype is None:
            raise ValueError(f"{name} is a {stored.storage_type}, not 16- to 64-bit floats")
        tensors[name] = stored
    return tensors


def _find_args(payload: dict[Any, Any]) -> dict[Any, Any] | None:
    """The fields of the file's `args`, or None if they are absent or may be unreadable.

    A missing `topk` means ReLU only if we are sure that we see all the fields.
    """
    stored = payload.get("args")
    if (args := fields_of(stored)) is None or "topk" in args:
        return args
    if isinstance(stored, Inert) and all(key.startswith("_") or key == "data" for key in args):
        return None if args or stored.arguments else args
    return args


def _whole_number(value: Any, name: str) -> int | None:
    value = as_plain(value)
    if value is not None and (type(value) is not int or value < 0):
        raise ValueError(f"its {name} is {_safe_repr(value)}, not a whole number")
    return value


def file_name(layer: int | str | None) -> str:
    return f"transcoder_layer{layer}.pt"


def write(folder: Path, transcoders: Sequence[StoredTranscoder]) -> None:
    for stored in transcoders:
        write_file(folder / file_name(stored.layer), [stored])


def write_file(path: Path, transcoders: Sequence[StoredTranscoder]) -> None:
    stored, *others = transcoders
    if others:
        raise ValueError("a file holds one layer; name a folder, or pass `layer`")
    stored.require_usual_formula()
    if extra := set(stored.tensors) - set(TENSORS):
        raise ValueError(f"it has {min(extra)}, and the format only ReLU and TopK without a skip")
    layer = _agreed_layer(
        {"it is for": stored.require_mlp_site(), "the name says": layer_in_name(path)}
    )
    args: dict[str, Any] = {"topk": stored.k or None}
    args |= {"topk_input": "preactivation" if stored.signed else "relu"} if stored.k else {}
    payload = {"transcoder": compact(stored.tensors), "args": args, "layer": layer}
    with staged_file(path) as file, file.open("wb") as stream:
        torch.save(payload | {NOTE: stored.note()}, stream)
