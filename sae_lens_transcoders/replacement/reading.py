"""Read the features of prompts."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from sae_lens import Transcoder
from torch import Tensor, nn

from sae_lens_transcoders.data.prompts import Prompts, tokenize
from sae_lens_transcoders.models.adapter import CallInputs
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.replacement.positions import PositionRule, Positions
from sae_lens_transcoders.transcoders.sets import Transcoders


class Features(NamedTuple):
    """One layer's feature activations at the tokens that were read."""

    code: Tensor
    """Sparse COO, (tokens, d_sae); the tokens are in the order of `mask.nonzero()`."""
    mask: Tensor
    """(batch, position): which tokens those are."""
    layer: int

    def of(self, features: Iterable[int]) -> Tensor:
        """Dense, (tokens, len(features))."""
        numbers = torch.tensor(list(features), dtype=torch.long, device=self.code.device)
        return self.code.index_select(1, numbers).to_dense()


@torch.no_grad()
def read_features(
    model: nn.Module,
    transcoder: Transcoders,
    tokens: Prompts,
    positions: Positions = "all",
    attention_mask: Tensor | None = None,
) -> Any:
    """Run prompts as far as needed. Gives `Features`, or for a set a dict of them by layer.

    Hooks that are in place count, on the model and on the transcoder alike.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`, or a set.
        tokens: Token ids (batch, position), a text, a conversation, or a list of any of these.
        positions: As for `steer`, but "all" leaves out padding.
        attention_mask: (batch, position), which token ids need if they are padded on the left.
    """
    replacement = ReplacementModel(model, transcoder)
    adapter, layers = replacement.adapter, replacement.transcoders.layers
    is_all = isinstance(positions, str) and positions == "all"
    rule = PositionRule(adapter, slice(None) if is_all else positions)
    replacement.transcoders.require_some()
    ids, mask = tokenize(tokens, adapter, replacement.transcoders.template_date, attention_mask)
    chosen, found = rule.mask(CallInputs(ids, mask), ids.shape), {}

    def read(reading: Reading) -> None:
        layer = reading.state.layer
        found[layer] = Features(reading.state.sparse_code(chosen), chosen, layer)

    with adapter.exclusive_eval(), replacement.reading(layers, read):
        adapter.logits(ids, mask)
    return found[layers[0]] if isinstance(transcoder, Transcoder) else found
