import sys
from argparse import Namespace
from collections import defaultdict
from functools import partial
from typing import Any

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_table
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.features.cards import Card
from sae_lens_transcoders.features.index.building import N_CONTEXTS
from sae_lens_transcoders.report.pages import (
    FeatureIndex,
    ProfilesPage,
    profile_features,
    require_unused,
)
from sae_lens_transcoders.transcoders.sets import TranscoderSet

_SEARCHES = ("search", "promotes", "like", "direction", "near")


def run(args: Namespace) -> None:
    _require_sense(args)
    if args.out and not args.neuronpedia:
        require_unused(args.out)
    if args.index is None:
        _show(args, _profiled(args))
        return
    index = FeatureIndex.load(args.index)
    cards = _found(args, index)
    if args.neuronpedia:
        names = None if cards is None else [(card.layer, card.feature) for card in cards]
        index.export_neuronpedia(args.out, names, progress=True)
        print(f"The feature files are in {args.out}", file=sys.stderr)
    else:
        cards = index.most_frequent(args.n, layers=args.layers) if cards is None else cards
        _show(args, ProfilesPage(**vars(index.profiles(list(cards)))))


def _require_sense(args: Namespace) -> None:
    def given(*names: str) -> list[str]:
        return [name for name in names if getattr(args, name) not in (None, False)]

    if args.index is None and (needing := given(*_SEARCHES, "neuronpedia", "layers")):
        raise ValueError(f"--{needing[0]} needs --index. The `index` command makes one.")
    if args.index is None and not (args.transcoders and args.features and args.data):
        raise ValueError("Give --index, or else transcoders, --features and --data.")
    if args.index and (reading := given("data", "contexts", "context_size", "max_tokens")):
        raise ValueError(f"--{reading[0]} is for reading a corpus, and the index has done that.")
    if not args.transcoders and (needing := given("like", "direction", "near")):
        raise ValueError(f"--{needing[0]} needs the index's transcoders too: name them first.")
    if args.unlike and not args.like:
        raise ValueError("--unlike goes with --like.")
    if args.neuronpedia and not args.out:
        raise ValueError("--neuronpedia needs --out.")


def _profiled(args: Namespace) -> ProfilesPage:
    Source.of(args.data).try_reading()
    transcoders, features = options.transcoders(args, args.transcoders), defaultdict(list)
    for layer, number in _named(args.features, TranscoderSet.of(transcoders).layers):
        features[layer].append(number)
    return profile_features(
        options.model(args, transcoders),
        transcoders,
        features,
        args.data,
        n_contexts=N_CONTEXTS if args.contexts is None else args.contexts,
        max_tokens=options.max_tokens(args, args.data),
        context_size=args.context_size,
        progress=True,
    )


def _found(args: Namespace, index: FeatureIndex) -> list[Card] | None:
    limits: dict[str, Any] = {"n": args.n, "layers": args.layers}
    if args.features:
        return index.cards(_named(args.features, index.layers))
    if args.search is not None:
        return index.search(args.search, **limits)
    if args.promotes is not None:
        return index.search_promoted(args.promotes, **limits)
    if not (args.like or args.direction or args.near):
        return None
    transcoders = options.transcoders(args, args.transcoders)
    if args.like:
        model = options.model(args, transcoders)
        return index.search_examples(model, transcoders, args.like, args.unlike or (), **limits)
    if args.direction:
        return index.search_direction(transcoders, Vector.load(args.direction), **limits)
    return index.neighbours(transcoders, *_named([args.near], index.layers)[0], **limits)


def _named(names: list[str], layers: list[int]) -> list[tuple[int, int]]:
    return [options.feature(name, layers) for name in options.listed(names)]


def _show(args: Namespace, page: ProfilesPage) -> None:
    if args.out:
        options.report(args, page, partial(_print, args))
    else:
        _print(args, page)


def _print(args: Namespace, page: ProfilesPage) -> None:
    columns = {
        "Feature": lambda card: f"{card.layer}:{card.feature}",
        "Label": lambda card: card.label,
        "Firing rate": lambda card: card.firing_rate,
        "Promotes": lambda card: card.promotes[:4],
    }
    if any(card.score is not None for card in page.profiles):
        columns["Score"] = lambda card: card.score
    if page.profiles:
        print_table(
            list(columns), ([of(card) for of in columns.values()] for card in page.profiles)
        )
    else:
        print("No feature was found." + " --promotes takes a single token." * bool(args.promotes))
