"""Weights & Biases logging, under SAELens's names and settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME, SPARSITY_FILENAME

from sae_lens_transcoders.evaluation.evaluate import SetEvaluation
from sae_lens_transcoders.models.hook_names import site_id
from sae_lens_transcoders.training.plan import Plan
from sae_lens_transcoders.training.results import figures_of, layer_folder, shared_settings
from sae_lens_transcoders.training.settings import RunnerConfig
from sae_lens_transcoders.training.trainer import Trainer


@contextmanager
def tracked(plan: Plan, runner_cfg: RunnerConfig, resumed_id: str | None) -> Iterator[str | None]:
    """Yields the id of the W&B run. A resumed run keeps the id in its checkpoint."""
    logger = plan.cfg.logger
    if not _logs(plan):
        yield resumed_id
        return
    with wandb.init(
        project=logger.wandb_project,
        entity=logger.wandb_entity,
        name=logger.run_name,
        id=logger.wandb_id or resumed_id,
        resume="allow" if plan.resume_path else None,
        config=shared_settings(runner_cfg),
        # The command line and the console may hold a token, and do hold local paths.
        settings=wandb.Settings(x_disable_meta=True, console="off"),
    ) as run:
        yield run.id


def _logs(plan: Plan) -> bool:
    return plan.cfg.logger.log_to_wandb and plan.ranks.is_first


def evaluation_is_due(plan: Plan, trainer: Trainer) -> bool:
    return plan.cfg.logger.log_to_wandb and trainer.n_steps % trainer.cfg.n_steps_between_evals == 0


def log_step(
    plan: Plan,
    layer: int,
    trainer: Trainer,
    report: Callable[[int], dict[str, Any]],
    evaluations: dict[str, SetEvaluation],
) -> None:
    """Log whatever is due after the trainer's last step."""
    cfg, step = plan.cfg, trainer.n_steps
    if not _logs(plan):
        return
    entries: dict[str, Any] = {}
    if step % cfg.logger.wandb_log_frequency == 0 or step == plan.n_steps:
        entries |= trainer.metrics()
        entries["details/n_training_samples"] = step * cfg.train_batch_size_tokens
        entries |= {f"tokens/{name}": n for name, n in report(layer)["tokens_by_source"].items()}
    if step % cfg.feature_sampling_window == 0 or step == plan.n_steps:
        log_rates = (trainer.firing_rates + 1e-10).log10()
        entries["metrics/mean_log10_feature_sparsity"] = float(log_rates.mean())
        entries["plots/feature_density_line_chart"] = wandb.Histogram(log_rates.tolist())
    for name, result in evaluations.items():
        figures = figures_of(result, layer).items()
        entries |= {f"eval/{name}/{k}": v for k, v in figures if isinstance(v, int | float)}
    if entries:
        prefix = f"{site_id(layer)}/" if cfg.sae.layers else ""
        wandb.log({prefix + key: value for key, value in entries.items()}, step=step - 1)


def log_result(plan: Plan, output: Path) -> None:
    logger = plan.cfg.logger
    for layer in plan.layers if _logs(plan) else ():
        artifact = wandb.Artifact(f"transcoder_{site_id(layer)}", type="model")
        weights = [SAE_WEIGHTS_FILENAME] if logger.log_weights_to_wandb else []
        for name in (SAE_CFG_FILENAME, SPARSITY_FILENAME, *weights):
            artifact.add_file(str(layer_folder(output, plan, layer) / name))
        wandb.log_artifact(artifact, aliases=["final_model"])
