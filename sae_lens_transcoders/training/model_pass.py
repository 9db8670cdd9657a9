"""Run the model on contexts, as far as the MLP inputs that training needs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.data.batches import Continuation, continuations, in_batches, share_of
from sae_lens_transcoders.data.contexts import Context
from sae_lens_transcoders.models.adapter import ModelAdapter, device_of
from sae_lens_transcoders.models.points import capture
from sae_lens_transcoders.models.prefix import PrefixCache
from sae_lens_transcoders.ops.ranks import Ranks
from sae_lens_transcoders.ops.statistics import relative_to_context
from sae_lens_transcoders.replacement.sites import Site
from sae_lens_transcoders.training.replay import Replay
from sae_lens_transcoders.training.settings import RunSettings


class Tokens(NamedTuple):
    x: Tensor
    """(tokens, layers, d)"""
    residual_ratio: Tensor
    """(tokens, layers): the residual stream's norm, divided by its context's median"""

    @classmethod
    def concatenated(cls, parts: Sequence[Tokens], device: str) -> Tokens:
        return cls(
            *(torch.cat([t.to(device) for t in field]) for field in zip(*parts, strict=True))
        )

    def at(self, index: slice | Tensor) -> Tokens:
        return Tokens(self.x[index], self.residual_ratio[index])


class ModelPass:
    """Turns contexts into their MLP inputs. Each rank runs a share, and all gather the result."""

    def __init__(
        self, model: ModelAdapter, sites: Sequence[Site], cfg: RunSettings, ranks: Ranks
    ) -> None:
        self._sites, self._ranks = sites, ranks
        self._prefixes = PrefixCache(model, sites[-1].layer)
        wanted = cfg.store_batch_size_prompts * cfg.context_size
        self._max_tokens = tokens_per_pass(wanted, device_of(sites[0].block.mlps[0]))
        self._store_device = cfg.act_store_device
        self.replay = Replay[list[Tokens]]()

    def __call__(self, contexts: list[tuple[Context, Tensor]]) -> list[Tokens]:
        text = hash(tuple((c.is_conversation, c.n_repeated, *c.tokens) for c, _ in contexts))
        if len(set(self._ranks.all_gather_object(text))) > 1:
            raise ValueError("All ranks must be given the same rows, which they then share out.")
        return self.replay.result(text, lambda: self._shared_out(contexts))

    def _shared_out(self, contexts: list[tuple[Context, Tensor]]) -> list[Tokens]:
        rows = continuations(contexts, self._prefixes)
        if (ranks := self._ranks).size == 1:
            return self._run(rows)
        own = share_of(rows, ranks.rank, ranks.size)
        # A rank with nothing to do still has to know the activations' shape and dtype.
        parts = self._run(own) or [self._run(rows[:1])[0].at(slice(0))]
        return [Tokens(*map(ranks.all_gather, Tokens.concatenated(parts, self._store_device)))]

    @torch.no_grad()
    def _run(self, rows: list[Continuation]) -> list[Tokens]:
        parts = []
        for batch in in_batches(rows, self._max_tokens, self._prefixes.max_attended):
            points = [point for site in self._sites for point in (site.block.residual, site.read)]
            seen = capture(self._prefixes.forward(batch.prefix, batch.tokens, batch.mask), points)
            seen, device = (
                [one.reshape(*batch.tokens.shape, -1) for one in seen],
                self._store_device,
            )
            norms = (residual.float().norm(dim=-1) for residual in seen[::2])
            ratios = [relative_to_context(norm, batch.counted).to(device) for norm in norms]
            xs = [x[batch.counted].to(device) for x in seen[1::2]]
            parts.append(Tokens(torch.stack(xs, dim=1), torch.stack(ratios, dim=1)))
        return parts


def tokens_per_pass(wanted: int, device: torch.device) -> int:
    """A CPU is faster with small passes, whose activations stay in its cache."""
    return min(wanted, 1024) if device.type == "cpu" else wanted
