"""Turn the flags that several commands share into transcoders, a model and a saved report."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sae_lens import Transcoder
from torch import nn

from sae_lens_transcoders.data.documents import naming
from sae_lens_transcoders.data.literals import parse_json
from sae_lens_transcoders.data.rows import Row, Source
from sae_lens_transcoders.data.turns import rows_with
from sae_lens_transcoders.files import save_under_free_name
from sae_lens_transcoders.formats.loading import load_transcoders
from sae_lens_transcoders.formats.metadata import is_ours
from sae_lens_transcoders.models.identity import (
    ALLOWING_FLAG,
    ModelIdentity,
    allow_other_model,
    require_own_model,
)
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.loading import (
    ModelClass,
    hub_name,
    load_config,
    load_to_measure,
    pinned,
    usable_device,
)
from sae_lens_transcoders.report.pages import REPORT, FeatureIndex, Page
from sae_lens_transcoders.transcoders.sets import TranscoderSet

HUB_TOKENS = 100_000


def transcoders(args: Namespace, sources: Iterable[str]) -> list[Transcoder]:
    device = usable_device(args.device)
    return [one for source in sources for one in load_transcoders(source, device, k=args.k)]


def model_source(args: Namespace, loaded: Sequence[Transcoder]) -> tuple[str, str | None]:
    """The model's name and revision: those of the flags, or else the transcoders' own."""
    own = [ModelIdentity.from_metadata(transcoder.cfg.metadata) for transcoder in loaded]
    if not (name := args.model or next((one.name for one in own if one.name), None)):
        raise ValueError("Nothing given names its model: pass --model.")
    name = hub_name(name)
    if args.revision and Path(name).exists():
        raise ValueError(f"{name} is a local folder, which has no --revision.")
    commit = next(filter(None, (one.revision_for(name) for one in own)), None)
    try:
        return name, pinned(name, {"revision": args.revision or commit}).get("revision")
    except OSError as error:
        if commit and not args.revision:
            error.add_note(
                f"The transcoder's model is at commit {commit}. If a later one has the same "
                "weights, pass --revision main."
            )
        raise


def model(args: Namespace, loaded: Sequence[Transcoder], exact: bool = False) -> nn.Module:
    """The plain model is the faster one, but only the bridge has other people's hooks."""
    kind: ModelClass = "AutoModelForCausalLM" if all(map(is_ours, loaded)) else "TransformerBridge"
    name, revision = model_source(args, loaded)
    family = load_config(name, revision=revision).get_text_config().model_type
    for transcoder in () if args.allow_other_model else loaded:
        own = ModelIdentity.from_metadata(transcoder.cfg.metadata)
        own.require_family(ModelIdentity(name, revision, family), "The transcoder", ALLOWING_FLAG)
    model = load_to_measure(name, revision, args.device, args.model_dtype, kind, exact)
    if args.allow_other_model:
        return allow_other_model(model)
    for transcoder in loaded:
        require_own_model(adapt(model), transcoder, ALLOWING_FLAG)
    return model


def index(args: Namespace, loaded: Sequence[Transcoder]) -> FeatureIndex | None:
    """That of `--index`, checked before the model is loaded."""
    if args.index is None:
        return None
    found = FeatureIndex.load(args.index)
    found.own_transcoders(loaded, TranscoderSet.of(loaded).layers)
    return found


def listed(words: Sequence[str]) -> list[str]:
    """Items that are separated by spaces or commas. With none, one empty item, to be refused."""
    return " ".join(words).replace(",", " ").split() or [""]


def feature(name: str, layers: Sequence[int] = ()) -> tuple[int, int]:
    """The layer and number in LAYER:N. With only one of `layers`, N is enough."""
    layer, _, number = name.rpartition(":")
    layer = layer or (str(layers[0]) if len(layers) == 1 else "")
    if not (layer.isdecimal() and number.isdecimal()):
        raise ValueError(f"Name a feature as LAYER:N, such as 20:17, not {name}.")
    return int(layer), int(number)


def context(args: Namespace) -> dict[str, Any]:
    """`--system` or `--system_file`, and `--tools`."""
    system, tools = args.system, None
    if args.system_file:
        with naming(Row(args.system_file, {})):
            system = Path(args.system_file).expanduser().read_text("utf-8-sig").strip()
    if args.tools:
        tools = parse_json(Path(args.tools).expanduser().read_bytes(), args.tools)
        if not isinstance(tools, list):
            raise ValueError(f"{args.tools} must hold a list of tools.")
    return {"system": system, "tools": tools}


def one_row(args: Namespace) -> Row:
    """The `conversation`. A JSON file that is a list of messages is one, and not a row for each."""
    if args.row is not None and args.row < 1:
        raise ValueError(f"Rows are counted from 1, so there is no row {args.row}.")
    rows = rows_with(args.conversation, **context(args))
    if (first := next(rows, None)) is None:
        raise ValueError(f"{args.conversation} is empty.")
    if {"role", "from"} & set(first.fields):
        messages = [row.readable_fields for row in Source.of(args.conversation)]
        first, rows = next(rows_with([{"messages": messages}], **context(args))), iter(())
    if args.row is None and next(rows, None):
        raise ValueError(f"{args.conversation} has several conversations. Choose one with --row.")
    if (found := next(islice(chain([first], rows), (args.row or 1) - 1, None), None)) is None:
        raise ValueError(f"{args.conversation} has no row {args.row}.")
    return found


def max_tokens(args: Namespace, source: str) -> int | None:
    if args.max_tokens is not None:
        return args.max_tokens
    return None if Source.of(source).is_local else HUB_TOKENS


def report(args: Namespace, page: Page, show: Callable[[Any], None]) -> None:
    """Save, under a numbered name if another report has appeared in `--out`, and then print."""
    folder = save_under_free_name(Path(args.out).expanduser(), page.save)
    show(page)
    print(f"The report is {folder / REPORT}", file=sys.stderr)
