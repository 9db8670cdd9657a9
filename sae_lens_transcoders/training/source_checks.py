"""Read a run's sources before its model loads, so that a bad row does not surface on day three."""

from collections.abc import Iterator

import torch
from tqdm.auto import tqdm

from sae_lens_transcoders.data.contexts import ContextStream
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.privacy import public_names
from sae_lens_transcoders.training.config import require
from sae_lens_transcoders.training.corpora import GENERAL
from sae_lens_transcoders.training.feeds import CacheFeed, CorpusFeed
from sae_lens_transcoders.training.plan import Plan

MIN_TOKENS, MAX_TOKENS = 20_000_000, 200_000_000
"""A local source is checked as far as the run will read it, but within these bounds."""


def check_sources(plan: Plan) -> list[str]:
    """Returns a summary line for each. `dataset_path` and hub sources are read for one batch."""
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
        is_read_far = name != GENERAL and source.is_local
        wanted = (
            cfg.training_tokens + cfg.tokens_per_buffer
            if is_read_far
            else cfg.train_batch_size_tokens
        )
        found = _census(plan, source, plan.shares[name] * wanted, is_read_far)
        lines.append(f"{names[name]}: {found}")
    for path, name in public_names(cfg.sae.eval_dataset_paths).items():
        source = Source.of(path)
        lines.append(f"{name}, held out: {_census(plan, source, 1, source.is_local)}")
    return lines


def _census(plan: Plan, source: Source, n_distinct: float, is_read_far: bool) -> str:
    stream, least = ContextStream(source, plan.layout), MIN_TOKENS if is_read_far else 0
    totals = stream.census.totals
    for _ in tqdm(stream, f"Checking {source}", delay=5, disable=not plan.ranks.is_first):
        has_enough = totals["tokens"] - totals["repeated"] >= n_distinct
        if totals["tokens"] >= (least if has_enough else MAX_TOKENS):
            return f"the first {stream.census}"
    require(totals["tokens"], f"{source} has no tokens")
    return str(stream.census)
