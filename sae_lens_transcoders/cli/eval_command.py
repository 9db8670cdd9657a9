from argparse import Namespace
from typing import Any

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_evaluations, print_json
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.features.evaluation import evaluate
from sae_lens_transcoders.formats.catalog import released_as
from sae_lens_transcoders.formats.loading import load_transcoder
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.transcoders.metadata import require_own_decoder


def run(args: Namespace) -> None:
    device = usable_device(args.device)
    transcoder = load_transcoder(args.transcoder, device, layer=args.layer, k=args.k)
    card = _card(transcoder.cfg.metadata)
    require_own_decoder(transcoder.cfg.metadata)
    if not (sources := args.data or (card and [transcoder.cfg.metadata.dataset_path])):
        raise ValueError("Pass --data, with a file or a hub data set.")
    for source in sources:
        Source.of(source).try_reading()
    model = options.model(args, [transcoder])
    results = [
        evaluate(
            model,
            transcoder,
            source,
            max_tokens=options.max_tokens(args, source),
            context_size=args.context_size,
            losses=not args.no_losses,
            progress=True,
        ).to_dict()
        for source in sources
    ]
    if args.json:
        print_json([result | ({"card": card} if card else {}) for result in results])
    else:
        columns = [result | {"data": name} for result, name in zip(results, sources, strict=True)]
        print_evaluations(columns + ([card] if card else []))


def _card(metadata: Any) -> dict[str, Any] | None:
    if not (entry := released_as(metadata.release, metadata.sae_id)) or not metadata.dataset_path:
        return None
    return {
        "data": f"the card, on {metadata.dataset_path}",
        "variance_explained_release": entry.variance_explained,
        "l0": entry.l0,
    }
