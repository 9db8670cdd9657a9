"""What `train` does once its flags are known to exist. Importing this takes seconds."""

import io
import os
import sys
from argparse import Namespace
from contextlib import redirect_stderr
from typing import Any

from sae_lens.training._interruption import InterruptedException

from sae_lens_transcoders.cli.tables import print_json, print_memory
from sae_lens_transcoders.ops.job import n_ranks
from sae_lens_transcoders.plugin import parse_training_flags
from sae_lens_transcoders.training.memory import MemoryEstimate
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner


def start(args: Namespace, flags: list[str], literal: dict[str, Any]) -> None:
    cfg = _parsed(flags)
    for name, value in literal.items():
        setattr(cfg, name, value)
    if args.dry_run:
        _print_needs(cfg, n_ranks() if args.ranks is None else args.ranks, args.json)
        return
    try:
        TranscoderTrainingRunner(cfg).run()
    except InterruptedException as stop:
        print(stop, file=sys.stderr)
        raise KeyboardInterrupt from None


def _parsed(flags: list[str]) -> Any:
    """SAELens's parser answers a mistake with pages of usage, of which the last line is kept."""
    try:
        with redirect_stderr(complaint := io.StringIO()):
            cfg = parse_training_flags(flags)
    except SystemExit as exit:
        if not exit.code:  # after its own help
            raise
        raise ValueError(f"{complaint.getvalue().rpartition('error: ')[2].strip()}.") from None
    sys.stderr.write(complaint.getvalue())
    return cfg


def _print_needs(cfg: Any, size: int, as_json: bool) -> None:
    estimate = MemoryEstimate(cfg, size)
    needs = [
        {"rank": rank, "device": device, "bytes": sum(parts.values()), "parts": parts}
        for rank in range(min(size, 2))
        for device, parts in estimate.of_rank(rank).items()
    ]
    if int(os.environ.get("RANK", 0)) and n_ranks() > 1:
        return
    if as_json:
        print_json(needs)
        return
    print_memory(needs, size)
