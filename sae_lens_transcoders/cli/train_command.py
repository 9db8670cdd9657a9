import io
import json
import os
import re
import sys
from argparse import Namespace
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from sae_lens.training._interruption import InterruptedException

from sae_lens_transcoders.cli.tables import print_json, print_memory
from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.files import shipped
from sae_lens_transcoders.ops.job import n_ranks
from sae_lens_transcoders.plugin import parse_training_flags
from sae_lens_transcoders.suggestions import did_you_mean
from sae_lens_transcoders.training.config import CONFIGS
from sae_lens_transcoders.training.memory import MemoryEstimate
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner

_OWN_FLAGS = """\
--config FILE|RECIPE  read any of the flags below from YAML; those given here outrank it
--dry_run             print each device's memory need, from the model's config alone
--ranks N, --json     with --dry_run: plan for N ranks, and print JSON
"""
# Settings whose YAML values have no spelling as flags.
_TAKEN_AS_THEY_ARE = (
    *("checkpoint_path", "output_path", "sequence_separator_token"),
    *("seqpos_slice", "exclude_special_tokens"),
)


def run(args: Namespace) -> None:
    settings = _read(_config_file(args.config)) if args.config else {}
    literal = {
        name: settings.pop(name)
        for name in _TAKEN_AS_THEY_ARE
        if isinstance(settings.get(name, ""), list | None)
    }
    flags = [*(word for item in settings.items() for word in _flag(*item)), *args.flags]
    if "--help" in flags or "-h" in flags or not flags:
        print(_OWN_FLAGS)
        flags.append("--help")
    cfg = _parsed(["--architecture", "topk_transcoder", *flags])
    for name, value in literal.items():
        if f"--{name}" not in (flag.partition("=")[0] for flag in args.flags):
            setattr(cfg, name, value)
    if args.dry_run:
        _print_needs(cfg, n_ranks() if args.ranks is None else args.ranks, args.json)
        return
    if args.ranks is not None or args.json:
        raise ValueError("--ranks and --json go with --dry_run. Start several ranks with torchrun.")
    try:
        TranscoderTrainingRunner(cfg).run()
    except InterruptedException as stop:
        print(stop, file=sys.stderr)
        raise KeyboardInterrupt from None


def _parsed(flags: list[str]) -> Any:
    """SAELens's parser answers a mistake with pages of usage, of which the last line is kept."""
    architectures = [config.architecture() for config in CONFIGS]
    if (chosen := re.findall(r"--architecture[ =](\S*)", " ".join(flags))[-1]) not in architectures:
        hint = did_you_mean(chosen, architectures, cutoff=0)
        raise ValueError(f"The architecture {chosen} is not a transcoder.{hint}")
    try:
        with redirect_stderr(complaint := io.StringIO()):
            cfg = parse_training_flags(flags)
        sys.stderr.write(complaint.getvalue())
        return cfg
    except SystemExit as exit:
        if not exit.code:  # after --help
            raise
    usage, _, cause = complaint.getvalue().rpartition("error: ")
    slip = re.search(r"unrecognized arguments: (--[\w-]+)", cause)
    hint = did_you_mean(slip[1], re.findall(r"--\w+", usage)) if slip else ""
    raise ValueError(f"{cause.strip()}.{hint}")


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


def _config_file(name: str) -> Path:
    recipes = {file.stem: file for file in sorted(shipped("recipes").glob("*.yaml"))}
    if (file := Path(name).expanduser()).exists():
        return file
    if name not in recipes:
        raise FileNotFoundError(f"{name} is not a file, nor a recipe: {', '.join(recipes)}.")
    return recipes[name]


def _read(file: Path) -> dict[str, Any]:
    return {str(name).lower(): value for name, value in read_config(file).items()}


def _flag(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if name in ("sae", "logger") and isinstance(value, dict):
        return [word for item in value.items() for word in _flag(*item)]
    if isinstance(value, list):
        return [f"--{name}", *map(_word, value)]
    return [f"--{name}={_word(value)}"]


def _word(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
