import sys
from argparse import Namespace

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_table
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.features.index.feature_index import index_features, require_n_contexts
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.ops.job import device_of_rank, join_ranks, local_rank


def run(args: Namespace) -> None:
    require_n_contexts(args.contexts)
    for source in args.data:
        Source.of(source).try_reading()
    args.device = device_of_rank(usable_device(args.device), local_rank())
    transcoders = options.transcoders(args, args.transcoders)
    model = options.model(args, transcoders)
    for source in args.data:
        index = index_features(
            model,
            transcoders,
            source,
            args.out,
            n_contexts=args.contexts,
            max_tokens=options.max_tokens(args, source),
            context_size=args.context_size,
            progress=True,
        )
    if join_ranks("cpu").is_first:
        print_table(["Source", "Tokens"], index.sources.items())
        print(f"The index of {len(index):,} features is in {args.out}", file=sys.stderr)
