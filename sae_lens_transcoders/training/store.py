"""Shuffled training batches in which each source has its exact share.

Only x is stored, and y = mlp(x) is computed when a batch is served. Which tokens make up a batch
does not depend on the layers being trained, so a per-layer transcoder sees what it would see alone.
Nor does it depend on the number of ranks: they divide the model's work, and all get the batch.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.data.mixing import quotas
from sae_lens_transcoders.models.adapter import ModelAdapter, device_of
from sae_lens_transcoders.ops.statistics import outliers
from sae_lens_transcoders.privacy import public_names
from sae_lens_transcoders.replacement.sites import Site, mlp_site, site_named
from sae_lens_transcoders.training.corpora import DOMAIN, GENERAL
from sae_lens_transcoders.training.feeds import CacheFeed, CorpusFeed, Feed
from sae_lens_transcoders.training.model_pass import ModelPass, Tokens
from sae_lens_transcoders.training.plan import Plan


class Pool:
    """One source's shuffle buffer."""

    def __init__(self, feed: Feed, capacity: int, mixing: float, seed: str, device: str) -> None:
        self.feed, self.n_served = feed, 0
        self._capacity, self._mixing, self._seed, self._device = capacity, mixing, seed, device
        self._held: Tokens | None = None

    def take(self, n_tokens: int) -> Tokens:
        wanted = n_tokens + int(self._mixing * self._capacity)
        if self._held is None or len(self._held.x) < wanted:
            self._held = self._filled(max(wanted, self._capacity))
        taken, self._held = self._held.at(slice(n_tokens)), self._held.at(slice(n_tokens, None))
        self.n_served += n_tokens
        return taken

    def _filled(self, size: int) -> Tokens:
        parts = [] if self._held is None else [self._held]
        parts += self.feed.read(size - sum(len(part.x) for part in parts))
        held = Tokens.concatenated(parts, self._device)
        if not self._mixing:
            return held
        # Seeded by its place in the run, so that there is no generator state to save.
        seed = zlib.crc32(f"{self._seed}/{self.n_served}".encode())
        return held.at(torch.randperm(len(held.x), generator=torch.Generator().manual_seed(seed)))

    def state_dict(self) -> dict[str, Any]:
        held = self._held and self._held._asdict()
        return {"feed": self.feed.state_dict(), "n_served": self.n_served, "held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.feed.load_state_dict(state["feed"])
        self.n_served = state["n_served"]
        self._held = state["held"] and Tokens.concatenated([Tokens(**state["held"])], self._device)


class Batch(NamedTuple):
    """For each layer of one transcoder, x and y (tokens, d) of the same tokens."""

    layers: list[int]
    xs: list[Tensor]
    ys: list[Tensor]


def _site(plan: Plan, model: ModelAdapter, layer: int) -> Site:
    site, hooks = mlp_site(model, layer), plan.other_hooks(layer)
    return site if hooks is None else site_named(model, layer, *hooks)


class ActivationStore:
    def __init__(
        self, plan: Plan, model: ModelAdapter, model_pass: ModelPass | None = None
    ) -> None:
        self._plan, self._cfg = plan, plan.cfg
        self._sites = [_site(plan, model, layer) for layer in plan.layers]
        # x from a cache, or from a checkpoint's buffer, may have another dtype.
        self._model, self._x_dtype = model, model.dtype
        self.model_pass = model_pass or ModelPass(model, self._sites, plan.cfg, plan.ranks)
        self._pools = {
            name: Pool(
                self._feed(name),
                math.ceil(share * self._cfg.tokens_per_buffer),
                self._cfg.activations_mixing_fraction,
                f"{self._cfg.seed}/{name}",
                self._cfg.act_store_device,
            )
            for name, share in plan.shares.items()
        }
        self._outliers = {layer: Counter[str]() for layer in plan.layers}

    def _feed(self, name: str) -> Feed:
        cfg, plan = self._cfg, self._plan
        if name == GENERAL and cfg.use_cached_activations:
            path = str(cfg.cached_activations_path)
            return CacheFeed(path, plan.layout, plan.layers, self._model.d_model, self._x_dtype)
        layout = replace(plan.layout, no_bos_fraction=cfg.sae.no_bos_fraction)
        return CorpusFeed(
            plan.sources[name], layout, plan.held_out_from(name), self.model_pass, plan.ranks
        )

    def next_batch(self) -> Iterator[Batch]:
        """For each transcoder in turn, without the attention sinks of any of its layers."""
        served = {name: pool.n_served for name, pool in self._pools.items()}
        counts = +Counter(quotas(self._plan.shares, served, self._cfg.train_batch_size_tokens))
        with self._model_precision():
            parts = [self._pools[name].take(count) for name, count in counts.items()]
        batch = Tokens.concatenated(parts, self._cfg.act_store_device)
        for layers in self._plan.groups:
            xs, ys, sinks = zip(*(self._pair(batch, layer) for layer in layers), strict=True)
            # Ranks on different hardware might round differently, but must drop the same tokens.
            is_sink = self._plan.ranks.all_reduce(torch.stack(sinks).any(0).cpu(), "MAX")
            if is_sink.any():
                for name, part in zip(counts, is_sink.split(list(counts.values())), strict=True):
                    for layer in layers:
                        self._outliers[layer][name] += int(part.sum())
                xs, ys = (tuple(one[~is_sink] for one in own) for own in (xs, ys))
            yield Batch(layers, list(xs), list(ys))

    @torch.no_grad()
    def _pair(self, batch: Tokens, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """x, y, and which tokens are attention sinks."""
        ranks, site = self._plan.ranks, self._sites[place := self._plan.layers.index(layer)]
        read = batch.x[:, place].to(device_of(site.block.mlps[0]), self._x_dtype).contiguous()
        with self._model_precision():
            y = ranks.all_gather(site.y_from(read[None, ranks.share(len(read))])[0], len(read))
        sinks = outliers(batch.residual_ratio[:, place], y, self._cfg.sae.outlier_factor)
        return site.x_from(read), y, sinks.to(self._cfg.act_store_device)

    def _model_precision(self) -> torch.autocast:
        device = device_of(self._sites[0].block.mlps[0])
        return torch.autocast(device.type, torch.bfloat16, enabled=self._cfg.autocast_lm)

    def report(self, layer: int) -> dict[str, Any]:
        """What one layer has been trained on. Reading runs ahead of that by up to one buffer."""
        names, sinks = public_names(self._pools), self._outliers[layer]
        pools = [(names[name], pool) for name, pool in self._pools.items()]
        tokens = {names[name]: pool.n_served - sinks[name] for name, pool in self._pools.items()}
        left_out = sum((pool.feed.left_out for _, pool in pools), Counter(outlier=sinks.total()))
        return {
            "tokens_by_source": {GENERAL: 0, DOMAIN: 0} | tokens,
            "share_by_source": {
                name: n / max(1, sum(tokens.values())) for name, n in tokens.items()
            },
            "found_by_source": {name: pool.feed.found for name, pool in pools},
            "repeats_by_source": {name: pool.feed.repeats for name, pool in pools},
            "rows_left_out_by_source": {name: pool.feed.rows_left_out for name, pool in pools},
            "tokens_left_out": dict.fromkeys(("first_position", "bos", "padding", "outlier"), 0)
            | left_out,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "pools": {name: pool.state_dict() for name, pool in self._pools.items()},
            "outliers": {str(layer): dict(counts) for layer, counts in self._outliers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, pool in self._pools.items():
            pool.load_state_dict(state["pools"][name])
        self._outliers = {int(layer): Counter(n) for layer, n in state["outliers"].items()}
