"""Find features that are copies of each other: twins, whose decoder rows point the same way.

Comparing all rows at full width is too slow for a large dictionary. A random projection keeps small
angles small, so rows are first compared as short sketches.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sae_lens_transcoders.ops.dense import linear

TWIN_COSINE = 0.99
_SKETCH_COSINE = 0.96
"""The cosine of two twins' sketches is below this less than once in a million."""
_SKETCH_WIDTH = 64
_BLOCK = 2048


@torch.no_grad()
def has_twin(rows: Tensor) -> Tensor:
    """(rows,): whether its cosine with another row is above `TWIN_COSINE`."""
    found = _nearest_cosines(sketch(rows)) > _SKETCH_COSINE
    if found.any():
        suspects = F.normalize(rows[found].float(), dim=1)
        found[found.clone()] = _nearest_cosines(suspects) > TWIN_COSINE
    return found


def sketch(rows: Tensor, origin: Tensor | float = 0.0) -> Tensor:
    """(rows, 64): `rows - origin` under a fixed random projection, scaled to unit length."""
    seeded = torch.Generator().manual_seed(0)
    projection = torch.randn(rows.shape[1], _SKETCH_WIDTH, generator=seeded).to(rows.device)
    return F.normalize(
        torch.cat([(part.float() - origin) @ projection for part in rows.split(_BLOCK)]), dim=1
    )


def repeats_earlier(sketches: Tensor) -> Tensor:
    """(rows,): whether an earlier row is its twin, or nearly so."""
    return _nearest_cosines(sketches, earlier_only=True) > _SKETCH_COSINE


def repeats_any(sketches: Tensor, rows: Tensor) -> Tensor:
    """(sketches,): whether one of the rows is its twin, or nearly so."""
    nearest = [linear(sketches, block).amax(1) for block in sketch(rows).split(_BLOCK)]
    return torch.stack(nearest).amax(0) > _SKETCH_COSINE


def _nearest_cosines(units: Tensor, earlier_only: bool = False) -> Tensor:
    """For each unit row, its largest cosine with another row, or 0 if none is positive."""
    if not len(units):
        return units.new_zeros(0)
    blocks, nearest = units.split(_BLOCK), units.new_zeros(len(units)).split(_BLOCK)
    for i, block in enumerate(blocks):
        for j in range(i + 1):
            cosines = linear(block, blocks[j])
            cosines = cosines.tril_(-1) if i == j else cosines
            nearest[i].clamp_(min=cosines.amax(1))
            if not earlier_only:
                nearest[j].clamp_(min=cosines.amax(0))
    return torch.cat(nearest)
