"""Every command's flags. Nothing heavy is imported here, so that --help is fast."""

import argparse
from typing import NoReturn

_TRANSCODER = "a file or folder in any format, RELEASE/ID, or ORG/REPO[/PATH] on the hub"
_DATA = "a file, folder, glob or hub data set, which may end in #subset=NAME,split=NAME"
_TRANSCODERS = f"each is {_TRANSCODER}; a folder of several or a whole RELEASE also works"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Report a usage error on one line, like all our other errors."""
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sae-lens-transcoders", description="MLP transcoders for SAELens.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, summary in [
        ("demo", _demo, "find out why a small model calls a tool, from start to finish"),
        ("list", _json, "list the released transcoders"),
        ("inspect", _inspect, "describe a transcoder, or a folder of them"),
        ("convert", _convert, "write transcoders in another format"),
        ("preview", _preview, "show rows of data as the model will read them"),
        ("eval", _eval, "measure a transcoder, or a set, on one or more corpora"),
        ("why", _why, "explain why the model calls a tool, or does not, in one conversation"),
        ("turns", _turns, "score every assistant turn of a log"),
        ("fix", _fix, "sweep a vector or feature edits, and count the calls stopped and induced"),
        ("explain", _explain, "find the vector and features that make a model predict a token"),
        ("graph", _graph, "trace a prompt's attribution graph"),
        ("index", _index, "read a corpus once, and store a card for every feature"),
        ("features", _features, "search for features, and show their cards"),
    ]:
        add_flags(commands.add_parser(name, help=summary, description=summary))
    summary = "train transcoders; takes SAELens's flags, plus --layers, --config and --dry_run"
    train = commands.add_parser("train", help=summary, add_help=False, allow_abbrev=False)
    train.add_argument("--config")
    train.add_argument("--dry_run", action="store_true")
    train.add_argument("--ranks", type=int)
    _json(train)
    return parser


def _demo(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    _call_token(command)
    command.add_argument("--tokens", type=int, default=16_384, help="number of training tokens")
    command.add_argument(
        "--out", default="demo-output", help="output folder; gets a number if it exists"
    )
    _screening(command)


def _inspect(command: argparse.ArgumentParser) -> None:
    _source(command)
    _json(command)


def _convert(command: argparse.ArgumentParser) -> None:
    _source(command)
    command.add_argument(
        "destination", help="a new or empty folder; with --to release, also a .pt file"
    )
    formats = ("sae_lens", "release", "sparsify", "circuit_tracer")
    command.add_argument("--to", required=True, choices=formats)
    command.add_argument("--model", help="the model's name, if the source does not record it")


def _preview(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", help=_DATA)
    command.add_argument("--model", required=True, help="the model; only its tokenizer is loaded")
    command.add_argument("--revision", help="the model's revision on the hub")
    command.add_argument(
        "--rows", type=int, help="rows to show (default: 3, or with --json all of a local source)"
    )
    command.add_argument("--template_date", help="the date the chat template gets as today's")
    _json(command)


def _source(command: argparse.ArgumentParser) -> None:
    command.add_argument("transcoder", help=_TRANSCODER)
    command.add_argument("--layer", type=int, help="the layer to take from a folder or a release")
    _k(command)


def _eval(command: argparse.ArgumentParser) -> None:
    _inspect(command)
    _model_and_corpus(command)
    command.add_argument(
        "--data",
        action="append",
        help=f"{_DATA}; repeat to compare (default for a release: its model card's corpus)",
    )
    command.add_argument(
        "--context_size", type=int, help="tokens per context (default: the transcoder's)"
    )
    losses = command.add_mutually_exclusive_group()
    losses.add_argument("--no_losses", action="store_true", help="skip loss and KL (much faster)")
    losses.add_argument(
        "--layer_losses",
        action="store_true",
        help="for a set, also splice each layer alone (two more passes for each)",
    )
    command.add_argument(
        "--graph_prompts",
        metavar="FILE",
        help="lines or conversations; gives their graphs' mean replacement and completeness",
    )
    command.add_argument("--max_nodes", type=int, default=1024, help="features in each graph")


def _explain(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--pairs", help="rows with `clean` and `corrupt` prompts, or a folder with a manifest.jsonl"
    )
    source.add_argument(
        "--requests", help="a file with one request per line; the verbs turn each into a pair"
    )
    command.add_argument("--token", required=True, help="the token predicted on clean prompts")
    command.add_argument("--out", required=True, help="a folder for the report")
    command.add_argument(
        "--layer", type=int, help="the layer to fit the vector at (default: chosen by patching)"
    )
    _optional_transcoders(command)
    command.add_argument("--clean_verbs", nargs="+", help="verbs that lead to the token")
    command.add_argument("--corrupt_verbs", nargs="+", help="verbs that do not")
    _context(command, "the requests")
    command.add_argument(
        "--mechanism",
        action="store_true",
        help="also heads, the lens, patching, mediation and ablations (slow)",
    )
    command.add_argument("--sweep_verb", action="store_true", help="also patch at the verb (slow)")
    command.add_argument("--examples", type=int, default=2, help="number of pairs to generate from")
    cards = command.add_mutually_exclusive_group()
    cards.add_argument(
        "--data", help="a corpus for the features' top contexts (default: a few held-out prompts)"
    )
    _index_flag(cards)
    _screening(command)
    _model_and_corpus(command)


def _why(command: argparse.ArgumentParser) -> None:
    command.add_argument("conversation", help="a file with a conversation in any shape, or a log")
    command.add_argument("--row", type=int, help="which conversation of a log, from 1")
    command.add_argument(
        "--turn",
        type=int,
        help="the assistant's turn: 1 is its first, -1 its last (default: the one awaited, or "
        "else its last call)",
    )
    command.add_argument("--out", required=True, help="a folder for the report")
    command.add_argument("--budget", type=int, help="tokens to run again in testing removals")
    command.add_argument("--max_nodes", type=int, help="features in the graph")
    _index_flag(command)
    _optional_transcoders(command)
    _conversations(command)


def _turns(command: argparse.ArgumentParser) -> None:
    command.add_argument("log", help=_DATA)
    command.add_argument("--vector", help="also read the stream along this saved vector")
    _json(command)
    _conversations(command)


def _fix(command: argparse.ArgumentParser) -> None:
    fix = command.add_mutually_exclusive_group(required=True)
    fix.add_argument("--vector", help="a vector that `explain` saved")
    fix.add_argument(
        "--features",
        nargs="+",
        metavar="LAYER:N[=AMOUNT]",
        help="to scale by 1 + strength or, with amounts, to steer",
    )
    command.add_argument("--should_call", help=f"conversations that should lead to a call: {_DATA}")
    command.add_argument("--should_not_call", help="conversations that should not")
    command.add_argument("--log", help="conversations whose every turn should go as it is recorded")
    command.add_argument("--out", required=True, help="a folder for the report")
    command.add_argument(
        "--strengths", nargs="+", type=float, help="multiples of the fix to try (default: -2 to 2)"
    )
    command.add_argument("--text", help="ordinary text for the harm (default: Python's docstrings)")
    command.add_argument(
        "--max_kl", type=float, default=0.5, help="the most harm to recommend (default: 0.5)"
    )
    _optional_transcoders(command)
    _conversations(command)


def _conversations(command: argparse.ArgumentParser) -> None:
    _call_token(command)
    _context(command, "rows without their own")
    _model(command)


def _call_token(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--token", help="the token to explain (default: the one that starts the model's tool call)"
    )


def _context(command: argparse.ArgumentParser, whom: str) -> None:
    command.add_argument("--tools", help=f"a JSON file with the list of tools for {whom}")
    system = command.add_mutually_exclusive_group()
    system.add_argument("--system", help=f"a system prompt for {whom}")
    system.add_argument("--system_file", help="a file with that prompt")


def _optional_transcoders(command: argparse.ArgumentParser) -> None:
    command.add_argument("--transcoders", nargs="+", default=[], help=_TRANSCODERS)
    _k(command)


def _graph(command: argparse.ArgumentParser) -> None:
    command.add_argument("--transcoders", nargs="+", required=True, help=_TRANSCODERS)
    _k(command)
    prompt = command.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="a text")
    prompt.add_argument("--conversation", help="a JSON file with one conversation, in any shape")
    command.add_argument("--out", required=True, help="a folder for report.html and graph.json")
    _index_flag(command)
    target = command.add_mutually_exclusive_group()
    target.add_argument(
        "--token", help="explain its margin over its best rival (default: the likeliest tokens)"
    )
    target.add_argument("--vector", help="explain the stream along a vector that `explain` saved")
    target.add_argument("--feature", help="explain a feature: LAYER:N or LAYER:N:POSITION")
    command.add_argument("--against", help="the rival of --token")
    command.add_argument("--max_nodes", type=int, default=1024, help="features to expand")
    for name, default in (("node", 0.8), ("edge", 0.98)):
        summary = f"the share of the {name}s' influence that pruning keeps (default: {default})"
        command.add_argument(f"--{name}_threshold", type=float, default=default, help=summary)
    command.add_argument(
        "--check", type=int, default=0, help="ablate this many top features in the real model"
    )
    _model(command)


def _index(command: argparse.ArgumentParser) -> None:
    command.add_argument("transcoders", nargs="+", help=_TRANSCODERS)
    command.add_argument("--data", action="append", required=True, help=f"{_DATA}; may be repeated")
    command.add_argument("--out", required=True, help="a folder; an index in it is added to")
    _reading_for_cards(command)


def _features(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "transcoders", nargs="*", help=f"for --data, --like, --direction and --near: {_TRANSCODERS}"
    )
    _index_flag(command)
    which = command.add_mutually_exclusive_group()
    which.add_argument("--features", nargs="+", help="show these, named as N or LAYER:N")
    which.add_argument("--search", metavar="WORD", help="find those that fire on or near it")
    which.add_argument("--promotes", metavar="TOKEN", help="find those that promote it")
    which.add_argument("--like", nargs="+", metavar="TEXT", help="find those that fire on these")
    which.add_argument("--direction", metavar="FILE", help="find those that write a saved vector")
    which.add_argument("--near", metavar="LAYER:N", help="find a feature's nearest neighbours")
    command.add_argument("--unlike", nargs="+", metavar="TEXT", help="counter-examples for --like")
    command.add_argument("--n", type=int, default=20, help="how many to find (default: 20)")
    command.add_argument("--layers", type=int, nargs="+", help="search only these layers")
    command.add_argument("--out", help="a folder for the report")
    command.add_argument(
        "--neuronpedia",
        action="store_true",
        help="write Neuronpedia's feature files instead; of all features unless you choose some",
    )
    command.add_argument("--data", help=f"without an index, read this for the --features: {_DATA}")
    _reading_for_cards(command)


def _reading_for_cards(command: argparse.ArgumentParser) -> None:
    command.add_argument("--contexts", type=int, help="top contexts for each feature (default: 8)")
    command.add_argument(
        "--context_size", type=int, help="tokens per context (default: the transcoder's)"
    )
    _k(command)
    _model_and_corpus(command)


def _index_flag(command: argparse._ActionsContainer) -> None:
    command.add_argument("--index", help="a folder that `index` wrote, for the features' cards")


def _model(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--model", help="the model (default: the one in the transcoder's metadata)"
    )
    command.add_argument("--revision", help="the model's revision (default: the transcoder's)")
    command.add_argument(
        "--allow_other_model",
        action="store_true",
        help="use a model that the transcoder was not trained on, such as a fine-tuned one",
    )
    command.add_argument(
        "--device", help="the device to run on (default: the GPU, if there is one)"
    )
    command.add_argument(
        "--model_dtype", help="the model's dtype (default: its own; float32 on CPU)"
    )


def _model_and_corpus(command: argparse.ArgumentParser) -> None:
    _model(command)
    command.add_argument(
        "--max_tokens",
        type=int,
        help="tokens to read from each --data (default: all if local, 100,000 from the hub)",
    )


def _k(command: argparse.ArgumentParser) -> None:
    command.add_argument("--k", type=int, help="TopK's k (0 for ReLU), if a .pt file lacks it")


def _screening(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--no_screen",
        action="store_true",
        help="keep all pairs, not only those where just the clean prompt predicts the token",
    )


def _json(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")
