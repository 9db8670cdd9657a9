"""Check a run's settings and work out all that follows from them, before the model is loaded."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAEConfig, Transcoder
from sae_lens.pretokenize_runner import get_special_token_from_cfg
from sae_lens.util import get_special_token_ids

from sae_lens_transcoders.data.contexts import ContextStream, Layout, start_token
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.models.architectures import names_mlp_site
from sae_lens_transcoders.models.loading import (
    load_tokenizer,
    tokenizer_of,
    usable_device,
)
from sae_lens_transcoders.models.parts import (
    Model,
    adds_raw_output,
    model_type_of,
    writes_raw_output,
)
from sae_lens_transcoders.models.running import max_positions
from sae_lens_transcoders.models.sites import mlp_site, warn_of_other_family
from sae_lens_transcoders.ops.ranks import Ranks
from sae_lens_transcoders.training.completion import completed
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.corpora import GENERAL, mixture
from sae_lens_transcoders.training.feeds import CacheFeed, CorpusFeed
from sae_lens_transcoders.training.settings import (
    check_settings,
    loading_options,
    model_config,
    model_name_for,
    n_steps_of,
    starts_by_layer,
)


@dataclass(frozen=True)
class _ModelFacts:
    d_model: int
    max_positions: int
    model_type: str | None
    tokenizer: Any
    adds_raw_output: bool


class Plan:
    """The layers, sources and complete settings of a run."""

    def __init__(
        self,
        cfg: Any,
        dataset: Data | None,
        model: Model | None,
        start: Transcoder | None,
        ranks: Ranks,
    ) -> None:
        check_settings(cfg)
        for device in {cfg.device, cfg.llm_device, cfg.act_store_device}:
            usable_device(device)
        self.cfg, self.ranks = cfg, ranks
        self.n_steps = n_steps_of(cfg)
        self.loading_options = loading_options(cfg)
        general = cfg.cached_activations_path if cfg.use_cached_activations else cfg.dataset_path
        self.sources, self.shares = mixture(cfg, (general or None) if dataset is None else dataset)
        self.starts = starts_by_layer(cfg, start)
        self.layers = sorted(self.starts)
        self.model_name = model_name_for(cfg, model, self.starts[self.layers[0]])
        self._facts = self._read_model_config() if model is None else self._inspect(model)
        self.configs = {
            n: completed(cfg, self._facts.d_model, s, ranks.size) for n, s in self.starts.items()
        }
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

    def _read_model_config(self) -> _ModelFacts:
        config = model_config(self.model_name, self.layers, self.loading_options)
        text = config.get_text_config()
        tokenizer = load_tokenizer(self.model_name, **self.loading_options)
        return _ModelFacts(
            text.hidden_size,
            text.max_position_embeddings,
            text.model_type,
            tokenizer,
            writes_raw_output(config),
        )

    def _inspect(self, model: Model) -> _ModelFacts:
        (d_model,) = {mlp_site(model, layer).d_model for layer in self.layers}
        return _ModelFacts(
            d_model,
            max_positions(model),
            model_type_of(model),
            tokenizer_of(model),
            adds_raw_output(model),
        )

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
                CorpusFeed(source, self.layout, self.held_out_from(name), lambda _: []).read(1)
        for path in self.cfg.sae.eval_dataset_paths:
            require(next(ContextStream(Source(path), self.layout), None), f"{path} has no tokens")

    def _compare_with_starts(self) -> None:
        if (start := self.starts[self.layers[0]]) is None:
            return
        for one in self.starts.values():
            hooks = one.cfg.metadata.hook_name, one.cfg.metadata.hook_name_out  # type: ignore[union-attr]
            require(
                names_mlp_site(*hooks, lambda: self._facts.adds_raw_output),
                f"We train from an MLP's input to its raw output, not {hooks[0]} to {hooks[1]}",
            )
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
