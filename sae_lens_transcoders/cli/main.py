"""The `sae-lens-transcoders` command. Heavy imports wait for a subcommand, to keep help quick."""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from sae_lens_transcoders.suggestions import did_you_mean

_TRANSCODER = "a file or folder in any format, RELEASE/ID, or ORG/REPO[/PATH] on the hub"
_DATA = "a file, folder, glob or hub data set, which may end in #subset=NAME,split=NAME"
_TRANSCODERS = f"each {_TRANSCODER}; or a folder of several, or a whole RELEASE"


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, args_left = parser.parse_known_args(argv)
    if args.command == "train":
        args.flags = args_left
    elif args_left:
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        import_module(f"sae_lens_transcoders.cli.{args.command}_command").run(args)
    except (ValueError, OSError, FloatingPointError, ImportError, argparse.ArgumentError) as error:
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """In one line, like every other mistake."""
        slip = re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message)
        hint = did_you_mean(slip[1], re.findall(r"\w+", slip[2])) if slip else ""
        self.exit(2, f"error: {message}.{hint} See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sae-lens-transcoders", description="MLP transcoders for SAELens.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, summary in [
        ("demo", _demo, "find out why a small model calls a tool, from start to finish"),
        ("list", _json, "show the released transcoders"),
        ("inspect", _inspect, "describe a transcoder, or a folder of them"),
        ("convert", _convert, "write transcoders in another format"),
        ("preview", _preview, "show rows of data as the model will read them"),
        ("eval", _eval, "measure a transcoder on one or more corpora"),
        ("explain", _explain, "find the vector and the features behind a contrast of prompts"),
        ("features", _features, "show where features fire, and which tokens they promote"),
    ]:
        add_flags(commands.add_parser(name, help=summary, description=summary))
    summary = "train transcoders: SAELens's flags, --layers, --config and --dry_run"
    train = commands.add_parser("train", help=summary, add_help=False, allow_abbrev=False)
    train.add_argument("--config")
    train.add_argument("--dry_run", action="store_true")
    train.add_argument("--ranks", type=int)
    _json(train)
    return parser


def _demo(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    command.add_argument(
        "--token", default="<tool_call>", help="with which that model calls a tool"
    )
    command.add_argument("--tokens", type=int, default=49_152, help="how many to train on")
    command.add_argument("--out", default="demo-output", help="numbered if it exists")
    _screening(command)


def _inspect(command: argparse.ArgumentParser) -> None:
    _source(command)
    _json(command)


def _convert(command: argparse.ArgumentParser) -> None:
    _source(command)
    command.add_argument("destination", help="a new folder, or for release also a .pt file")
    formats = ("sae_lens", "release", "sparsify", "circuit_tracer")
    command.add_argument("--to", required=True, choices=formats)
    command.add_argument("--model", help="for a source that does not name its model")


def _preview(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", help=_DATA)
    command.add_argument("--model", required=True, help="only its tokenizer is loaded")
    command.add_argument("--revision", help="of the model")
    command.add_argument("--rows", type=int, help="by default 3, or with --json all of a file")
    command.add_argument("--template_date", help="what the chat template takes for today")
    _json(command)


def _source(command: argparse.ArgumentParser) -> None:
    command.add_argument("transcoder", help=_TRANSCODER)
    command.add_argument("--layer", type=int, help="picks one from a folder or a release")
    _k(command)


def _eval(command: argparse.ArgumentParser) -> None:
    _inspect(command)
    _model_and_corpus(command)
    command.add_argument(
        "--data",
        action="append",
        help=f"{_DATA}; repeat it to compare. A release defaults to its card's",
    )
    command.add_argument("--context_size", type=int, help="by default, the transcoder's own")
    command.add_argument("--no_losses", action="store_true", help="skip loss and KL: much faster")


def _explain(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("--pairs", help="rows with `clean` and `corrupt`, or the authors' folder")
    source.add_argument("--requests", help="one on each line, to be made into pairs by the verbs")
    command.add_argument("--token", required=True, help="the one that clean prompts lead to")
    command.add_argument("--out", required=True, help="a folder for the report")
    command.add_argument("--layer", type=int, help="by default, chosen by the sweep")
    command.add_argument("--transcoders", nargs="+", default=[], help=_TRANSCODERS)
    _k(command)
    command.add_argument("--clean_verbs", nargs="+")
    command.add_argument("--corrupt_verbs", nargs="+")
    command.add_argument("--tools", help="a JSON file with the list of tools for the requests")
    command.add_argument("--system", help="a system prompt for the requests")
    command.add_argument("--sweep_verb", action="store_true", help="also patch the verb: slow")
    command.add_argument("--examples", type=int, default=2, help="pairs to generate text from")
    command.add_argument("--data", help="a corpus for contexts; by default a few of the prompts")
    _screening(command)
    _model_and_corpus(command)


def _features(command: argparse.ArgumentParser) -> None:
    command.add_argument("transcoders", nargs="+", help=_TRANSCODERS)
    _k(command)
    command.add_argument("--features", nargs="+", required=True, help="as N, or as LAYER:N")
    command.add_argument("--data", required=True, help=_DATA)
    command.add_argument("--out", required=True, help="a folder for the report")
    command.add_argument("--contexts", type=int, default=8, help="how many for each feature")
    command.add_argument("--context_size", type=int, help="by default, the transcoder's own")
    _model_and_corpus(command)


def _model_and_corpus(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", help="by default, the one in the transcoder's metadata")
    command.add_argument("--revision", help="of the model; by default, the transcoder's own")
    command.add_argument(
        "--allow_other_model",
        action="store_true",
        help="use a model that the transcoder was not trained on, such as a fine-tuned one",
    )
    command.add_argument("--device", help="by default, the GPU if there is one")
    command.add_argument("--model_dtype", help="by default its own, or float32 on a CPU")
    command.add_argument(
        "--max_tokens", type=int, help="of each --data; by default all of a file, or else 100,000"
    )


def _k(command: argparse.ArgumentParser) -> None:
    command.add_argument("--k", type=int, help="for a .pt file that does not say; 0 for ReLU")


def _screening(command: argparse.ArgumentParser) -> None:
    command.add_argument("--no_screen", action="store_true", help="keep pairs that do not flip")


def _json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")
