import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml
from sae_lens.training._interruption import InterruptedException

from sae_lens_transcoders.plugin import parse_training_flags
from sae_lens_transcoders.training.config import TrainingTranscoderConfig
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner


def run(args: Namespace) -> None:
    flags = [*(_flags_in(Path(args.config)) if args.config else []), *args.flags]
    if "--help" in flags or "-h" in flags or not flags:
        print("--config FILE reads any of these flags from YAML; those given here outrank it.\n")
        flags.append("--help")
    cfg = parse_training_flags(["--architecture", "topk_transcoder", *flags])
    if not isinstance(cfg.sae, TrainingTranscoderConfig):
        raise ValueError(f"The architecture {cfg.sae.architecture()} is not a transcoder.")
    try:
        TranscoderTrainingRunner(cfg).run()
    except InterruptedException as stop:
        print(stop, file=sys.stderr)
        raise KeyboardInterrupt from None


def _flags_in(file: Path) -> list[str]:
    try:
        settings = yaml.safe_load(file.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must map the names of flags to their values.")
    return [word for name, value in settings.items() for word in _flag(str(name).lower(), value)]


def _flag(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if name in ("sae", "logger") and isinstance(value, dict):
        return [word for item in value.items() for word in _flag(*item)]
    if isinstance(value, list):
        return [f"--{name}", *map(_word, value)]
    return [f"--{name}={_word(value)}"]


def _word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
