"""Reconstruction metrics that accumulate batch by batch, and the tokens that they leave out."""

import torch
from torch import Tensor

OUTLIER_FACTOR = 10.0


def relative_to_context(norm: Tensor, counted: Tensor) -> Tensor:
    """(tokens,): each counted token's norm, divided by the median of those in its context.

    `norm` and the mask `counted` are (batch, position).
    """
    counted = counted.to(norm.device)
    return (norm / norm.where(counted, torch.nan).nanmedian(dim=1, keepdim=True).values)[counted]


def outliers(residual_ratio: Tensor, y: Tensor, factor: float = OUTLIER_FACTOR) -> Tensor:
    """(tokens,): attention sinks, whose residual stream or y is `factor` times the median in norm.

    They cannot be seen in x, which is normalised. In the layer that creates a sink, y shows it.
    """
    y_norm = y.float().norm(dim=-1)
    return (residual_ratio.to(y.device) > factor) | (y_norm > factor * y_norm.median())


class Reconstruction:
    """Variance explained as a ratio of sums over all tokens, kept in float64 on the CPU."""

    def __init__(self) -> None:
        self.n_tokens = 0
        self._squared_error = 0.0
        self._mean = self._squared_deviation = torch.zeros((), dtype=torch.float64)

    def add(self, y: Tensor, prediction: Tensor) -> None:
        """Both (tokens, d)."""
        if not len(y):
            return
        y = y.detach().to(torch.promote_types(y.dtype, torch.float32))
        self._squared_error += float(
            (y - prediction.detach().to(y)).square().sum(1).cpu().double().sum()
        )
        variance, mean = (part.cpu().double() for part in torch.var_mean(y, dim=0, correction=0))
        # Chan's parallel update, which keeps its precision when a channel's mean is large.
        shift, total = mean - self._mean, self.n_tokens + len(y)
        between = shift.square() * self.n_tokens * len(y) / total
        self._squared_deviation = self._squared_deviation + variance * len(y) + between
        self._mean = self._mean + shift * len(y) / total
        self.n_tokens = total

    @property
    def variance_explained(self) -> float:
        """With each channel centred on its own mean: the usual figure."""
        return float(1 - self._squared_error / self._squared_deviation.sum())

    @property
    def variance_explained_release(self) -> float:
        """With one scalar mean for all of y, as on the release's card. Never below the usual."""
        between_channels = self.n_tokens * (self._mean - self._mean.mean()).square().sum()
        return float(1 - self._squared_error / (self._squared_deviation.sum() + between_channels))
