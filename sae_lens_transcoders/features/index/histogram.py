"""A histogram of each feature's positive activations, whose range is not known in advance.

Bin b covers 2^(b/3) up to 2^((b+1)/3). A feature keeps the bins just below its largest activation,
and the lowest of them also counts all that is smaller. So the counts are exact in any order.
"""

import torch
from torch import Tensor

BINS_PER_OCTAVE, N_BINS = 3, 16
_BELOW_ANY_FLOAT = -500


def bin_of(activations: Tensor) -> Tensor:
    return (BINS_PER_OCTAVE * activations.log2()).floor().long()


def bin_edges(top_bin: int) -> list[float]:
    return [0.0, *(2 ** (b / BINS_PER_OCTAVE) for b in range(top_bin - N_BINS + 2, top_bin + 2))]


class Histograms:
    def __init__(self, n_features: int, device: torch.device) -> None:
        self.top_bins = torch.full((n_features,), _BELOW_ANY_FLOAT, device=device)
        self.counts = self.top_bins.new_zeros(n_features, N_BINS)

    def add(self, features: Tensor, bins: Tensor, counts: Tensor) -> None:
        top_bins = self.top_bins.scatter_reduce(0, features, bins, "amax")
        risen = (top_bins > self.top_bins).nonzero()[:, 0]
        shifts, old = (top_bins - self.top_bins)[risen, None], self.counts[risen]
        moved_to = (torch.arange(N_BINS, device=bins.device) - shifts).clamp_min(0)
        self.counts[risen] = torch.zeros_like(old).scatter_add_(1, moved_to, old)
        self.top_bins = top_bins
        places = (bins - top_bins[features] + N_BINS - 1).clamp_min(0)
        self.counts.view(-1).index_add_(0, features * N_BINS + places, counts)

    def merge(self, features: Tensor, top_bins: Tensor, counts: Tensor) -> None:
        """Take in other histograms of these features."""
        rows, places = counts.nonzero(as_tuple=True)
        self.add(features[rows], top_bins[rows] + places - N_BINS + 1, counts[rows, places])
