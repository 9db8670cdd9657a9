import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sae_lens_transcoders.cli.imports import import_quickly
from sae_lens_transcoders.cli.train_flags import (
    DEFAULT_ARCHITECTURE,
    OWN_FLAGS,
    help_text,
    require_known,
    takes_one_value,
)
from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.files import shipped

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
        print(help_text())
        return
    require_known(flags)
    if not args.dry_run and (args.ranks is not None or args.json):
        raise ValueError("--ranks and --json go with --dry_run. Start several ranks with torchrun.")
    given = {flag.partition("=")[0] for flag in args.flags}
    literal = {name: value for name, value in literal.items() if f"--{name}" not in given}
    flags = ["--architecture", DEFAULT_ARCHITECTURE, *flags]
    import_quickly("training_run").start(args, flags, literal)


def _config_file(name: str) -> Path:
    recipes = {file.stem: file for file in sorted(shipped("recipes").glob("*.yaml"))}
    if (file := Path(name).expanduser()).exists():
        return file
    if name not in recipes:
        raise FileNotFoundError(f"{name} is not a file, nor a recipe: {', '.join(recipes)}.")
    return recipes[name]


def _read(file: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in _flattened(read_config(file)):
        if (name := str(key).lower()) in settings:
            raise ValueError(f"{file} gives {name} twice.")
        if name in OWN_FLAGS and name != "architecture":
            raise ValueError(f"{file} cannot give {name}. Pass --{name} on the command line.")
        if isinstance(value, list) and takes_one_value(name):
            raise ValueError(f"{file} gives a list for {name}, which takes one value.")
        settings[name] = value
    return settings


def _flattened(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        is_group = str(key).lower() in ("sae", "logger") and isinstance(value, dict)
        yield from value.items() if is_group else [(key, value)]


def _flag(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, list):
        return [f"--{name}", *map(_word, value)]
    return [f"--{name}={_word(value)}"]


def _word(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
