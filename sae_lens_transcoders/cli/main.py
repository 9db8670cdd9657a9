"""The `sae-lens-transcoders` command. Heavy imports wait for a subcommand, to keep help quick."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

_TRANSCODER = "a .pt file, an SAELens folder, or RELEASE/ID"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, args_left = parser.parse_known_args(argv)
    if args.command == "train":
        args.flags = args_left
    elif args_left:
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")
    try:
        import_module(f"sae_lens_transcoders.cli.{args.command}_command").run(args)
    except (ValueError, OSError, FloatingPointError, ImportError, argparse.ArgumentError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sae-lens-transcoders", description="MLP transcoders for SAELens."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small transcoder, load it and splice it in")
    demo.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    demo.add_argument("--layer", type=int, default=6)
    demo.add_argument("--tokens", type=int, default=131_072, help="how many to train on")
    demo.add_argument("--out", default="demo-output", help="numbered if it exists")

    listing = commands.add_parser("list", help="show the released transcoders")

    inspect = commands.add_parser("inspect", help="describe a transcoder, or a folder of them")
    _add_transcoder(inspect)

    train = commands.add_parser(
        "train",
        help="train transcoders: SAELens's flags, --layers and --config",
        add_help=False,
        allow_abbrev=False,
    )
    train.add_argument("--config")

    evaluate = commands.add_parser("eval", help="measure a transcoder on one or more corpora")
    _add_transcoder(evaluate)
    evaluate.add_argument("--model", help="by default, the one in the transcoder's metadata")
    evaluate.add_argument(
        "--data",
        action="append",
        help="a file or a hub data set; repeat it to compare. A release defaults to its card's",
    )
    evaluate.add_argument(
        "--max_tokens", type=int, help="for each source; by default all of a file, or else 100,000"
    )
    evaluate.add_argument("--context_size", type=int, help="by default, the transcoder's own")
    evaluate.add_argument("--no_losses", action="store_true", help="skip loss and KL: much faster")
    evaluate.add_argument("--device", help="by default, the GPU if there is one")
    evaluate.add_argument("--model_dtype", help="by default float32 on a CPU, or else its own")

    for command in (listing, inspect, evaluate):
        command.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def _add_transcoder(command: argparse.ArgumentParser) -> None:
    command.add_argument("transcoder", help=_TRANSCODER)
    command.add_argument("--layer", type=int, help="picks one from a folder or a release")
    command.add_argument("--k", type=int, help="for a .pt file that does not say; 0 for ReLU")
