"""Check a run's settings and work out all that follows from them, before the model is loaded."""

import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from sae_lens import LanguageModelSAERunnerConfig, SAEConfig, Transcoder
from sae_lens.pretokenize_runner import get_special_token_from_cfg
from sae_lens.util import get_special_token_ids, str_to_dtype
from transformers import AutoConfig

from sae_lens_transcoders.data.contexts import ContextStream, Layout, start_token
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.formats.loading import layer_of, load_transcoder
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.models.architectures import layer_named, site_id
from sae_lens_transcoders.models.loading import (
    WEIGHT_PROCESSING,
    hub_options,
    load_tokenizer,
    tokenizer_of,
    usable_device,
    working_dtype,
)
from sae_lens_transcoders.models.running import max_positions
from sae_lens_transcoders.models.sites import (
    Model,
    architecture_of,
    mlp_site,
    model_type_of,
    name_of,
    require_layer,
    warn_of_other_family,
)
from sae_lens_transcoders.training.completion import completed
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.corpora import GENERAL, mixture
from sae_lens_transcoders.training.feeds import CacheFeed, CorpusFeed
from sae_lens_transcoders.training.trainer import LearningRate

_UNSET = LanguageModelSAERunnerConfig  # its class attributes are SAELens's defaults
_POSITIVE = (
    "training_tokens",
    "store_batch_size_prompts",
    "n_sequences_in_buffer",
    "dead_feature_window",
    "feature_sampling_window",
    "n_eval_batches",
    "lr",
)


@dataclass(frozen=True)
class _ModelFacts:
    d_model: int
    max_positions: int
    model_type: str | None
    tokenizer: Any


class Plan:
    """The layers, sources and complete settings of a run."""

    def __init__(
        self, cfg: Any, dataset: Data | None, model: Model | None, start: Transcoder | None
    ) -> None:
        _check_settings(cfg)
        self.cfg = cfg
        self.n_steps = math.ceil(cfg.training_tokens / cfg.train_batch_size_tokens)
        self.loading_options = _loading_options(cfg)
        general = cfg.cached_activations_path if cfg.use_cached_activations else cfg.dataset_path
        self.sources, self.shares = mixture(cfg, (general or None) if dataset is None else dataset)
        self.starts = _starts(cfg, start)
        self.layers = sorted(self.starts)
        self.model_name = self._model_name(model)
        self._facts = self._read_model_config() if model is None else self._inspect(model)
        self.configs = {n: completed(cfg, self._facts.d_model, s) for n, s in self.starts.items()}
        self.layout = _layout(cfg, self._facts)
        paths = [*cfg.sae.eval_dataset_paths, *cfg.sae.exclude_prompts_paths]
        self._held_out = None
        if paths and set(self.sources) != {GENERAL}:
            self._held_out = HeldOutPrompts(map(Source, paths), self.layout.tokenizer)
        self._try_sources()
        self._compare_with_starts()
        self.output_path, self.checkpoint_path, self.resume_path = (
            None if path is None else Path(path).expanduser()
            for path in (cfg.output_path, cfg.checkpoint_path, cfg.resume_from_checkpoint)
        )

    def held_out_from(self, source_name: str) -> HeldOutPrompts | None:
        return None if source_name == GENERAL else self._held_out

    def metadata(self, layer: int) -> dict[str, Any]:
        cfg, sae = self.cfg, self.configs[layer]
        inherited = {field.name for field in fields(SAEConfig)} | {"layers"}
        metadata = site_metadata(
            layer,
            self._facts.model_type,
            model_name=self.model_name,
            dataset_path=cfg.dataset_path,
            context_size=cfg.context_size,
            prepend_bos=cfg.prepend_bos,
            fine_tuned_from=cfg.from_pretrained_path,
            training_architecture=sae.architecture(),
            training_architecture_details={
                name: value for name, value in asdict(sae).items() if name not in inherited
            },
        )
        return as_json(metadata)

    def _model_name(self, model: Model | None) -> str:
        if self.cfg.model_name != _UNSET.model_name:
            return str(self.cfg.model_name)
        if model is not None:
            return name_of(model)
        start = self.starts[self.layers[0]]
        name = None if start is None else start.cfg.metadata.model_name
        require(name, "Give a model_name")
        return str(name)

    def _read_model_config(self) -> _ModelFacts:
        config = AutoConfig.from_pretrained(self.model_name, **hub_options(self.loading_options))
        architecture_of(config)
        text = config.get_text_config()
        for layer in self.layers:
            require_layer(layer, text.num_hidden_layers, self.model_name)
        tokenizer = load_tokenizer(self.model_name, **self.loading_options)
        return _ModelFacts(
            text.hidden_size, text.max_position_embeddings, text.model_type, tokenizer
        )

    def _inspect(self, model: Model) -> _ModelFacts:
        (d_model,) = {mlp_site(model, layer).d_model for layer in self.layers}
        return _ModelFacts(d_model, max_positions(model), model_type_of(model), tokenizer_of(model))

    def _try_sources(self) -> None:
        """Read the start of each, so that a wrong or empty one is found now."""
        for name, source in self.sources.items():
            if name == GENERAL and self.cfg.use_cached_activations:
                path, d_model = self.cfg.cached_activations_path, self._facts.d_model
                CacheFeed(path, self.layout, self.layers, d_model, torch.float32).read(1)
            else:
                require(
                    not isinstance(source.data, Iterator),
                    "Training reads its data more than once, so it cannot be an iterator",
                )
                CorpusFeed(source, self.layout, self.held_out_from(name), None, [], 0).contexts(1)
        for path in self.cfg.sae.eval_dataset_paths:
            require(next(ContextStream(Source(path), self.layout), None), f"{path} has no tokens")

    def _compare_with_starts(self) -> None:
        if (start := self.starts[self.layers[0]]) is None:
            return
        warn_of_other_family(start, self.model_name, self._facts.model_type)
        for name in ("context_size", "prepend_bos"):
            if (own := start.cfg.metadata.get(name)) not in (None, getattr(self.cfg, name)):
                warnings.warn(
                    f"The transcoder's {name} is {own}, and this run's {getattr(self.cfg, name)}.",
                    stacklevel=1,
                )


def as_json(value: Any) -> Any:
    """As it will be read back, with paths as text."""
    return json.loads(json.dumps(value, default=str))


def _check_settings(cfg: Any) -> None:
    for name in _POSITIVE:
        require(0 < getattr(cfg, name) < math.inf, f"{name} must be positive")
    require(cfg.train_batch_size_tokens >= 2, "train_batch_size_tokens must be at least 2")
    require(cfg.n_checkpoints >= 0, "n_checkpoints must not be negative")
    require(0 <= cfg.activations_mixing_fraction <= 1, "activations_mixing_fraction must be 0 to 1")
    require(0 <= cfg.adam_beta1 < 1 and 0 <= cfg.adam_beta2 < 1, "Adam's betas must be 0 to 1")
    require(cfg.hook_head_index is None, "hook_head_index does not fit an MLP")
    require(not cfg.model_kwargs, "model_kwargs is not used in training a transcoder")
    require(
        cfg.checkpoint_path is not None or not (cfg.n_checkpoints or cfg.save_final_checkpoint),
        "Checkpoints need a checkpoint_path",
    )
    for dtype in (cfg.dtype, cfg.sae.dtype):
        str_to_dtype(dtype)
    for device in {cfg.device, cfg.llm_device, cfg.act_store_device}:
        usable_device(device)
    LearningRate(cfg.to_sae_trainer_config())


def _loading_options(cfg: Any) -> dict[str, Any]:
    options = dict(cfg.model_from_pretrained_kwargs)
    for name in WEIGHT_PROCESSING:
        require(not options.pop(name, False), f"{name} would change the MLP's input or output")
    return {"dtype": options.pop("torch_dtype", working_dtype(cfg.llm_device))} | options


def _starts(cfg: Any, start: Transcoder | None) -> dict[int, Transcoder | None]:
    """For each layer, the transcoder to fine-tune, if any."""
    layers: list[Any] = cfg.sae.layers
    fine_tunes = start is not None or cfg.from_pretrained_path is not None
    require(
        not layers or cfg.hook_name == _UNSET.hook_name or layer_named(cfg.hook_name) in layers,
        f"hook_name is {cfg.hook_name}, but layers are {layers}: give one or the other",
    )
    if not layers and (cfg.hook_name != _UNSET.hook_name or not fine_tunes):
        layers = [layer_named(cfg.hook_name)]
        require(
            layers[0] is not None,
            f"hook_name must name an MLP, as in {site_id(8)}, not {cfg.hook_name}",
        )
    if not fine_tunes:
        return dict.fromkeys(layers)
    if start is not None:
        require(isinstance(start, Transcoder), "override_sae must be a sae_lens.Transcoder")
        require(layers in ([], [layer_of(start)]), f"override_sae is for layer {layer_of(start)}")
        starts = [start]
    else:
        starts = [load_transcoder(cfg.from_pretrained_path, layer=n) for n in layers or [None]]
    require(None not in map(layer_of, starts), "The transcoder to fine-tune names no layer")
    return {layer_of(one): one for one in starts}  # type: ignore[misc]


def _layout(cfg: Any, facts: _ModelFacts) -> Layout:
    tokenizer, separator = facts.tokenizer, cfg.sequence_separator_token
    excluded = cfg.exclude_special_tokens or []
    return Layout(
        tokenizer,
        cfg.context_size,
        facts.max_positions,
        cfg.prepend_bos,
        start_token(tokenizer)
        if separator == "bos"
        else get_special_token_from_cfg(separator, tokenizer),
        pack=not cfg.disable_concat_sequences,
        text_as_chat=cfg.use_chat_formatting,
        positions=tuple(cfg.seqpos_slice),
        excluded_ids=tuple(get_special_token_ids(tokenizer) if excluded is True else excluded),
    )
