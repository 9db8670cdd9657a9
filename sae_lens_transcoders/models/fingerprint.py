"""A short hash of a model's weights that does not depend on their dtype or on the model's class.

It covers a corner of the embedding and of every matrix in the first blocks, which are all that
decides an MLP's x and y. A fingerprint is "VALUES-SIGNS". The first part hashes the weights rounded
to bf16, so float32 and bf16 agree on it. Float16 rounds another way, but keeps every sign: a
float16 model has an empty first part, and is compared by the second.
"""

import re
from collections.abc import Iterable, Iterator
from hashlib import sha256

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sae_lens_transcoders.models.parts import Model, blocks_of, underlying_model

_OUTPUTS, _INPUTS = 8, 512
"""The corner: the first inputs of a matrix's first output units."""
_FUSED = {"c_attn": 3, "input_linear": 2}
"""Modules that hold several matrices, which TransformerLens takes apart."""
_LENS_MATRIX = re.compile(r"(attn|mlp)\._?W_\w+")


@torch.no_grad()
def fingerprint(model: Model, n_layers: int) -> str:
    """Of the embedding and the first `n_layers` blocks."""
    plain = underlying_model(model)
    found = _lens_corners(model, n_layers) if plain is None else _corners(plain, n_layers)
    corners = list(found)
    signs = _digest(corner.signbit() for corner in corners)
    if any(corner.dtype == torch.float16 for corner in corners):
        return f"-{signs}"
    return f"{_digest(corner.bfloat16().view(torch.int16) for corner in corners)}-{signs}"


def fingerprints_match(one: str, other: str) -> bool:
    return one.endswith(other) or other.endswith(one)


def _digest(corners: Iterable[Tensor]) -> str:
    # As a set, since the model classes order their matrices differently, and a bridge has copies.
    return sha256(b"".join(sorted({c.numpy().tobytes() for c in corners}))).hexdigest()[:12]


def _corners(model: PreTrainedModel, n_layers: int) -> Iterator[Tensor]:
    width = min(_INPUTS, model.config.get_text_config().hidden_size)
    for part in (model.get_input_embeddings(), *blocks_of(model)[:n_layers]):
        for name, module in part.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding | Conv1D):
                n_fused = next((n for fused, n in _FUSED.items() if fused in name), 1)
                with align_module_device(module):  # fetches a weight that is offloaded
                    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
                    corners = [matrix[:_OUTPUTS, :width].cpu() for matrix in weight.chunk(n_fused)]
                yield from corners


def _lens_corners(model: Model, n_layers: int) -> Iterator[Tensor]:
    """A HookedTransformer's matrices are (..., inputs, outputs), with any heads in front."""
    width = min(_INPUTS, model.cfg.d_model)
    yield model.W_E[:_OUTPUTS, :width].cpu()
    for block in model.blocks[:n_layers]:
        for name, weight in block.named_parameters():
            if _LENS_MATRIX.fullmatch(name):
                yield weight[..., :_OUTPUTS].flatten(0, -2)[:width].T.cpu()
