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
"""Twins' sketches fall below this less than once in a million."""
_SKETCH_WIDTH = 64
_BLOCK = 2048


@torch.no_grad()
def has_twin(rows: Tensor) -> Tensor:
    """(rows,): whether its cosine with another row is above `TWIN_COSINE`."""
    found = torch.maximum(*_nearest_cosines(sketch(rows))) > _SKETCH_COSINE
    if found.any():
        suspects = F.normalize(rows[found].float(), dim=1)
        found[found.clone()] = torch.maximum(*_nearest_cosines(suspects)) > TWIN_COSINE
    return found


def sketch(rows: Tensor, origin: Tensor | float = 0.0) -> Tensor:
    """(rows, 64), of unit length. The projection is always the same."""
    seeded = torch.Generator().manual_seed(0)
    projection = torch.randn(rows.shape[1], _SKETCH_WIDTH, generator=seeded).to(rows.device)
    return F.normalize(
        torch.cat([(part.float() - origin) @ projection for part in rows.split(_BLOCK)]), dim=1
    )


def repeats_earlier(sketches: Tensor) -> Tensor:
    """(rows,): whether an earlier row is its twin, or nearly so."""
    return _nearest_cosines(sketches)[0] > _SKETCH_COSINE


def repeats_any(sketches: Tensor, rows: Tensor) -> Tensor:
    """(sketches,): whether one of the rows is its twin, or nearly so."""
    nearest = [linear(sketches, sketch(block)).amax(1) for block in rows.split(_BLOCK)]
    return torch.stack(nearest).amax(0) > _SKETCH_COSINE


def _nearest_cosines(units: Tensor) -> tuple[Tensor, Tensor]:
    """For each unit row, its largest cosine with an earlier row, and with a later one; or 0."""
    if not len(units):
        return units.new_zeros(0), units.new_zeros(0)
    earlier, later = (part.split(_BLOCK) for part in units.new_zeros(2, len(units)))
    blocks = units.split(_BLOCK)
    for i, block in enumerate(blocks):
        for j in range(i + 1):
            cosines = linear(block, blocks[j])
            cosines = cosines.tril_(-1) if i == j else cosines
            earlier[i].clamp_(min=cosines.amax(1))
            later[j].clamp_(min=cosines.amax(0))
    return torch.cat(earlier), torch.cat(later)
