from argparse import Namespace

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_why
from sae_lens_transcoders.data.pairs import pair_template
from sae_lens_transcoders.data.turns import call_token, chosen_turn, turns_of
from sae_lens_transcoders.models.loading import load_tokenizer
from sae_lens_transcoders.report.pages import require_unused, why


def run(args: Namespace) -> None:
    require_unused(args.out)
    row, transcoders = options.one_row(args), options.transcoders(args, args.transcoders)
    name, revision = options.model_source(args, transcoders)
    # Checked with the tokenizer alone, so that a slip does not wait for the model.
    template = pair_template(load_tokenizer(name, revision=revision), None)
    chosen_turn(turns_of(row, template, call_token(template, args.token)), args.turn).prompt()
    index = options.index(args, transcoders)
    result = why(
        options.model(args, transcoders, exact=True),
        row.fields,
        args.token,
        transcoders,
        turn=args.turn,
        index=index,
        budget=args.budget,
        max_nodes=args.max_nodes,
        progress=True,
    )
    options.report(args, result, print_why)
