"""The one door into SAELens: nothing else in this package changes anything of theirs.

Registries take our releases, loaders and classes. Three things have no registry, and get a seam
that acts on our own objects alone: the runner, the command line and `add_sae`.
`tests/test_plugin.py` holds what each seam needs SAELens to keep.
"""

import functools
import gc
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import sae_lens
from sae_lens import llm_sae_training_runner
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.loading.pretrained_saes_directory import (
    PretrainedSAELookup,
    get_pretrained_saes_directory,
)
from torch import Tensor

from sae_lens_transcoders.formats import loading
from sae_lens_transcoders.formats.catalog import (
    OUR_LOADER,
    USERS_FILES,
    Released,
    add_to_catalog,
    catalog,
    users_files,
)
from sae_lens_transcoders.formats.metadata import is_ours
from sae_lens_transcoders.models.hook_names import bridge_hooks, names_raw_output
from sae_lens_transcoders.models.points import Point, users_hooks
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.replacement.sites import Site
from sae_lens_transcoders.training.config import CONFIGS, TrainingTranscoderConfig
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner
from sae_lens_transcoders.transcoders.classes import CLASSES, CrossLayer


@functools.cache
def attach() -> None:
    loaders.NAMED_PRETRAINED_SAE_LOADERS[OUR_LOADER] = loading.load_from_hub
    loaders.NAMED_PRETRAINED_SAE_CONFIG_GETTERS[OUR_LOADER] = loading.config_from_hub
    _list(catalog())
    for inference_class, config in CLASSES.items():
        sae_lens.register_sae_class(config.architecture(), inference_class, config)
    for config in CONFIGS:
        sae_lens.register_sae_training_class(config.architecture(), _RunnerOnly, config)
    _redirect_runner()
    _redirect_command_line()
    _wrap_add_sae(sae_lens.SAETransformerBridge)
    if "HookedSAETransformer" in sae_lens.__all__:
        _wrap_add_sae(sae_lens.HookedSAETransformer)
    for file in users_files():
        try:
            register_releases(file)
        except (OSError, ValueError) as error:  # which must not stop `import sae_lens`
            print(f"{USERS_FILES}: {error}", file=sys.stderr)


def register_releases(file: str | Path) -> list[str]:
    """Add the releases of a YAML file in SAELens's schema, and return their names.

    `SAE.from_pretrained` and `load_transcoder` then know them. With `conversion_func:
    sae_lens_transcoders`, a `path` may be in any format that `load_transcoder` reads.
    """
    directory, before = get_pretrained_saes_directory(), {entry.release for entry in catalog()}
    entries = add_to_catalog(Path(file).expanduser(), taken=directory)
    for name in before - {entry.release for entry in catalog()}:
        del directory[name]
    _list(entries)
    return list(dict.fromkeys(entry.release for entry in entries))


def _list(all_entries: list[Released]) -> None:
    with _without_garbage_collection():
        directory = get_pretrained_saes_directory()
    for name, group in groupby(all_entries, key=lambda entry: entry.release):
        entries = list(group)
        directory[name] = PretrainedSAELookup(
            release=name,
            repo_id=entries[0].repo_id,
            model=entries[0].model,
            conversion_func=entries[0].conversion_func,
            saes_map={e.id: e.path for e in entries},
            # SAELens's defaults, 1.0 and 0.0, would pass for measurements.
            expected_var_explained={e.id: e.variance_explained or math.nan for e in entries},
            expected_l0={e.id: e.l0 or math.nan for e in entries},
            neuronpedia_id={e.id: e.neuronpedia for e in entries},
            norm_scaling_factor={
                e.id: e.norm_scaling_factor for e in entries if e.norm_scaling_factor
            },
            repo_type=entries[0].repo_type,
            # Loaders are told the file alone, which two releases may share.
            config_overrides=entries[0].config_overrides | {"release": name},
        )


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collections take most of the time that SAELens needs to parse its list of releases."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _RunnerOnly(sae_lens.TrainingSAE):
    """The registry wants a class, but SAELens's trainers have no y to give a transcoder."""

    def __new__(cls, *_: Any, **__: Any) -> _RunnerOnly:
        raise TypeError(
            "Train a transcoder with LanguageModelSAETrainingRunner; for several, set `layers`."
        )


def _is_our_run(cfg: Any) -> bool:
    return isinstance(getattr(cfg, "sae", None), TrainingTranscoderConfig)


def _redirect_runner() -> None:
    """`LanguageModelSAETrainingRunner(cfg)` returns our runner if `cfg` is for a transcoder."""
    runner = sae_lens.LanguageModelSAETrainingRunner

    @functools.wraps(runner.__init__)
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not _is_our_run(args[0] if args else kwargs.get("cfg")):
            return object.__new__(cls)
        if cls.__module__ != runner.__module__:
            raise TypeError(
                f"{cls.__name__}'s methods would not be called for a transcoder. Subclass "
                "sae_lens_transcoders.TranscoderTrainingRunner instead."
            )
        return TranscoderTrainingRunner(*args, **kwargs)

    runner.__new__ = staticmethod(new)


def _redirect_command_line() -> None:
    """`python -m` defines the runner afresh, but looks it up only after parsing the flags."""
    config = sae_lens.LanguageModelSAERunnerConfig
    post_init = config.__post_init__

    @functools.wraps(post_init)
    def post_init_and_redirect(self: Any) -> None:
        post_init(self)
        main: Any = sys.modules["__main__"]
        started_as = getattr(getattr(main, "__spec__", None), "name", None)
        if _is_our_run(self) and started_as == llm_sae_training_runner.__name__:
            main.LanguageModelSAETrainingRunner = TranscoderTrainingRunner

    config.__post_init__ = post_init_and_redirect


def parse_training_flags(flags: Sequence[str]) -> Any:
    """SAELens's own parser, so that our `train` takes exactly its flags."""
    return llm_sae_training_runner._parse_cfg_args(flags)


def _wrap_add_sae(model_class: Any) -> None:
    """For our transcoders, `add_sae` checks the site, and bridges dtypes and devices."""
    add_sae = model_class.add_sae

    @functools.wraps(add_sae)
    def add_sae_or_transcoder(model: Any, sae: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(sae, CrossLayer):
            raise ValueError("A cross-layer transcoder's layers work together. Use `splice`.")
        if not is_ours(sae):
            return add_sae(model, sae, *args, **kwargs)
        replacement, metadata = ReplacementModel(model, sae), sae.cfg.metadata
        site = replacement.site(*replacement.transcoders.layers)
        _require_replaceable(site)
        with _hook_names_for(replacement, metadata, site):
            add_sae(model, sae, *args, **kwargs)
        return _feed(model._acts_to_saes[metadata.hook_name], replacement, site)

    model_class.add_sae = add_sae_or_transcoder


def _require_replaceable(site: Site) -> None:
    """SAELens puts its wrapper in the place of the hook point at the MLP's output."""
    if site.addend is not None or ".out." in str(site.write.name):
        raise ValueError(
            "In this model, the MLP's hook does not hold its output alone. Use `splice`."
        )
    if site.write.name and any(users_hooks(site.write.module)):
        raise ValueError(f"Attaching it would drop the hooks at {site.write.name}. Use `splice`.")


@contextmanager
def _hook_names_for(replacement: ReplacementModel, metadata: Any, site: Site) -> Iterator[None]:
    """Make the metadata's names mean the site, where this model spells it another way."""
    model, y_name = replacement.adapter.model, metadata.hook_name_out
    if replacement.adapter.hugging_face is None:
        metadata.hook_name_out = site.write.name
    elif names_raw_output(y_name, site.layer):
        own = bridge_hooks(site.layer, replacement.adapter.family)
        names = zip((metadata.hook_name, y_name), own, strict=True)
        model.hook_aliases = model.hook_aliases | {a: b for a, b in names if a != b}
    try:
        yield
    finally:
        metadata.hook_name_out = y_name


def _feed(wrapper: Any, replacement: ReplacementModel, site: Site) -> None:
    """Give SAELens's wrapper the x of our pass, and its output the model's dtype and device."""
    tracker, sae = replacement.tracker, wrapper.sae

    def before(y: Tensor) -> Tensor:
        wrapper.capture_input(tracker.current.x(site).view_as(y).to(sae.device))
        wrapper.like_y = y.new_empty(0)
        return y.to(sae.device)

    # In the place of SAELens's capture of x, so that `reset_saes` removes it.
    capture = wrapper.input_capture_handle
    capture.hook.remove()
    capture.hook = site.start.attach(lambda h: tracker.current.begin(site, h), all_threads=True)
    tracker.watch(replacement.adapter)
    Point(wrapper, "input").attach(before, all_threads=True)
    Point(wrapper).attach(lambda output: output.to(wrapper.like_y), all_threads=True)
