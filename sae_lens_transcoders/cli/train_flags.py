"""The flags of `train`, read from the source of the configs that declare them.

SAELens's parser is the one that reads a command line, but importing it takes seconds. Help and a
mistyped name need only each field's name, default and description, which `ast` gives at once.
"""

import ast
import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from sae_lens_transcoders.suggestions import did_you_mean

DEFAULT_ARCHITECTURE = "topk_transcoder"
OWN_FLAGS = {
    "config": "A YAML file, or a recipe's name, with settings. Flags given here outrank it.",
    "dry_run": "Print each device's memory need, from the model's config alone.",
    "ranks": "With --dry_run, plan for this many.",
    "json": "With --dry_run, print JSON.",
    "architecture": f"One of those below. (default: {DEFAULT_ARCHITECTURE})",
    "help": "Show this.",
}
_OUR_MEANINGS = {
    "model_name": "A model on the hub, or a local folder.",
    "hook_name": "The MLP, as in blocks.8.mlp.",
    "dataset_path": "A file, folder, glob or hub data set.",
    "dtype": "Of the saved weights.",
    "lr": "Multiplies steps that warm up, have a limit, and shrink. It rarely needs changing.",
    "lr_scheduler_name": "constant, cosineannealing or cosineannealingwarmrestarts. With "
    "constant and no lr_decay_steps, steps fall linearly to zero over the whole run.",
    "feature_sampling_window": "The steps over which firing rates are counted.",
}
"""Where SAELens's description would mislead about a transcoder."""
_REFUSED_LOGS = "log_activations_store_to_wandb", "log_optimizer_state_to_wandb"
_OTHER_TOOLS_NAMES = {
    "model": "model_name",
    "learning_rate": "lr",
    "batch_size": "train_batch_size_tokens",
    "num_latents": "d_sae",
}
_SHARED = "TrainingTranscoderConfig"
_NO_DEFAULT = "model_name", "hook_name", "d_in", "d_sae"
"""Their defaults stand for "not given"."""


def architectures() -> dict[str, dict[str, str]]:
    """Each one's own flags, with their help."""
    return {
        ast.literal_eval(returned.value): _flags(config)
        for config in _classes("sae_lens_transcoders", "training/config.py").values()
        for method in config.body
        if isinstance(method, ast.FunctionDef) and method.name == "architecture"
        if isinstance(returned := method.body[-1], ast.Return) and returned.value
    }


def flag_names(architecture: str) -> set[str]:
    inherited = _flags(_classes("sae_lens", "saes/sae.py")["SAEConfig"])
    return {*OWN_FLAGS, *inherited, *architectures()[architecture], *_shared(), *_run(), *_logs()}


def takes_one_value(name: str) -> bool:
    """Whether the setting's type is plainly a number, a string or a bool."""
    ours = _classes("sae_lens_transcoders", "training/config.py")
    configs = ours | _classes("sae_lens", "config.py")
    types = [
        ast.unparse(field.annotation)
        for config in configs.values()
        for field in config.body
        if isinstance(field, ast.AnnAssign) and ast.unparse(field.target) == name
    ]
    return bool(types) and not re.search("list|tuple|Sequence|Any", " ".join(types))


def require_known(flags: Sequence[str]) -> None:
    """Checks the names alone, in all of their spellings: --sae.k, --noautocast, or a start."""
    chosen = DEFAULT_ARCHITECTURE
    for word, following in zip(flags, [*flags[1:], ""], strict=True):
        if (name := word.partition("="))[0] in ("--architecture", "--sae"):
            chosen = name[2] if name[1] else following
    if chosen not in architectures():
        ours = ", ".join(name + " (ReLU)" * (name == "transcoder") for name in architectures())
        raise ValueError(f"The architecture {chosen} is not a transcoder. Choose from {ours}.")
    names = flag_names(chosen)
    for flag in (word.partition("=")[0] for word in flags if re.match(r"--[\w.-]+(=|$)", word)):
        start = flag[2:].rpartition(".")[2]
        if meant := _OTHER_TOOLS_NAMES.get(start):
            raise ValueError(f"There is no flag {flag}. Did you mean --{meant}?")
        if any(one.startswith(start) for name in names for one in (name, f"no{name}")):
            continue
        if others := [name for name, own in architectures().items() if start in own]:
            raise ValueError(f"{flag} goes with --architecture {' or '.join(others)}.")
        hint = did_you_mean(flag, (f"--{name}" for name in names), cutoff=0.7)
        if start.startswith("no_") and start[3:] in names:
            hint = f" Did you mean --{start[3:]} False?"
        raise ValueError(f"There is no flag {flag}.{hint}")


def help_text() -> str:
    read = _flags(_classes("sae_lens_transcoders", "training/settings.py")["RunSettings"])
    run = {name: text for name, text in _run().items() if name in {*read, "dtype"}}
    sections = {
        "usage: sae-lens-transcoders train [--FLAG VALUE ...]": OWN_FLAGS,
        "The transcoder": {name: text for name, text in _shared().items() if name in _described()},
        **{f"--architecture {name}": own for name, own in architectures().items()},
        "The run, as in SAELens": {
            name: run[name] for name in run if name not in ("sae", "logger")
        },
        "Weights & Biases": {n: text for n, text in _logs().items() if n not in _REFUSED_LOGS},
    }
    rest = ", ".join(f"--{name}" for name in (*_run(), *_REFUSED_LOGS) if name not in run)
    parts = ["\n".join([title, *_lines(flags)]) for title, flags in sections.items()]
    return "\n\n".join(
        [*parts, _filled(f"SAELens's other flags do nothing, or are refused: {rest}")]
    )


def _shared() -> dict[str, str]:
    return _flags(_classes("sae_lens_transcoders", "training/config.py")[_SHARED])


def _described() -> dict[str, str]:
    return _descriptions(_classes("sae_lens_transcoders", "training/config.py")[_SHARED])


def _run() -> dict[str, str]:
    return _flags(_classes("sae_lens", "config.py")["LanguageModelSAERunnerConfig"])


def _logs() -> dict[str, str]:
    return _flags(_classes("sae_lens", "config.py")["LoggingConfig"])


@cache
def _classes(package: str, file: str) -> dict[str, ast.ClassDef]:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ImportError(f"{package} is not installed.")
    module = ast.parse(Path(spec.origin).parent.joinpath(file).read_bytes())
    return {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}


def _flags(config: ast.ClassDef) -> dict[str, str]:
    descriptions, flags = _descriptions(config) | _OUR_MEANINGS, {}
    for field in config.body:
        if isinstance(field, ast.AnnAssign):
            name, default = ast.unparse(field.target), getattr(field.value, "value", None)
            shown = "" if default in (None, "") or name in _NO_DEFAULT else f" (default: {default})"
            flags[name] = (descriptions.get(name, "") + shown).strip()
    return flags


def _descriptions(config: ast.ClassDef) -> dict[str, str]:
    """From the `Args:` of its docstring."""
    arguments = (ast.get_docstring(config) or "").partition("Args:")[2]
    entries = re.findall(r"^ {4}(\w+)(?: \(.*?\))?: (.*(?:\n {5,}.*)*)", arguments, re.MULTILINE)
    return {name: " ".join(text.split()).partition(" (default is")[0] for name, text in entries}


def _lines(flags: dict[str, str]) -> Iterator[str]:
    for name, text in flags.items():
        yield _filled(f"  --{name:26} {text}", indent=31)


def _filled(text: str, indent: int = 2) -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 120)
    return textwrap.fill(text, width, subsequent_indent=" " * indent, break_on_hyphens=False)
