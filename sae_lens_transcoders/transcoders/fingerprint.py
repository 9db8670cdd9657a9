"""Recognise a transcoder by its weights, in any dtype and from any format.

Indices and graphs store these, so any change here would make them refuse their own transcoders.
"""

from hashlib import sha256
from math import isclose

import torch

from sae_lens_transcoders.transcoders.sets import TranscoderSet

_ROWS, _COLUMNS = 64, 64


@torch.no_grad()
def fingerprint(transcoders: TranscoderSet, layer: int) -> str:
    """ "SIGNS-SIZE" of a grid of the weights. Rounding keeps the one, and nearly the other."""
    formula = transcoders.formula(layer)
    some = slice(None, None, max(1, len(formula.W_dec) // _ROWS))
    later = [transcoders.decoder_rows(layer, some, n) for n in transcoders.writes_to(layer)[1:]]
    grids = [
        weight[:: max(1, len(weight) // _ROWS), :: max(1, weight.shape[1] // _COLUMNS)]
        for weight in (formula.W_enc, formula.W_dec, formula.b_enc[:, None], *later)
    ]
    samples = torch.cat([grid.float().cpu().flatten() for grid in grids])
    form = f"{len(formula.W_enc)} {getattr(formula.activation, 'k', 0)}".encode()
    signs = sha256(form + samples.signbit().numpy().tobytes()).hexdigest()[:12]
    encoder, decoder, _, *others = (float(grid.float().abs().mean()) for grid in grids)
    return f"{signs}-{encoder * (1 + sum(others) / (decoder or 1)):.4g}"


def is_same(one: str, other: str) -> bool:
    (signs, size), (other_signs, other_size) = one.split("-", 1), other.split("-", 1)
    return signs == other_signs and isclose(float(size), float(other_size), rel_tol=0.01)
