from argparse import Namespace

from sae_lens_transcoders.cli.tables import print_json, print_table
from sae_lens_transcoders.formats.catalog import catalog


def run(args: Namespace) -> None:
    entries = [
        {
            "release": entry.release,
            "id": entry.id,
            "model": entry.model,
            "activation": f"TopK-{entry.k}" if entry.k else "ReLU",
            "variance_explained_release": entry.variance_explained,
            "l0": entry.l0,
        }
        for entry in catalog()
    ]
    if args.json:
        print_json(entries)
        return
    rows = ([value for key, value in entry.items() if key != "model"] for entry in entries)
    print_table(["Release", "Id", "Activation", "Card's VE", "Card's L0"], rows)
