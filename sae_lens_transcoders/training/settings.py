"""The settings that a run reads, and the one place where SAELens's config is turned into them."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from sae_lens import LanguageModelSAERunnerConfig, LoggingConfig
from sae_lens.util import str_to_dtype

from sae_lens_transcoders.training.config import TrainingTranscoderConfig, require
from sae_lens_transcoders.training.resume_rules import Free, Indirect, MustMatch, Recipe

type RunnerConfig = LanguageModelSAERunnerConfig[TrainingTranscoderConfig]


@dataclass(frozen=True)
class RunSettings:
    """The fields of SAELens's runner config that a transcoder run reads, under the same names.

    Training sees no other field, so one that SAELens adds has no effect until it is declared here.
    """

    sae: Indirect[TrainingTranscoderConfig]  # its fields have their own rules
    model_name: Indirect[str | None]
    hook_name: Indirect[str | None]
    from_pretrained_path: Indirect[str | None]
    model_from_pretrained_kwargs: Indirect[dict[str, Any]]

    dataset_path: Recipe[str]
    streaming: Free[bool]
    use_cached_activations: MustMatch[bool]
    cached_activations_path: Recipe[str | None]
    context_size: MustMatch[int]
    prepend_bos: MustMatch[bool]
    seqpos_slice: MustMatch[tuple[int | None, ...]]
    exclude_special_tokens: MustMatch[bool | list[int]]
    use_chat_formatting: MustMatch[bool]
    disable_concat_sequences: MustMatch[bool]
    sequence_separator_token: MustMatch[int | str | None]
    n_sequences_in_buffer: MustMatch[int]
    activations_mixing_fraction: MustMatch[float]
    store_batch_size_prompts: Free[int]

    seed: MustMatch[int]
    train_batch_size_tokens: MustMatch[int]
    training_tokens: Recipe[int]
    adam_beta1: MustMatch[float]
    adam_beta2: MustMatch[float]
    lr: Recipe[float]
    lr_end: Recipe[float | None]
    lr_scheduler_name: Recipe[str]
    lr_warm_up_steps: Recipe[int]
    lr_decay_steps: Recipe[int]
    n_restart_cycles: Recipe[int]
    dead_feature_window: Recipe[int]
    autocast: Recipe[bool]
    autocast_lm: Recipe[bool]

    device: Free[str]
    llm_device: Free[str]
    act_store_device: Free[str]
    logger: Free[LoggingConfig]
    feature_sampling_window: Free[int]
    n_eval_batches: Free[int]
    eval_batch_size_prompts: Free[int | None]
    n_checkpoints: Free[int]
    save_final_checkpoint: Free[bool]
    checkpoint_path: Free[str | None]
    resume_from_checkpoint: Free[str | None]
    output_path: Free[str | None]

    @classmethod
    def from_sae_lens(cls, cfg: RunnerConfig) -> Self:
        require(cfg.hook_head_index is None, "hook_head_index does not fit an MLP")
        require(not cfg.model_kwargs, "model_kwargs is not used in training a transcoder")
        for dtype in (cfg.dtype, cfg.sae.dtype):
            str_to_dtype(dtype)
        values = {field.name: getattr(cfg, field.name) for field in fields(cls)}
        # SAELens has no value for "not given", so here, and only here, its defaults stand for it.
        for name in ("model_name", "hook_name"):
            if values[name] == getattr(LanguageModelSAERunnerConfig, name):
                values[name] = None
        if cfg.sae.dtype == TrainingTranscoderConfig.dtype:
            values["sae"] = replace(cfg.sae, dtype=cfg.dtype)
        return cls(**values)

    @property
    def n_steps(self) -> int:
        return math.ceil(self.training_tokens / self.train_batch_size_tokens)

    @property
    def n_scheduled_steps(self) -> int:
        """Rounded down, as SAELens does for its schedules."""
        return self.training_tokens // self.train_batch_size_tokens

    @property
    def tokens_per_buffer(self) -> int:
        return self.n_sequences_in_buffer * self.context_size

    @property
    def n_steps_between_evals(self) -> int:
        return self.logger.wandb_log_frequency * self.logger.eval_every_n_wandb_logs

    @property
    def evaluates(self) -> bool:
        """Whether the run has an evaluation, which needs the whole model."""
        is_logged = self.logger.log_to_wandb and self.n_steps_between_evals <= self.n_steps
        return bool(is_logged or self.sae.eval_dataset_paths)
