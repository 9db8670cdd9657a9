from argparse import Namespace

from sae_lens_transcoders.cli.tables import print_json, print_table
from sae_lens_transcoders.formats.description import describe


def run(args: Namespace) -> None:
    descriptions = describe(args.transcoder, args.layer, args.k)
    if args.json:
        print_json(descriptions)
        return
    for description in descriptions:
        path = description.pop("path")
        print_table(["", path], ([key.replace("_", " "), v] for key, v in description.items()))
