from argparse import Namespace
from collections import defaultdict
from typing import Any

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_fix
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.decisions.fixes import STRENGTHS
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.report.pages import check_fix, require_unused


def run(args: Namespace) -> None:
    require_unused(args.out)
    if not (sources := list(filter(None, (args.should_call, args.should_not_call, args.log)))):
        raise ValueError("Give --should_call, --should_not_call or --log.")
    for source in filter(None, (*sources, args.text)):
        Source.of(source).try_reading()
    fix = Vector.load(args.vector) if args.vector else _features(args.features)
    context, transcoders = options.context(args), options.transcoders(args, args.transcoders)
    args.model = args.model or getattr(fix, "model_name", None)
    result = check_fix(
        options.model(args, transcoders, exact=True),
        fix,
        args.should_call,
        args.should_not_call,
        args.token,
        transcoders,
        log=args.log,
        strengths=args.strengths or STRENGTHS,
        text=args.text,
        max_kl=args.max_kl,
        progress=True,
        **context,
    )
    options.report(args, result, print_fix)


def _features(words: list[str]) -> dict[int, Any]:
    edits = options.listed(words)
    amounts = defaultdict[int, dict[int, float]](dict)
    if len(kinds := {"=" in edit for edit in edits}) > 1:
        raise ValueError("Give all of the features an amount, or none.")
    for edit in edits:
        name, has_amount, amount = edit.partition("=")
        layer, number = options.feature(name)
        if number in amounts[layer]:
            raise ValueError(f"The feature {name} is given twice.")
        try:
            amounts[layer][number] = float(amount if has_amount else 1)
        except ValueError:
            raise ValueError(f"The amount in {edit} is not a number.") from None
    return amounts if True in kinds else {layer: list(own) for layer, own in amounts.items()}
