"""Hooks that put transcoders in the place of MLPs."""

from functools import partial

import torch
from torch import Tensor, nn

from sae_lens_transcoders.models.points import Hook
from sae_lens_transcoders.replacement.forward_pass import ForwardPass
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders


def splice(model: nn.Module, transcoder: Transcoders, error_term: bool = False) -> list[Hook]:
    """Hooks that replace MLP outputs with the transcoders', for `run_with_hooks` or `hooked`.

    A transcoder maps x to y, both (batch, position, d_model), at every position.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`, or a set, at any dtype and on any device.
        error_term: Add what the transcoder misses, as a constant. The output is then the model's
            own, bit for bit, while gradients and edits to the features go through the transcoder.
    """
    replacement = ReplacementModel(model, transcoder)
    replacement.transcoders.require_some()
    return replacement.hooks(
        (layer, partial(_replace, replacement, layer, error_term))
        for layer in replacement.transcoders.layers
    )


def _replace(
    replacement: ReplacementModel,
    layer: int,
    error_term: bool,
    forward_pass: ForwardPass,
    y: Tensor,
) -> Tensor | None:
    sources = replacement.sources(forward_pass, layer)
    own, edits = sources[-1], forward_pass.edit_total(layer)
    if own.is_hooked and not own.is_spliced and any(c.edit.factor is not None for c in own.changes):
        raise ValueError(
            "An edit came before the transcoder's hooks could act. Put `splice` first."
        )
    was_spliced, is_hooked = own.is_spliced, any(state.is_hooked for state in sources)
    for state in sources:
        state.is_spliced = True
    if error_term and (was_spliced or not (is_hooked or torch.is_grad_enabled())):
        return None
    output = replacement.reconstruction(sources).view(y.shape).to(y.device)
    if not error_term:
        return (output + edits).to(y.dtype)
    unhooked = output.detach()
    if is_hooked:
        with torch.no_grad():
            twins = [state.without_hooks() for state in sources]
            unhooked = replacement.reconstruction(twins).view(y.shape).to(y.device)
    # y already holds the earlier edits' value, and this gives back their gradient.
    return y.detach() + (output - unhooked + (edits - edits.detach())).to(y.dtype)
