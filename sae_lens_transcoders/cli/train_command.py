import json
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml
from sae_lens.training._interruption import InterruptedException

from sae_lens_transcoders.plugin import parse_training_flags
from sae_lens_transcoders.training.config import TrainingTranscoderConfig
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner

# Settings whose YAML values have no spelling as flags.
_TAKEN_AS_THEY_ARE = (
    *("checkpoint_path", "output_path", "sequence_separator_token"),
    *("seqpos_slice", "exclude_special_tokens"),
)


def run(args: Namespace) -> None:
    settings = _read(Path(args.config)) if args.config else {}
    literal = {
        name: settings.pop(name)
        for name in _TAKEN_AS_THEY_ARE
        if isinstance(settings.get(name, ""), list | None)
    }
    flags = [*(word for item in settings.items() for word in _flag(*item)), *args.flags]
    if "--help" in flags or "-h" in flags or not flags:
        print("--config FILE reads any of these flags from YAML; those given here outrank it.\n")
        flags.append("--help")
    cfg = parse_training_flags(["--architecture", "topk_transcoder", *flags])
    for name, value in literal.items():
        if f"--{name}" not in (flag.partition("=")[0] for flag in args.flags):
            setattr(cfg, name, value)
    if not isinstance(cfg.sae, TrainingTranscoderConfig):
        raise ValueError(f"The architecture {cfg.sae.architecture()} is not a transcoder.")
    try:
        TranscoderTrainingRunner(cfg).run()
    except InterruptedException as stop:
        print(stop, file=sys.stderr)
        raise KeyboardInterrupt from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads 5e-4 and 1e6 as the numbers that people mean."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d+\.?\d*[eE][-+]?\d+$"), None
)


def _read(file: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(file.read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must map the names of flags to their values.")
    return {str(name).lower(): value for name, value in settings.items()}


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
