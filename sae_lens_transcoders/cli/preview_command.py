import sys
from argparse import Namespace
from itertools import islice

from sae_lens_transcoders.cli.tables import print_json, print_text
from sae_lens_transcoders.data.census import Census
from sae_lens_transcoders.data.preview import preview
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.models.loading import hub_name, load_tokenizer


def run(args: Namespace) -> None:
    if args.rows is not None and args.rows < 1:
        raise ValueError(f"--rows must be at least 1, not {args.rows}.")
    source = Source.of(args.data)
    source.try_reading()
    tokenizer = load_tokenizer(hub_name(args.model), revision=args.revision)
    shown = preview(source, tokenizer, args.template_date, census := Census())
    rows = list(islice(shown, args.rows or (None if args.json and source.is_local else 3)))
    if args.json:
        print_json(rows)
        return
    for row in rows:
        print_text(f"{row['place']}: {row['shape']}, {row['n_tokens']:,} tokens", row["text"])
    print(census, file=sys.stderr)
