import sys
from argparse import Namespace
from collections import defaultdict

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
    fix = Vector.load(args.vector) if args.vector else _amounts(args.features)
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
    report = options.save_report(args, result)
    print_fix(result)
    print(f"The report is {report}", file=sys.stderr)


def _amounts(edits: list[str]) -> dict[int, dict[int, float]]:
    amounts = defaultdict[int, dict[int, float]](dict)
    for edit in edits:
        name, _, amount = edit.partition("=")
        try:
            layer, number = map(int, name.split(":"))
            amounts[layer][number] = float(amount)
        except ValueError:
            raise ValueError(f"Give a feature's edit as LAYER:N=AMOUNT, not {edit}.") from None
    return amounts
