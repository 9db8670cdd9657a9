"""A short hash of a model's weights that does not depend on their dtype or on the model's class.

It samples the embedding and every weight of the first blocks, on an even grid. A fingerprint is
"VALUES-SIGNS-SIZE". The first part hashes the samples rounded to bf16, so float32 and bf16 agree
on it. A float32 checkpoint that went through float16 has been rounded twice, and no longer does.
But it has kept every sign, and nearly every size, and is compared by the other two parts.

Saved files hold fingerprints, so any change here would make them refuse their own models.
"""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from typing import Any

import torch
from accelerate.utils import align_module_device
from sae_lens import SAE
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sae_lens_transcoders.models.adapter import ModelAdapter

_OUTPUTS, _INPUTS = 16, 256
"""The grid's size in a matrix."""
_FUSED = {"c_attn": 3, "attn.qkv": 3, "input_linear": 2}
"""GPT-2's and Granite 4's modules that hold several matrices. Each matrix is sampled by itself."""
_BRIDGES_COPY = re.compile(r"\.(q|k|v|in)\._original_component$|^_original_component\.mlp\.gate\.")
"""A bridge's copy of one such matrix. In other families, the module is sampled whole instead."""
_LENS_WEIGHT = re.compile(r"(attn|mlp|ln\d|attn\.[qk]_norm)\._?([Wwb](_\w+)?)")

Samples = list[list[Tensor]]
"""Of the embedding, and then of each block."""


def fingerprint(model: ModelAdapter, n_layers: int) -> str:
    """Of the embedding and the first `n_layers` blocks. It may lack its first part in float16."""
    samples = _samples(model, n_layers)
    is_rounded = samples[0][0].dtype == torch.float16 and _is_rounded_to_float16(samples)
    values = "" if is_rounded else _digest(model, samples, _value_bits)
    return f"{values}-{_digest(model, samples, torch.signbit)}-{_size(samples):.2f}"


def has_fingerprint(model: ModelAdapter, n_layers: int, expected: str) -> bool:
    samples, (values, signs, size) = _samples(model, n_layers), expected.split("-", 2)
    if values == _digest(model, samples, _value_bits):
        return True
    if values and not _is_rounded_to_float16(samples):
        return False
    return (
        signs == _digest(model, samples, torch.signbit) and abs(float(size) - _size(samples)) < 0.03
    )


def _size(samples: Samples) -> float:
    """The sum of the logarithms of each weight's mean magnitude."""
    means = ({float(one.bfloat16().double().abs().mean()) for one in part} for part in samples)
    return sum(math.log(mean) for part in means for mean in sorted(part) if mean > 0)


def _value_bits(sample: Tensor) -> Tensor:
    # Above its smallest normal number, float16 holds a bf16 value exactly.
    rounded = sample.bfloat16()
    return rounded.where(rounded.abs() > torch.finfo(torch.float16).tiny, 0).view(torch.int16)


def _is_rounded_to_float16(samples: Samples) -> bool:
    values = torch.cat([sample.float().flatten() for part in samples for sample in part])
    return torch.equal(values, values.half().float()) and not torch.equal(
        values, values.bfloat16().float()
    )


def _digest(model: ModelAdapter, samples: Samples, bits: Callable[[Tensor], Tensor]) -> str:
    def as_bytes(part: list[Tensor]) -> bytes:
        # As a set, since the model classes order a block's weights differently, and a bridge has
        # copies. Without zeros, which TransformerLens gives to a model that has no biases.
        found = {bits(values).numpy().tobytes() for one in part if (values := one.float()).any()}
        return b"".join(sorted(found))

    parts = (model.cached((bits, i), partial(as_bytes, part)) for i, part in enumerate(samples))
    return sha256(b"".join(parts)).hexdigest()[:12]


@torch.no_grad()
def _samples(model: ModelAdapter, n_layers: int) -> Samples:
    """Cached, since each transcoder of a set needs the blocks below it."""

    def of(part: Any) -> list[Tensor]:
        if model.hugging_face is not None:
            return list(_of(part, splits=model.family in ("gpt2", "granitemoehybrid")))
        return (
            [_grid(model.model.W_E)]
            if part is model.embedding
            else list(_of_lens_block(part, model.family))
        )

    parts = model.embedding, *list(model.block_modules)[:n_layers]
    return [model.cached(part, partial(of, part)) for part in parts]


def _of(part: nn.Module, splits: bool) -> Iterator[Tensor]:
    for name, module in part.named_modules():
        is_own = not isinstance(module, SAE) and (splits or not _BRIDGES_COPY.search(name))
        if module._parameters and is_own:
            n_fused = next((n for fused, n in _FUSED.items() if splits and fused in name), 1)
            with align_module_device(module):  # fetches a weight that is offloaded
                weights: list[Tensor] = list(module.parameters(recurse=False))
                weights = [w.t() for w in weights] if isinstance(module, Conv1D) else weights
                grids = [_grid(one) for weight in weights for one in weight.chunk(n_fused)]
            yield from grids


def _of_lens_block(block: Any, family: str | None) -> Iterator[Tensor]:
    """A HookedTransformer's matrices are (..., inputs, outputs), with any heads in front."""
    for name, weight in block.named_parameters():
        if not (match := _LENS_WEIGHT.fullmatch(name)):
            continue
        if match[2][2:] in ("Q", "K", "V") and family == "gpt_neox":  # one matrix, head by head
            fused = torch.cat([getattr(block.attn, f"{match[2][0]}_{part}") for part in "QKV"], -1)
            yield _grid(fused.mT.flatten(0, 1) if fused.ndim == 3 else fused.flatten())
        elif match[2] in ("W_Q", "W_K", "W_V"):
            yield _grid(weight.mT.flatten(0, 1))
        else:
            yield _grid(weight.flatten(0, -2).T if match[2].startswith("W") else weight.flatten())


def _grid(weight: Tensor) -> Tensor:
    """Of a matrix (outputs, inputs), or of a vector."""
    rows = torch.atleast_2d(weight)
    return (
        rows[:: max(1, len(rows) // _OUTPUTS), :: max(1, rows.shape[1] // _INPUTS)].detach().cpu()
    )
