from argparse import Namespace
from dataclasses import asdict, astuple

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_json, print_table
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.decisions.logs import score_turns
from sae_lens_transcoders.decisions.vector import Vector


def run(args: Namespace) -> None:
    Source.of(args.log).try_reading()
    vector, context = Vector.load(args.vector) if args.vector else None, options.context(args)
    args.model = args.model or (vector and vector.model_name)
    model = options.model(args, [], exact=True)
    scores = score_turns(model, args.log, args.token, vector, progress=True, **context)
    if args.json:
        print_json(list(map(asdict, scores)))
        return
    columns = ["Row", "Turn", "Tokens", "Recorded call", "Probability", "Margin"]
    columns += ["Along the vector"] * (vector is not None)
    print_table(columns, (astuple(one)[: len(columns)] for one in scores))
