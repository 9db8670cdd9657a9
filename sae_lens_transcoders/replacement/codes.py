"""Read single features and sparse codes from any transcoder."""

import operator
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.select import Threshold
from sae_lens_transcoders.transcoders.classes import activation_of, chunks, code_of


def activations_of(transcoder: Transcoder, x: Tensor, features: Tensor) -> Tensor:
    """(tokens, len(features)) for x (tokens, d_in). Only TopK has to look at the other features."""
    x, activation = x.to(transcoder.device, transcoder.dtype), activation_of(transcoder)
    if isinstance(activation, Threshold):
        z = x @ transcoder.W_enc[:, features] + transcoder.b_enc[features]
        floor = activation.floor
        return z * Threshold(floor[features] if isinstance(floor, Tensor) else floor).keeps(z)
    return torch.cat([code.of(features) for code in codes(transcoder, x)])


def codes(transcoder: Transcoder, x: Tensor) -> Iterator[Code]:
    """The code of x (tokens, d_in), a bounded number of tokens at a time."""
    return (code_of(transcoder, part, activation_of(transcoder)) for part in chunks(transcoder, x))


def sparse_code(transcoder: Transcoder, x: Tensor) -> Tensor:
    """The code of x (tokens, d_in) as one coalesced sparse COO tensor (tokens, d_sae)."""
    return torch.cat([code.to_sparse() for code in codes(transcoder, x)]).coalesce()


def decoder_rows(transcoder: Transcoder, features: Tensor | slice) -> Tensor:
    """(features, d_out): what each feature writes for an activation of one."""
    rows = transcoder.W_dec[features]
    is_rescaled = getattr(transcoder.cfg, "rescale_acts_by_decoder_norm", False)
    return F.normalize(rows, dim=-1) if is_rescaled else rows


def checked_features(transcoder: Transcoder, features: Iterable[int] | int) -> Tensor:
    """Feature numbers as a tensor on the transcoder's device."""
    if hasattr(features, "tolist"):
        if (array := torch.as_tensor(features)).dtype == torch.bool:
            raise ValueError("Give feature numbers, not a mask.")
        features = array.tolist()
    numbers = [
        operator.index(f) for f in (features if isinstance(features, Iterable) else [features])
    ]
    if outside := [number for number in numbers if not 0 <= number < transcoder.cfg.d_sae]:
        raise ValueError(f"The features are 0 to {transcoder.cfg.d_sae - 1}, not {outside[0]}.")
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"A feature is named twice in {numbers}.")
    return torch.tensor(numbers, dtype=torch.long, device=transcoder.device)
