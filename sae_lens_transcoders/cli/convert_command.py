import sys
from argparse import Namespace

from sae_lens_transcoders.formats.conversion import convert


def run(args: Namespace) -> None:
    choices = {"layer": args.layer, "k": args.k, "model": args.model}
    written = convert(args.transcoder, args.destination, args.to, **choices)
    print(f"Saved to {written}", file=sys.stderr)
