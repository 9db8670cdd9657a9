from argparse import Namespace
from pathlib import Path
from typing import Any

from sae_lens_transcoders.analysis.evaluation import evaluate
from sae_lens_transcoders.cli.tables import print_evaluations, print_json
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.formats.catalog import released_as
from sae_lens_transcoders.formats.loading import load_transcoder
from sae_lens_transcoders.models.loading import load_model, usable_device, working_dtype

_HUB_TOKENS = 100_000


def run(args: Namespace) -> None:
    device = usable_device(args.device)
    transcoder = load_transcoder(args.transcoder, device, layer=args.layer, k=args.k)
    metadata = transcoder.cfg.metadata
    card = _card(metadata)
    if not (name := args.model or metadata.model_name):
        raise ValueError(f"{args.transcoder} does not name its model: pass --model.")
    if not (sources := args.data or (card and [metadata.dataset_path])):
        raise ValueError("Pass --data, with a file or a hub data set.")
    for source in sources:  # a wrong path should not wait for the model to load
        next(iter(Source(source)), None)
    # The plain model is the faster one, but only the bridge has other people's hooks.
    kind: Any = "AutoModelForCausalLM" if metadata.model_type or card else "TransformerBridge"
    model = load_model(name, device, args.model_dtype or working_dtype(device), kind)
    results = [
        evaluate(
            model,
            transcoder,
            source,
            max_tokens=args.max_tokens or (None if Path(source).is_file() else _HUB_TOKENS),
            context_size=args.context_size,
            losses=not args.no_losses,
            progress=True,
        ).to_dict()
        for source in sources
    ]
    if args.json:
        print_json([result | ({"card": card} if card else {}) for result in results])
    else:
        print_evaluations(results + ([card] if card else []))


def _card(metadata: Any) -> dict[str, Any] | None:
    if not metadata.release or not (entry := released_as(f"{metadata.release}/{metadata.sae_id}")):
        return None
    return {
        "data": f"the card, on {metadata.dataset_path}",
        "variance_explained_release": entry.variance_explained,
        "l0": entry.l0,
    }
