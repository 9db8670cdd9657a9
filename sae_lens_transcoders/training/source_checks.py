"""Read a run's sources before its model loads, so that a bad row does not surface on day three."""

from collections.abc import Iterator

import torch

from sae_lens_transcoders.data.contexts import ContextStream
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.privacy import public_names
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.corpora import GENERAL
from sae_lens_transcoders.training.feeds import CacheFeed, CorpusFeed
from sae_lens_transcoders.training.plan import Plan

MIN_TOKENS = 20_000_000
"""A local source is checked this far, or as far as the run will read it if that is further."""


def check_sources(plan: Plan) -> list[str]:
    """Returns a line on each. Of `dataset_path` and of the hub, only the first batch is read."""
    cfg, lines, names = plan.cfg, [], public_names(plan.sources)
    for name, source in plan.sources.items():
        if name == GENERAL and cfg.use_cached_activations:
            d_model = plan.configs[plan.layers[0]].d_in
            CacheFeed(str(source.data), plan.layout, plan.layers, d_model, torch.float32).read(1)
            continue
        require(
            not isinstance(source.data, Iterator),
            "Training reads its data more than once, so it cannot be an iterator",
        )
        CorpusFeed(source, plan.layout, plan.held_out_from(name), lambda _: []).read(1)
        n_tokens = plan.shares[name] * cfg.train_batch_size_tokens
        if name != GENERAL and source.is_local:
            n_tokens = max(
                MIN_TOKENS, plan.shares[name] * (cfg.training_tokens + cfg.tokens_per_buffer)
            )
        lines.append(f"{names[name]}: {_census(plan, source, n_tokens)}")
    for path, name in public_names(cfg.sae.eval_dataset_paths).items():
        source = Source.of(path)
        lines.append(
            f"{name}, held out: {_census(plan, source, MIN_TOKENS if source.is_local else 1)}"
        )
    return lines


def _census(plan: Plan, source: Source, n_tokens: float) -> str:
    stream, n_new = ContextStream(source, plan.layout), 0
    for context in stream:
        if (n_new := n_new + len(context.tokens) - context.n_repeated) >= n_tokens:
            return f"the first {stream.census}"
    require(n_new, f"{source} has no tokens")
    return str(stream.census)
