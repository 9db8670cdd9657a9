"""A run's result on disk: one SAELens folder, or one for each layer."""

import json
import os
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

from sae_lens import Transcoder
from sae_lens.constants import (
    RUNNER_CFG_FILENAME,
    SAE_CFG_FILENAME,
    SAE_WEIGHTS_FILENAME,
    SPARSITY_FILENAME,
)
from sae_lens.util import str_to_dtype
from safetensors.torch import save_file
from torch import Tensor

from sae_lens_transcoders.analysis.evaluation import Evaluation
from sae_lens_transcoders.files import staged
from sae_lens_transcoders.formats.metadata import FORMAT_VERSION
from sae_lens_transcoders.models.architectures import site_id
from sae_lens_transcoders.training.plan import Plan

METRICS_FILENAME = "metrics.json"
_FILES = (
    SAE_CFG_FILENAME,
    SAE_WEIGHTS_FILENAME,
    SPARSITY_FILENAME,
    RUNNER_CFG_FILENAME,
    METRICS_FILENAME,
)


def layer_folder(root: Path, plan: Plan, layer: int) -> Path:
    return root / site_id(layer) if plan.cfg.sae.layers else root


def is_taken(root: Path, plan: Plan) -> bool:
    folders = (layer_folder(root, plan, layer) for layer in plan.layers)
    return any((folder / name).exists() for folder in folders for name in _FILES)


def free_name(path: Path) -> Path:
    """`path`, or else the first of `path-1`, `path-2` and so on that does not exist."""
    names = (Path(f"{path}-{n}") if n else path for n in count())
    return next(name for name in names if not name.exists())


def check_destinations(plan: Plan) -> None:
    """Refuse now what would fail, or destroy something, at the end of the run."""
    cfg = plan.cfg
    if cfg.checkpoint_path is not None:
        _writable_home(Path(cfg.checkpoint_path))
    if cfg.output_path is None:
        return
    output = Path(cfg.output_path)
    if is_taken(output, plan):
        raise FileExistsError(f"{output} already holds a result. Move it, or change output_path.")
    needed = sum(
        2 * c.d_sae * c.d_in * str_to_dtype(c.dtype).itemsize for c in plan.configs.values()
    )
    if (free := shutil.disk_usage(_writable_home(output)).free) < needed:
        raise OSError(f"The disk of {output} has {free:,} bytes free; the result needs {needed:,}.")


def _writable_home(path: Path) -> Path:
    home = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise OSError(f"Cannot write to {path}: {home} is not a writable folder.")
    return home


def write_layer(
    folder: Path, transcoder: Transcoder, firing_rates: Tensor, metrics: dict[str, Any], cfg: Any
) -> None:
    transcoder.save_model(folder)
    save_file({"sparsity": (firing_rates + 1e-10).log10()}, folder / SPARSITY_FILENAME)
    metrics = {"format_version": FORMAT_VERSION, **metrics}
    (folder / METRICS_FILENAME).write_text(json.dumps(metrics, indent=2))
    (folder / RUNNER_CFG_FILENAME).write_text(json.dumps(public_settings(cfg), default=str))


def public_settings(cfg: Any) -> dict[str, Any]:
    """The run's settings, without the hub token that its loading options may hold."""
    settings = cfg.to_dict()
    settings["model_from_pretrained_kwargs"].pop("token", None)
    return settings


def add_evaluations(folder: Path, evaluations: Iterable[Evaluation]) -> None:
    metrics = json.loads((folder / METRICS_FILENAME).read_text())
    metrics["evaluations"] = [evaluation.to_dict() for evaluation in evaluations]
    with staged(folder) as stage:
        (stage / METRICS_FILENAME).write_text(json.dumps(metrics, indent=2))


def summary(output: Path, report: dict[str, Any]) -> str:
    lines = [f"Saved to {output}"]
    for name, share in report["share_by_source"].items():
        line = f"  {name}: {report['tokens_by_source'][name]:,} tokens ({share:.3%})"
        line += f", {report['repeats_by_source'][name]} repeats"
        if rows := report["rows_left_out_by_source"][name]:
            line += f", {rows:,} rows left out because they repeat held-out prompts"
        lines.append(line)
    left_out = ", ".join(f"{reason} {n:,}" for reason, n in report["tokens_left_out"].items())
    return "\n".join([*lines, f"  tokens left out: {left_out}"])
