"""The `sae-lens-transcoders` command. Subcommands are imported lazily, so that --help is fast."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from sae_lens_transcoders.cli.flags import make_parser
from sae_lens_transcoders.cli.imports import import_quickly


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, args_left = parser.parse_known_args(argv)
    if args.command == "train":
        args.flags = args_left
    elif args_left:
        parser.error(f"unrecognized arguments: {' '.join(args_left)}")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        import_quickly(f"{args.command}_command", owns_process=argv is None).run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, FloatingPointError, ImportError, argparse.ArgumentError) as error:
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
