"""Means over pairs, with bootstrap intervals."""

from dataclasses import dataclass

import torch
from torch import Tensor

N_RESAMPLES = 2000
NO_GAP = 1e-3
"""A mean difference of logits below this is rounding."""


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. None means that there is nothing to divide by."""

    value: float | None
    low: float | None = None
    high: float | None = None


def mean(values: Tensor) -> Estimate:
    """Of values (pairs,)."""
    return ratio(values, torch.ones_like(values))


def ratio(effects: Tensor, gaps: Tensor) -> Estimate:
    """Mean effect over mean gap, both (pairs,). It has no interval if the gap may be zero."""
    effects, gaps = effects.double(), gaps.double()
    if gaps.mean().abs() < NO_GAP:
        return Estimate(None)
    value = float(effects.mean() / gaps.mean())
    picks = torch.randint(
        len(gaps), (N_RESAMPLES, len(gaps)), generator=torch.Generator().manual_seed(0)
    )
    resampled_gaps, ends = gaps[picks].mean(1), torch.tensor([0.025, 0.975]).double()
    if len(gaps) < 2 or resampled_gaps.quantile(ends).prod() <= 0:
        return Estimate(value)
    low, high = (effects[picks].mean(1) / resampled_gaps).nanquantile(ends).tolist()
    return Estimate(value, low, high)


@dataclass(frozen=True)
class Share(Estimate):
    count: float = 0
    total: int = 0


def share(hits: Tensor) -> Share:
    """Of values (turns,) from 0 to 1. Wilson's interval holds at the ends too."""
    count, total, z = round(float(hits.double().sum()), 4), len(hits), 1.96
    if not total:
        return Share(None)
    centre = (count + z**2 / 2) / (total + z**2)
    half = z / (total + z**2) * (count * (total - count) / total + z**2 / 4) ** 0.5
    return Share(count / total, max(0, centre - half), min(1, centre + half), count, total)
