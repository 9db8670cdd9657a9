"""A run's result on disk: one SAELens folder, or one for each layer."""

import json
import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import replace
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
from torch import Tensor, nn

from sae_lens_transcoders.data.census import Census
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.evaluation.evaluate import SetEvaluation, evaluate
from sae_lens_transcoders.files import staged_file
from sae_lens_transcoders.formats.locating import transcoders_in
from sae_lens_transcoders.formats.metadata import FORMAT_VERSION
from sae_lens_transcoders.models.hook_names import site_id
from sae_lens_transcoders.privacy import public_names, public_settings
from sae_lens_transcoders.training.completion import n_weights_per_feature
from sae_lens_transcoders.training.corpora import GENERAL
from sae_lens_transcoders.training.plan import Plan, as_json
from sae_lens_transcoders.training.settings import RunnerConfig
from sae_lens_transcoders.transcoders.classes import CrossLayer
from sae_lens_transcoders.transcoders.sets import TranscoderSet

logger = logging.getLogger(__name__)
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
    """Whether `root` holds a result. A run with `layers` may share it with other layers."""
    if root.is_file():
        return True
    own = [layer_folder(root, plan, layer) for layer in plan.layers]
    is_shared = root.is_dir() and not plan.cfg.sae.layers
    others = [folder for _, folder in transcoders_in(root)] if is_shared else []
    is_own_taken = any(folder.exists() for folder in own if folder != root)
    return is_own_taken or any((f / name).exists() for f in (root, *others) for name in _FILES)


def check_destinations(plan: Plan) -> None:
    """Refuse now what would fail, or destroy something, at the end of the run."""
    needed, checkpoint = _sizes(plan)
    if (path := plan.checkpoint_path) is not None:
        # Room for two, because the last one is kept until the next is complete.
        both, free = 2 * checkpoint, shutil.disk_usage(_writable_home(path)).free
        if free < both:
            logger.warning(f"Checkpoints need {both:,} bytes, and the disk of {path} has {free:,}.")
    if (output := plan.output_path) is None:
        return
    if (free := shutil.disk_usage(_writable_home(output)).free) < needed:
        raise OSError(f"The disk of {output} has {free:,} bytes free; the result needs {needed:,}.")
    require_free(output, plan)


def require_free(output: Path, plan: Plan) -> None:
    if is_taken(output, plan):
        raise FileExistsError(f"{output} already holds a result. Move it, or change output_path.")


def require_room_beside_result(plan: Plan) -> None:
    """A checkpoint must not take the space that the result will need."""
    if plan.output_path is None or plan.checkpoint_path is None:
        return
    output, checkpoints = _writable_home(plan.output_path), _writable_home(plan.checkpoint_path)
    is_one_disk = output.stat().st_dev == checkpoints.stat().st_dev
    if is_one_disk and shutil.disk_usage(output).free < sum(_sizes(plan)):
        raise OSError(f"The disk of {output} has no room for both a checkpoint and the result.")


def _sizes(plan: Plan) -> tuple[int, int]:
    """Bytes of the result, and of a checkpoint, which adds weights and two moments in float32."""
    n_weights = sum(
        sae.d_sae * n_weights_per_feature(sae, len(plan.later_layers(layer)))
        for layer, sae in plan.configs.items()
    )
    result = n_weights * str_to_dtype(plan.configs[plan.layers[0]].dtype).itemsize
    return result, result + 12 * n_weights


def _writable_home(path: Path) -> Path:
    home = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise OSError(f"Cannot write to {path}: {home} is not a writable folder.")
    return home


def write_layer(
    folder: Path,
    transcoder: Transcoder,
    firing_rates: Tensor,
    metrics: dict[str, Any],
    cfg: RunnerConfig,
) -> None:
    transcoder.save_model(folder)
    save_file({"sparsity": (firing_rates + 1e-10).log10()}, folder / SPARSITY_FILENAME)
    metrics = {"format_version": FORMAT_VERSION, **metrics}
    (folder / METRICS_FILENAME).write_text(json.dumps(metrics, indent=2))
    (folder / RUNNER_CFG_FILENAME).write_text(json.dumps(shared_settings(cfg)))


def shared_settings(cfg: RunnerConfig) -> dict[str, Any]:
    return public_settings(as_json(cfg.to_dict()))


def evaluate_run(
    plan: Plan, model: nn.Module, transcoders: list[Transcoder]
) -> dict[str, SetEvaluation]:
    """Evaluate a transcoder's layers on the held-out data, or else on the training data's start.

    They are moved to the run's device.
    """
    cfg = plan.cfg
    held_out = public_names(cfg.sae.eval_dataset_paths)
    sources = {name: Source.of(path) for path, name in held_out.items()} or {
        public_names(plan.sources)[name]: source
        for name, source in plan.sources.items()
        if not (name == GENERAL and cfg.use_cached_activations)
    }
    prompts = cfg.eval_batch_size_prompts or cfg.store_batch_size_prompts
    limits: dict[str, Any] = {
        "max_tokens": cfg.n_eval_batches * prompts * cfg.context_size,
        "outlier_factor": cfg.sae.outlier_factor,
    }
    for one in transcoders:
        if isinstance(one, CrossLayer) and plan.ranks.size > 1:  # they need not fit on one device
            one.move_all_but_later_decoders(cfg.device)
        else:
            one.to(cfg.device)
    layers, results = TranscoderSet.of(transcoders).layers, {}
    for name, data in sources.items():
        if len(layers) > 1:
            found = evaluate(model, transcoders, data, losses="together", **limits)
        else:
            found = SetEvaluation({layers[0]: evaluate(model, transcoders[0], data, **limits)})
        found |= {layer: replace(own, data=name) for layer, own in found.items()}
        results[name] = found
    return results


def figures_of(result: SetEvaluation, layer: int) -> dict[str, Any]:
    """A layer's own, and for a cross-layer transcoder those of all its layers together."""
    together = result.together.to_dict().items() if len(result) > 1 else ()
    return result[layer].to_dict() | {f"together/{key}": value for key, value in together}


def add_evaluations(folder: Path, layer: int, results: Iterable[SetEvaluation]) -> None:
    metrics = json.loads((folder / METRICS_FILENAME).read_text())
    metrics["evaluations"] = [figures_of(result, layer) for result in results]
    with staged_file(folder / METRICS_FILENAME, overwrite=True) as file:
        file.write_text(json.dumps(metrics, indent=2))


def summary(output: Path, report: dict[str, Any]) -> str:
    lines = [f"Saved to {output}"]
    for name, share in report["share_by_source"].items():
        line = f"  {name}: {report['tokens_by_source'][name]:,} tokens ({share:.3%})"
        line += f", {report['repeats_by_source'][name]} repeats"
        if rows := report["rows_left_out_by_source"][name]:
            line += f", {rows:,} rows left out because they repeat held-out prompts"
        lines.append(line)
        if found := report["found_by_source"].get(name):
            lines.append(f"    read {Census.from_dict(found)}")
    left_out = ", ".join(f"{reason} {n:,}" for reason, n in report["tokens_left_out"].items())
    return "\n".join([*lines, f"  tokens left out: {left_out}"])
