"""Which sources a run reads, and each one's share of the tokens."""

import math
from pathlib import Path
from typing import Any

from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.training.config import TrainingTranscoderConfig, require
from sae_lens_transcoders.training.settings import RunSettings

GENERAL, DOMAIN = "general", "domain"
DEFAULT_DOMAIN_FRACTION = 0.01
_SOURCE_OPTIONS = ("subset", "split", "bad_rows")
_SOURCE_KEYS = {"path", "weight", "name", *_SOURCE_OPTIONS}


def mixture(cfg: RunSettings, general: Data | None) -> tuple[dict[str, Source], dict[str, float]]:
    """The sources and their shares, by name. Shares are positive and add up to one."""
    sources: dict[str, Source] = {}
    shares: dict[str, float] = {}
    for entry in _entries(cfg.sae):
        options = {key: entry[key] for key in _SOURCE_OPTIONS if key in entry}
        source = Source.of(entry["path"], streaming=cfg.streaming, **options)
        # Two subsets or splits of one path need a name each.
        name = str(Source.of(entry["path"]))
        name = str(entry.get("name", source if name in sources else name))
        require(name not in (*sources, GENERAL), f"The source name {name!r} is taken")
        sources[name], shares[name] = source, entry["weight"]
    total = math.fsum(shares.values())
    if general is None:
        require(cfg.sae.sources and total > 0, "Give a dataset_path, or sources with weights")
        shares = {name: share / total for name, share in shares.items()}
    else:
        require(total <= 1, f"Beside dataset_path, weights are shares; these add up to {total}")
        sources = {GENERAL: Source.of(general, streaming=cfg.streaming)} | sources
        shares = {GENERAL: 1 - total} | shares
    shares = {name: share for name, share in shares.items() if share > 0}
    return {name: sources[name] for name in shares}, shares


def _entries(sae: TrainingTranscoderConfig) -> list[dict[str, Any]]:
    entries = list(sae.sources)
    if sae.domain_dataset_path:
        fraction = DEFAULT_DOMAIN_FRACTION if sae.domain_fraction is None else sae.domain_fraction
        require(0 <= fraction <= 1, f"domain_fraction must be from 0 to 1, not {fraction}")
        entries.insert(0, {"name": DOMAIN, "path": sae.domain_dataset_path, "weight": fraction})
    else:
        require(not sae.domain_fraction, "domain_fraction needs a domain_dataset_path")
    for entry in entries:
        require(
            isinstance(entry, dict) and {"path", "weight"} <= set(entry) <= _SOURCE_KEYS,
            "A source has a path and a weight, and may have a name, subset, split and bad_rows, "
            f"not {entry}",
        )
        require(isinstance(entry["path"], str | Path), "A source's path must be a path or a name")
        weight = entry["weight"]
        require(
            isinstance(weight, int | float) and 0 <= weight < math.inf,
            f"The weight of {entry['path']} must be a number from 0 up, not {weight!r}",
        )
    return entries
