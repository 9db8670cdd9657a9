"""The formula of any `sae_lens.Transcoder`: sparse if we know it, or else the module's own."""

import copy
from dataclasses import dataclass
from typing import Any

import sae_lens
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sae_lens_transcoders.ops.code import Code, DenseCode
from sae_lens_transcoders.ops.select import Threshold, TopK
from sae_lens_transcoders.transcoders.formula import Formula

_STOCK_CLASSES = {
    *(sae_lens.Transcoder, sae_lens.TopKTranscoder, sae_lens.JumpReLUTranscoder),
    *(sae_lens.SkipTranscoder, sae_lens.TopKSkipTranscoder, sae_lens.JumpReLUSkipTranscoder),
}


def formula_of(transcoder: sae_lens.Transcoder, hooks: bool = True) -> Formula:
    """With `hooks`, any hooks on the transcoder's own hook points take part."""
    weights = (transcoder.W_enc.T, transcoder.b_enc, transcoder.W_dec, transcoder.b_dec)
    parts = *weights, getattr(transcoder, "W_skip", None), activation_of(transcoder)
    is_known = is_known_class(transcoder) and not unusual_settings(transcoder)
    if is_known and not (hooks and is_hooked(transcoder)):
        return Formula(*parts)
    return ModuleFormula(*parts, module=transcoder if hooks else without_hooks(transcoder))


def activation_of(transcoder: sae_lens.Transcoder) -> TopK | Threshold:
    if isinstance(transcoder, sae_lens.TopKTranscoder):
        return TopK(transcoder.activation_fn.k, getattr(transcoder, "is_signed", False))
    if isinstance(transcoder, sae_lens.JumpReLUTranscoder):
        return Threshold(transcoder.threshold.detach().clamp_min(0))
    return Threshold()


def is_known_class(transcoder: sae_lens.Transcoder) -> bool:
    """Whether it is one of SAELens's or ours. A subclass may compute anything."""
    return type(transcoder) in _STOCK_CLASSES or type(transcoder).__module__.startswith(__package__)


def unusual_settings(transcoder: sae_lens.Transcoder) -> dict[str, Any]:
    """The settings in its config that add to the formula."""
    usual = {"normalize_activations": "none", "rescale_acts_by_decoder_norm": False}
    found = {key: getattr(transcoder.cfg, key, value) for key, value in usual.items()}
    return {key: value for key, value in found.items() if value != usual[key]}


def is_hooked(transcoder: sae_lens.Transcoder) -> bool:
    return any(
        point._forward_hooks or point._forward_pre_hooks or point._backward_hooks
        for point in transcoder.hook_dict.values()
    )


def without_hooks(transcoder: sae_lens.Transcoder) -> sae_lens.Transcoder:
    """A twin that shares its weights, and whose hook points do nothing."""
    twin = copy.copy(transcoder)
    twin._modules = transcoder._modules | dict.fromkeys(transcoder.hook_dict, nn.Identity())
    twin.hook_dict = {}
    return twin


@dataclass(frozen=True)
class ModuleCode(DenseCode):
    output: Tensor
    """Computed together with the code, so that each hook fires once."""


@dataclass(frozen=True, kw_only=True)
class ModuleFormula(Formula):
    """Calls the module's dense methods, for their hook points or for their unusual formula."""

    module: sae_lens.Transcoder

    def chunks(self, x: Tensor) -> tuple[Tensor, ...]:
        # A hook may index by position, so it gets the activations whole and in their own shape.
        return (x.to(self.W_dec),) if is_hooked(self.module) else super().chunks(x)

    def encode(self, x: Tensor) -> Code:
        output, activations = self.module.forward_with_activations(x)
        return ModuleCode(activations.flatten(0, -2), output.flatten(0, -2))

    def decode(self, code: Code, x: Tensor) -> Tensor:
        assert isinstance(code, ModuleCode)
        return code.output

    def activations(self, x: Tensor, features: Tensor) -> Tensor:
        return torch.cat([self.module.encode(part)[:, features] for part in self.chunks(x)])

    def decoder_rows(self, features: Tensor | slice) -> Tensor:
        is_rescaled = getattr(self.module.cfg, "rescale_acts_by_decoder_norm", False)
        return F.normalize(self.W_dec[features], dim=-1) if is_rescaled else self.W_dec[features]
