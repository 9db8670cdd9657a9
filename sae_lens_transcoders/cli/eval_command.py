from argparse import Namespace
from typing import Any

from sae_lens import Transcoder

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_evaluations, print_json, print_set_evaluations
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.evaluation.evaluate import evaluate
from sae_lens_transcoders.formats.catalog import released_as
from sae_lens_transcoders.formats.loading import load_transcoder, load_transcoders
from sae_lens_transcoders.models.loading import usable_device
from sae_lens_transcoders.transcoders.metadata import require_own_decoder
from sae_lens_transcoders.transcoders.sets import TranscoderSet

_OF_GRAPHS = "n_graphs", "replacement_score", "completeness_score"


def run(args: Namespace) -> None:
    loaded = _loaded(args)
    is_set, metadata = len(loaded) > 1 or bool(args.graph_prompts), loaded[0].cfg.metadata
    card = _card(metadata)
    if not (sources := args.data or (card and [metadata.dataset_path])):
        raise ValueError("Pass --data, with a file or a hub data set.")
    for source in sources:
        Source.of(source).try_reading()
    prompts = _prompts(args.graph_prompts) if args.graph_prompts else []
    model = options.model(args, loaded)
    losses: Any = not args.no_losses and ("together" if is_set and not args.layer_losses else True)
    results = [
        evaluate(
            model,
            loaded if is_set else loaded[0],
            source,
            max_tokens=options.max_tokens(args, source),
            context_size=args.context_size,
            losses=losses,
            graph_prompts=[] if place else prompts,  # whose scores do not depend on the source
            max_nodes=args.max_nodes,
            progress=True,
        ).to_dict()
        for place, source in enumerate(sources)
    ]
    for result in results[1:] if is_set else ():
        result["together"] |= {name: results[0]["together"][name] for name in _OF_GRAPHS}
    columns = [result | {"data": name} for result, name in zip(results, sources, strict=True)]
    if args.json:
        print_json([result | ({"card": card} if card and not is_set else {}) for result in results])
    elif is_set:
        print_set_evaluations(columns)
    else:
        print_evaluations(columns + ([card] if card else []))


def _loaded(args: Namespace) -> list[Transcoder]:
    """Checked before the model is loaded."""
    device = usable_device(args.device)
    if args.layer is None:
        loaded = list(load_transcoders(args.transcoder, device, k=args.k))
    else:
        loaded = [load_transcoder(args.transcoder, device, layer=args.layer, k=args.k)]
    transcoders = TranscoderSet.of(loaded)
    for layer in transcoders.layers:
        require_own_decoder(transcoders.at(layer).cfg.metadata)
        transcoders.require_whole(layer)
    return loaded


def _prompts(source: str) -> list[Any]:
    rows = (row.readable_fields for row in Source.of(source, by_line=True))
    if not (prompts := [row for row in rows if str(row.get("text", row)).strip()]):
        raise ValueError(f"{source} has no prompts.")
    return prompts


def _card(metadata: Any) -> dict[str, Any] | None:
    if not (entry := released_as(metadata.release, metadata.sae_id)) or not metadata.dataset_path:
        return None
    return {
        "data": f"the card, on {metadata.dataset_path}",
        "variance_explained_release": entry.variance_explained,
        "l0": entry.l0,
    }
