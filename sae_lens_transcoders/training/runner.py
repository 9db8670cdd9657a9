"""A whole run. For our configs, SAELens's `LanguageModelSAETrainingRunner` returns this runner."""

import copy
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sae_lens import Transcoder
from torch import nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.evaluation.evaluate import SetEvaluation
from sae_lens_transcoders.files import save_under_free_name, staged
from sae_lens_transcoders.models.fingerprint import fingerprint
from sae_lens_transcoders.models.hook_names import site_id
from sae_lens_transcoders.models.identity import ALLOWING_FLAG, require_own_model
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.loading import load_model
from sae_lens_transcoders.models.lower_layers import load_lower_layers
from sae_lens_transcoders.models.precision import use_fast_products
from sae_lens_transcoders.ops.job import leave_job_at_exit
from sae_lens_transcoders.training import checkpoints, results, tracking
from sae_lens_transcoders.training.calibration import Calibration, link_layers
from sae_lens_transcoders.training.export import export
from sae_lens_transcoders.training.launch import join_job
from sae_lens_transcoders.training.module import TrainingTranscoder
from sae_lens_transcoders.training.plan import Plan
from sae_lens_transcoders.training.results import evaluate_run
from sae_lens_transcoders.training.settings import RunnerConfig, RunSettings
from sae_lens_transcoders.training.source_checks import check_sources
from sae_lens_transcoders.training.step import train_step
from sae_lens_transcoders.training.stopping import CheckpointSchedule, stop_requests
from sae_lens_transcoders.training.store import ActivationStore
from sae_lens_transcoders.training.trainer import Trainer
from sae_lens_transcoders.transcoders.metadata import cross_layer_metadata
from sae_lens_transcoders.transcoders.sets import Transcoders

logger = logging.getLogger(__name__)
_STEPS_BETWEEN_CHECKS = 10


class TranscoderTrainingRunner:
    """Takes the arguments of SAELens's runner. `override_sae` is what to fine-tune.

    The constructor checks the settings and the data, then loads the model. `run` calibrates or
    resumes, trains, saves and evaluates. Each step takes x and y (train_batch_size_tokens, d_in),
    without any attention sinks. `cfg` is the config as given, and `settings` is what the run reads.
    """

    def __init__(
        self,
        cfg: RunnerConfig,
        override_dataset: Data | None = None,
        override_model: nn.Module | None = None,
        override_sae: Transcoders | None = None,
    ) -> None:
        settings, ranks = join_job(RunSettings.from_sae_lens(cfg))
        self.cfg, self.settings, self.ranks = cfg, settings, ranks
        given = None if override_model is None else adapt(override_model)
        others = override_dataset, given, override_sae, ranks
        plan = Plan(settings, *others)
        checkpoints.require_one_run(plan)
        ranks.from_first(lambda: results.check_destinations(plan))
        self._resume_from = ranks.from_first(lambda: checkpoints.find_checkpoint(plan))
        if self._resume_from is not None:
            plan.require_family(self._resume_from.model, "The checkpoint")
            commit = self._resume_from.commit
            has_moved = commit not in (None, plan.model.revision)  # its branch, since then
            if self._resume_from.always_had_bos:
                self.cfg = copy.copy(cfg)
                self.cfg.sae = replace(cfg.sae, no_bos_fraction=0)
                self.settings = replace(settings, sae=replace(settings.sae, no_bos_fraction=0))
            if has_moved or self.settings is not settings:
                plan = Plan(self.settings, *others, commit if has_moved else None)
        self.plan = plan
        for line in ranks.on_all(lambda: check_sources(plan)):
            if ranks.is_first:
                tqdm.write(line, file=sys.stderr)
        self.model = self._load_model() if override_model is None else override_model
        self._adapter = adapt(self.model)
        if not settings.sae.allow_other_model:
            ranks.on_all(self._require_own_model)
        self._fingerprints = {layer: fingerprint(self._adapter, layer + 1) for layer in plan.layers}
        self.store = ActivationStore(plan, self._adapter)
        self.trainers = {layer: self._trainer(layer) for layer in plan.layers}
        self._schedule = CheckpointSchedule(plan, self.save_checkpoint)
        self._wandb_id = self._resume_from and self._resume_from.wandb_id
        self._store_before_step: dict[str, Any] | None = None

    def run(self) -> Transcoder | dict[str, Transcoder] | None:
        """Train and save. Returns the transcoder, or with `layers`, each under `blocks.N.mlp`.

        With several ranks, rank 0 gets them on the CPU, and the others get None.
        """
        tracked = tracking.tracked(self.plan, self.cfg, self._wandb_id)
        with self._adapter.exclusive_eval(), torch.enable_grad(), tracked as self._wandb_id:
            if self._resume_from is None:
                self.calibrate()
            else:
                self._resume(self._resume_from.folder)
            # A signal that comes after the last step waits for the result to be saved.
            with stop_requests(self.ranks.size == 1) as stop, self._rescuing():
                self._train(stop)
                if self.settings.save_final_checkpoint:
                    self._schedule.save_if_possible("final_")
                trained = {layer: self.export(layer) for layer in self.plan.layers}
                output = self.ranks.from_first(lambda: self._save_result(trained))
            leave_job_at_exit()
            if not self.ranks.is_first:
                return None
            self._warn_about_sparsity()
            for layer, transcoder in trained.items():
                if transcoder.device != torch.device(self.settings.device):
                    self.trainers[layer].optimizer.state.clear()  # to make room
                    transcoder.to(self.settings.device if self.ranks.size == 1 else "cpu")
            if output and not stop.is_set():
                self._report(output, trained)
        if self.settings.sae.layers:
            return {site_id(layer): transcoder for layer, transcoder in trained.items()}
        return trained[self.plan.layers[0]]

    @property
    def n_steps(self) -> int:
        """Steps done by the last layer. After an error in mid-step, others may be one ahead."""
        return self.trainers[self.plan.layers[-1]].n_steps

    def export(self, layer: int) -> Transcoder:
        """A layer's transcoder as it now stands, on the CPU of the first rank."""
        self.trainers[layer].require_finite(weights_too=True)
        metadata = self.plan.metadata(layer, self._fingerprints[layer])
        tuned = self.trainers[layer].module.sparsity.tuned_settings()
        metadata["training_architecture_details"] |= tuned
        if self.plan.configs[layer].cross_layer:
            metadata |= cross_layer_metadata(
                self.plan.layers, checkpoints.run_id(self.plan, self.n_steps)
            )
        return export(self.trainers[layer].module, metadata)

    def calibrate(self) -> None:
        """Initialise the weights. A separate store lets training start at the first token too."""
        n_tokens = min(self.settings.sae.calibration_tokens, self.settings.training_tokens)
        waiting = {
            layer: Calibration(
                trainer.module, n_tokens, self.settings.seed, self.plan.starts[layer]
            )
            for layer, trainer in self.trainers.items()
        }
        store = ActivationStore(self.plan, self._adapter, self.store.model_pass)
        store.model_pass.replay.is_recording = True
        with tqdm(desc="Calibrating", unit="batch", disable=not self.ranks.is_first) as bar:
            while waiting:
                for layer, x, y in (
                    one for own in store.next_batch() for one in zip(*own, strict=True)
                ):
                    if layer in waiting and waiting[layer].has_enough:
                        waiting.pop(layer).finish(x, y)
                    elif layer in waiting:
                        waiting[layer].add(x, y)
                bar.update()
        store.model_pass.replay.is_recording = False
        for layer, trainer in self.trainers.items():
            trainer.constrain(is_fine_tuning=self.plan.starts[layer] is not None)
        for layers in self.plan.groups:
            modules = [self.trainers[layer].module for layer in layers]
            link_layers(modules, [self.plan.starts[layer] for layer in layers])

    def save_checkpoint(self, prefix: str = "", folder: Path | None = None) -> Path:
        """Write a folder from which the run can resume. It also loads as a transcoder."""
        name = f"{prefix}{self.n_steps * self.settings.train_batch_size_tokens}"
        wanted = Path(str(folder or self.plan.checkpoint_path), name)
        path = save_under_free_name(wanted, self._write_checkpoint)
        self._schedule.note_saved()
        return path

    def _write_checkpoint(self, path: Path) -> None:
        with checkpoints.new_checkpoint(path, self.ranks) as stage:
            for layer in self.plan.layers:
                self.ranks.from_first(partial(self._write_layer, stage, layer, self.export(layer)))
            state = {
                "identity": checkpoints.identity(self.plan, self._resume_from),
                "recipe": checkpoints.recipe(self.plan),
                "wandb_id": self._wandb_id,
                "store": self._store_before_step or self.store.state_dict(),
                "trainers": {str(n): trainer.state_dict() for n, trainer in self.trainers.items()},
            }
            checkpoints.write_state(stage, state, self.ranks)

    def _require_own_model(self) -> None:
        if self._resume_from is not None:
            n_layers = self.plan.layers[-1] + 1
            self._resume_from.model.require(
                self._adapter, n_layers, "The checkpoint", ALLOWING_FLAG
            )
            return
        for start in self.plan.starts.values():
            if start is not None:
                require_own_model(self._adapter, start, ALLOWING_FLAG)

    def _load_model(self) -> nn.Module:
        """Load the plain Hugging Face model: the same activations as any wrapper, but faster."""
        name, options, device = (
            str(self.plan.model.name),
            self.plan.loading_options,
            self.settings.llm_device,
        )
        if self.ranks.is_first and self.settings.evaluates:
            model = load_model(name, device, model_class_name="AutoModelForCausalLM", **options)
        else:
            model = load_lower_layers(name, self.plan.layers[-1] + 1, device, **options)
        model.tokenizer = self.plan.layout.tokenizer
        return use_fast_products(model)

    def _trainer(self, layer: int) -> Trainer:
        sae = self.plan.configs[layer]
        whiten = sae.init == "data" and self.plan.starts[layer] is None
        cfg, n_later = self.settings, len(self.plan.later_layers(layer))
        module = TrainingTranscoder(sae, whiten, cfg.device, self.ranks, n_later, cfg.autocast)
        return Trainer(module, cfg)

    def _resume(self, checkpoint: Path) -> None:
        state = checkpoints.read_state(checkpoint, self.ranks)
        with checkpoints.naming_damage(checkpoint):
            self.store.load_state_dict(state["store"])
            for layer, trainer in self.trainers.items():
                trainer.load_state_dict(state["trainers"][str(layer)])
        if self.ranks.is_first:
            tqdm.write(f"Resuming from {checkpoint}", file=sys.stderr)

    def _train(self, stop: threading.Event) -> None:
        size = self.settings.train_batch_size_tokens
        self._schedule.note_saved()
        total, done = self.plan.n_steps * size, self.n_steps * size
        bar = partial(tqdm, unit="token", unit_scale=True, disable=not self.ranks.is_first)
        with bar(desc="Training", total=total, initial=done) as progress:
            while self.n_steps < self.plan.n_steps:
                self._step()
                if self.n_steps % _STEPS_BETWEEN_CHECKS == 0:
                    progress.set_postfix(self._checked_progress(), refresh=False)
                self._log_step()
                progress.update(size)
                if self.n_steps < self.plan.n_steps:
                    self._schedule.after_step(self.n_steps, stop)

    def _log_step(self) -> None:
        for layers in self.plan.groups:
            is_due = tracking.evaluation_is_due(self.plan, self.trainers[layers[0]])
            found = self._evaluate_in_passing(layers) if is_due else {}
            for layer in layers:
                tracking.log_step(self.plan, layer, self.trainers[layer], self.store.report, found)

    def _step(self) -> None:
        # If this step fails, its checkpoint must hold the store as it was before this batch.
        self._store_before_step, step = self.store.state_dict(), self.n_steps
        try:
            for layers, xs, ys in self.store.next_batch():
                if self.trainers[layers[-1]].n_steps == step:
                    train_step([self.trainers[layer] for layer in layers], xs, ys)
        finally:
            if self.n_steps > step:
                self._store_before_step = None

    @contextmanager
    def _rescuing(self) -> Iterator[None]:
        first_step = self.n_steps
        try:
            yield
        except Exception as error:
            if self.n_steps > first_step:
                self._schedule.rescue(error)
            raise

    def _warn_about_sparsity(self) -> None:
        for layer, trainer in self.trainers.items():
            if (l0 := trainer.metrics().get("metrics/l0")) is None:
                continue
            target = getattr(trainer.module.cfg, "target_l0", None)
            if target and not 0.75 < l0 / target < 1.33:
                missed = "Layer %d ends at an L0 of %.1f, not its target %g."
                logger.warning(missed, layer, l0, target)
            elif complaint := trainer.module.sparsity.complaint(l0):
                logger.warning("Layer %d %s", layer, complaint)

    def _checked_progress(self) -> dict[str, float]:
        for trainer in self.trainers.values():
            trainer.require_finite()
        metrics = trainer.metrics()
        return {"explained": metrics["metrics/explained_variance"], "l0": metrics["metrics/l0"]}

    def _evaluate_in_passing(self, layers: list[int]) -> dict[str, SetEvaluation]:
        transcoders = [self.export(layer) for layer in layers]
        try:
            return evaluate_run(self.plan, self.model, transcoders) if self.ranks.is_first else {}
        except (OSError, ValueError, torch.OutOfMemoryError) as error:
            logger.warning("Training goes on without an evaluation: %s", error)
            return {}

    def _write_layer(self, root: Path, layer: int, transcoder: Transcoder) -> None:
        trainer = self.trainers[layer]
        training = {key.partition("/")[2]: value for key, value in trainer.metrics().items()}
        metrics = {"steps": trainer.n_steps, **self.store.report(layer), "last_step": training}
        folder = results.layer_folder(root, self.plan, layer)
        results.write_layer(folder, transcoder, trainer.firing_rates, metrics, self.cfg)

    def _save_result(self, trained: dict[int, Transcoder]) -> Path | None:
        if (wanted := self.plan.output_path) is None:
            return None

        def save(output: Path) -> None:
            results.require_free(output, self.plan)
            with staged(output) as stage:
                for layer, transcoder in trained.items():
                    self._write_layer(stage, layer, transcoder)

        if (output := save_under_free_name(wanted, save)) != wanted:
            logger.warning("Another result has appeared in %s, so ours goes to %s.", wanted, output)
        tqdm.write(results.summary(output, self.store.report(self.plan.layers[0])), file=sys.stderr)
        self._schedule.note_saved()
        return output

    def _report(self, output: Path, trained: dict[int, Transcoder]) -> None:
        """Evaluate and log. This comes after saving, so an error here cannot lose the weights."""
        for layers in self.plan.groups if self.settings.sae.eval_dataset_paths else ():
            found = evaluate_run(self.plan, self.model, [trained[layer] for layer in layers])
            for layer in layers:
                folder = results.layer_folder(output, self.plan, layer)
                results.add_evaluations(folder, layer, found.values())
                if self.ranks.size > 1:  # a rank's device has room for only one whole transcoder
                    trained[layer].to("cpu")
        tracking.log_result(self.plan, output)
