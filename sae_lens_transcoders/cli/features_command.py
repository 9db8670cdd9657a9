import sys
from argparse import Namespace
from collections import defaultdict

from sae_lens import Transcoder

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_table
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.report.pages import profile_features, require_unused
from sae_lens_transcoders.transcoders.metadata import layer_of


def run(args: Namespace) -> None:
    require_unused(args.out)
    Source.of(args.data).try_reading()
    transcoders = options.transcoders(args, args.transcoders)
    features = _by_layer(args.features, transcoders)
    result = profile_features(
        options.model(args, transcoders),
        transcoders,
        features,
        args.data,
        n_contexts=args.contexts,
        max_tokens=options.max_tokens(args, args.data),
        context_size=args.context_size,
        progress=True,
    )
    report = options.save_report(args, result)
    print_table(
        ["Layer", "Feature", "Firing rate", "Promotes"],
        ([p.layer, str(p.feature), p.firing_rate, p.promotes[:4]] for p in result.profiles),
    )
    print(f"The report is {report}", file=sys.stderr)


def _by_layer(names: list[str], transcoders: list[Transcoder]) -> dict[int, list[int]]:
    features = defaultdict(list)
    only_layer = str(layer_of(transcoders[0])) if len(transcoders) == 1 else ""
    for name in " ".join(names).replace(",", " ").split():
        layer, _, number = name.rpartition(":")
        if not ((layer or only_layer).isdigit() and number.isdigit()):
            raise ValueError(
                f"Name a feature as N or, with several transcoders, LAYER:N, not {name}."
            )
        features[int(layer or only_layer)].append(int(number))
    return features
