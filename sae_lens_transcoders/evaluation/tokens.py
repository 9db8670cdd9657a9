"""Which of a batch's tokens a figure covers."""

import torch
from torch import Tensor

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.data.chat import ChatTemplate
from sae_lens_transcoders.replacement.model import Reading


class NonSinks(dict[int, Tensor]):
    """By layer, a mask of the counted tokens that are no sink in any layer that writes to it."""

    def __init__(self, counted: Tensor, outlier_factor: float) -> None:
        super().__init__()
        self._counted, self._outlier_factor = counted, outlier_factor

    def add(self, reading: Reading) -> Tensor:
        """Layers must come in their order."""
        mask = reading.without_sinks(self._counted, self._outlier_factor)
        if len(reading.sources) > 1:
            mask = mask & self[reading.sources[-2].layer]
        self[reading.state.layer] = mask
        return mask


def turn_starts(batch: TokenBatch, template: ChatTemplate) -> Tensor:
    """(batch, position): the tokens after which the assistant starts a turn."""
    starts = torch.zeros_like(batch.counted)
    for number, row in enumerate(batch.rows):
        places = template.turn_starts([*row.prefix, *row.tokens]) if row.is_conversation else []
        starts[number, [at - len(row.prefix) for at in places if at >= len(row.prefix)]] = True
    return starts
