"""What one layer's features write to the later layers of a cross-layer transcoder, in training."""

import torch
from torch import Tensor, nn

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.transcoders.classes import CrossLayer


class LaterDecoders(nn.Module):
    """A row of `W_dec` has a feature's writes to all later layers, side by side.

    Tied, it has one write, which each later layer gets times one of `gains`. Either way, writes are
    held as if every y had this layer's spread, so that one step size suits them all.
    """

    spread_ratios: Tensor
    """(n_layers,): each later layer's spread of y, over this layer's."""

    def __init__(self, n_features: int, n_layers: int, d_model: int, is_tied: bool) -> None:
        super().__init__()
        self.n_layers, self._d_model = n_layers, d_model
        self.W_dec = nn.Parameter(torch.zeros(n_features, d_model * (1 if is_tied else n_layers)))
        self.gains = nn.Parameter(torch.zeros(n_features, n_layers)) if is_tied else None
        self.register_buffer("spread_ratios", torch.ones(n_layers))
        self.restart(slice(None))

    @torch.no_grad()
    def restart(self, features: Tensor | slice) -> None:
        """Write nothing. Tied gains halve from layer to layer, since the next is the best bet."""
        self.W_dec[features] = 0
        if self.gains is not None:
            self.gains[features] = 0.5 ** torch.arange(self.n_layers).to(self.gains)

    def code_for(self, code: Code) -> Code:
        """What multiplies `W_dec`. The product, viewed as (tokens, n_layers, d), is the writes."""
        return code if self.gains is None else code.with_gains(self.gains)

    def write_norms(self, row_norms: Tensor) -> Tensor:
        return row_norms if self.gains is None else row_norms * self.gains.norm(dim=1)

    def adopt(self, start: CrossLayer, features: slice) -> None:
        """Take a transcoder's weights. If they are tied, they may become untied."""
        if self.gains is not None:
            assert start.W_dec_later is not None and start.decoder_gains is not None
            self.W_dec.copy_(start.W_dec_later[features, 0])
            self.gains.copy_(start.decoder_gains[features]).div_(self.spread_ratios)
            return
        for slot, rows in enumerate(self.W_dec.split(self._d_model, dim=1)):
            rows.copy_(start.later_rows(features, slot)).div_(self.spread_ratios[slot])

    def saved_weights(self) -> dict[str, Tensor]:
        rows = self.W_dec.unflatten(1, (-1, self._d_model))
        if self.gains is None:
            return {"W_dec_later": rows.cpu() * self.spread_ratios.cpu()[:, None]}
        return {"W_dec_later": rows, "decoder_gains": self.gains * self.spread_ratios}
