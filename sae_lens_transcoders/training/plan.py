"""Check a run's settings and work out all that follows from them, before the model is loaded."""

import json
import warnings
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from sae_lens import SAEConfig

from sae_lens_transcoders.data.contexts import LAYOUT_SETTINGS, Layout
from sae_lens_transcoders.data.held_out import HeldOutPrompts
from sae_lens_transcoders.data.rows import Data
from sae_lens_transcoders.formats.metadata import FORMAT_KEY, site_metadata
from sae_lens_transcoders.models.adapter import ModelAdapter
from sae_lens_transcoders.models.hook_names import (
    layer_named,
    names_mlp_site,
    names_trainable_site,
    writes_raw_output,
)
from sae_lens_transcoders.models.identity import ALLOWING_FLAG, ModelIdentity
from sae_lens_transcoders.models.kinds import max_positions
from sae_lens_transcoders.models.loading import (
    load_tokenizer,
    pinned,
    usable_device,
)
from sae_lens_transcoders.ops.ranks import Ranks
from sae_lens_transcoders.privacy import public_settings
from sae_lens_transcoders.replacement.sites import mlp_site
from sae_lens_transcoders.training.completion import (
    check_settings,
    completed_by_layer,
    linked_layers,
    loading_options,
    model_config,
    model_name_for,
    starts_by_layer,
)
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.corpora import GENERAL, mixture
from sae_lens_transcoders.training.settings import RunSettings
from sae_lens_transcoders.transcoders.sets import Transcoders


@dataclass(frozen=True)
class _ModelFacts:
    d_model: int
    max_positions: int
    family: str | None
    tokenizer: Any
    adds_raw_output: bool


class Plan:
    """The layers, sources and complete settings of a run."""

    def __init__(
        self,
        cfg: RunSettings,
        dataset: Data | None,
        model: ModelAdapter | None,
        start: Transcoders | None,
        ranks: Ranks,
        commit: str | None = None,
    ) -> None:
        """`commit` pins the model, and overrides the revision that the settings name."""
        check_settings(cfg)
        for device in {cfg.device, cfg.llm_device, cfg.act_store_device}:
            usable_device(device)
        self.cfg, self.ranks = cfg, ranks
        self.n_steps = cfg.n_steps
        self.loading_options = loading_options(cfg)
        general = cfg.cached_activations_path if cfg.use_cached_activations else cfg.dataset_path
        self.sources, self.shares = mixture(cfg, (general or None) if dataset is None else dataset)
        self.starts = starts_by_layer(cfg, start)
        self.layers = sorted(self.starts)
        self.model = self._choose_model(model, commit)
        self._facts = self._read_model_config() if model is None else self._inspect(model)
        self.configs = completed_by_layer(cfg, self._facts.d_model, self.starts, ranks.size)
        self.groups = linked_layers(self.configs)
        """The layers of each transcoder, which take their steps together."""
        self._layout_settings = {name: getattr(cfg, name) for name in LAYOUT_SETTINGS}
        self._layout_settings["template_date"] = str(cfg.sae.template_date)
        self.layout = Layout.from_settings(
            self._layout_settings, self._facts.tokenizer, self._facts.max_positions
        )
        self._held_out = self._read_held_out()
        self._compare_with_starts()
        self.output_path, self.checkpoint_path, self.resume_path = (
            None if path is None else Path(path).expanduser()
            for path in (cfg.output_path, cfg.checkpoint_path, cfg.resume_from_checkpoint)
        )

    def held_out_from(self, source_name: str) -> HeldOutPrompts | None:
        return self._held_out[source_name]

    def later_layers(self, layer: int) -> list[int]:
        """Those that this layer's features write to, besides their own."""
        return [n for group in self.groups if layer in group for n in group if n > layer]

    def other_hooks(self, layer: int) -> tuple[str, str | None] | None:
        """Those of a transcoder to fine-tune, unless they are the MLP's input and raw output."""
        if (start := self.starts[layer]) is None:
            return None
        hooks = start.cfg.metadata.hook_name, start.cfg.metadata.hook_name_out
        return None if names_mlp_site(*hooks, lambda: self._facts.adds_raw_output) else hooks

    def require_family(self, own: ModelIdentity, what: str) -> None:
        """Refuses a model of another family, before it is loaded."""
        if not self.cfg.sae.allow_other_model:
            own.require_family(replace(self.model, family=self._facts.family), what, ALLOWING_FLAG)

    def metadata(self, layer: int, fingerprint: str) -> dict[str, Any]:
        cfg, sae = self.cfg, self.configs[layer]
        inherited = {field.name for field in fields(SAEConfig)} | {"layers"}
        metadata = site_metadata(
            layer,
            **replace(self.model, family=self._facts.family, fingerprint=fingerprint).to_metadata(),
            **self._layout_settings,
            dataset_path=cfg.dataset_path,
            fine_tuned_from=cfg.from_pretrained_path,
            training_architecture=sae.architecture(),
            training_architecture_details={
                name: value for name, value in asdict(sae).items() if name not in inherited
            },
        )
        if hooks := self.other_hooks(layer):
            del metadata[FORMAT_KEY]  # which stands for the MLP's own site
            metadata |= {"hook_name": hooks[0], "hook_name_out": hooks[1]}
        return public_settings(as_json(metadata))

    def _choose_model(self, model: ModelAdapter | None, commit: str | None) -> ModelIdentity:
        """The model's name and commit. In fine-tuning they default to the transcoder's own."""
        start = self.starts[self.layers[0]]
        name = model_name_for(self.cfg, model, start)
        if model is not None:
            own = model.revision if name == model.name else None
            return ModelIdentity(name, own or self.loading_options.get("revision"))
        revision = commit or self.loading_options.get("revision")
        if start is not None and revision is None:
            revision = ModelIdentity.from_metadata(start.cfg.metadata).revision_for(name)
        self.loading_options = pinned(name, self.loading_options | {"revision": revision})
        return ModelIdentity(name, self.loading_options.get("revision"))

    def _read_held_out(self) -> dict[str, HeldOutPrompts | None]:
        """For each source, the prompts to leave out of it.

        Probes are left out of every source, and evaluation data out of all but `dataset_path`.
        """
        sae = self.cfg.sae
        has_rows = sae.domain_dataset_path or sae.sources or not self.cfg.use_cached_activations
        require(
            has_rows or not sae.exclude_prompts_paths,
            "exclude_prompts_paths cannot leave rows out of cached activations",
        )

        @cache
        def read(*paths: str) -> HeldOutPrompts | None:
            return HeldOutPrompts(paths, self.layout.tokenizer) if paths else None

        probes, both = (
            sae.exclude_prompts_paths,
            [*sae.exclude_prompts_paths, *sae.eval_dataset_paths],
        )
        return {name: read(*(probes if name == GENERAL else both)) for name in self.sources}

    def _read_model_config(self) -> _ModelFacts:
        name = str(self.model.name)
        config = model_config(name, self.layers, self.loading_options)
        text = config.get_text_config()
        tokenizer = load_tokenizer(name, **self.loading_options)
        return _ModelFacts(
            text.hidden_size,
            max_positions(config),
            text.model_type,
            tokenizer,
            writes_raw_output(config),
        )

    def _inspect(self, model: ModelAdapter) -> _ModelFacts:
        blocks = [mlp_site(model, layer).block for layer in self.layers]
        is_raw = model.residual_scale == 1 and not any(block.output_norm for block in blocks)
        return _ModelFacts(
            model.d_model, model.max_positions, model.family, model.tokenizer, is_raw
        )

    def _compare_with_starts(self) -> None:
        if (start := self.starts[self.layers[0]]) is None:
            return
        for layer in self.layers:
            if hooks := self.other_hooks(layer):
                require(
                    names_trainable_site(*hooks, layer),
                    "We train from an MLP's input, or the stream before it, to its output, not "
                    f"{hooks[0]} to {hooks[1]}",
                )
                require(
                    layer_named(hooks[0]) is not None or not self.cfg.use_cached_activations,
                    f"The transcoder reads {hooks[0]}, and cached activations are an MLP's input",
                )
        self.require_family(ModelIdentity.from_metadata(start.cfg.metadata), "The transcoder")
        for name, ours in as_json(self._layout_settings).items():
            if (own := as_json(start.cfg.metadata.get(name))) not in (None, ours):
                warnings.warn(
                    f"The transcoder's {name} is {own}, and this run's {ours}.", stacklevel=1
                )


def as_json(value: Any) -> Any:
    """`value` after a round trip through JSON, with paths as strings."""
    return json.loads(json.dumps(value, default=str))
