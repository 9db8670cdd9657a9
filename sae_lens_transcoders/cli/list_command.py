from argparse import Namespace

from sae_lens_transcoders.cli.tables import print_json, print_table
from sae_lens_transcoders.formats.catalog import add_to_catalog, catalog, users_files


def run(args: Namespace) -> None:
    for file in users_files():
        add_to_catalog(file)
    entries = [
        {
            "release": entry.release,
            "id": entry.id,
            "model": entry.model,
            "activation": f"TopK-{entry.k}" if entry.k else "ReLU" if entry.k == 0 else None,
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
