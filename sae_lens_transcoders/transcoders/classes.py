"""Inference classes, and the sparse forward pass that serves any transcoder whose formula we know.

Our classes are SAELens's with a sparse `forward` and with each feature's encoder weights side by
side in memory, as in the release's files: `W_enc` is the usual (d_in, d_sae), as a transposed view.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import sae_lens
import torch
from torch import Tensor, nn

from sae_lens_transcoders.files import staged
from sae_lens_transcoders.ops.code import Code, DenseCode, encode
from sae_lens_transcoders.ops.select import Threshold, TopK, concatenated, tokens_per_chunk


class _SparseConfig(sae_lens.TranscoderConfig):
    saved_as: ClassVar[str]
    """The architecture in a saved config: SAELens's own name, where it has the formula."""

    @classmethod
    def architecture(cls) -> str:
        return f"sparse_{cls.saved_as}"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"architecture": self.saved_as}


class _Sparse(sae_lens.Transcoder):
    def forward(self, x: Tensor) -> Tensor:
        """(..., d_in) to (..., d_out)."""
        return predict(self, x) if _can_be_sparse(self) else super().forward(x)

    def process_state_dict_for_saving(self, state_dict: dict[str, Any]) -> None:
        state_dict["W_enc"] = state_dict["W_enc"].contiguous()

    def process_state_dict_for_loading(self, state_dict: dict[str, Any]) -> None:
        # SAELens copies whatever is not contiguous, so our loader hands W_enc over as rows.
        if "W_enc_rows" in state_dict:
            self._W_enc_rows = state_dict.pop("W_enc_rows")
            state_dict["W_enc"] = torch.empty_like(self.W_enc, device="meta")

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if (rows := self.__dict__.pop("_W_enc_rows", None)) is not None:
            state_dict = {**state_dict, "W_enc": rows.T}
        return super().load_state_dict(state_dict, strict, assign)

    def save_model(self, path: str | Path) -> tuple[Path, Path]:
        with staged(Path(path), overwrite=True) as folder:
            weights, config = super().save_model(folder)
        return Path(path, weights.name), Path(path, config.name)


@dataclass
class SparseReLUTranscoderConfig(_SparseConfig):
    saved_as = "transcoder"


class SparseReLUTranscoder(_Sparse):
    """a = ReLU(z)."""


@dataclass
class SparseTopKTranscoderConfig(_SparseConfig, sae_lens.TopKTranscoderConfig):
    saved_as = "topk_transcoder"


class SparseTopKTranscoder(_Sparse, sae_lens.TopKTranscoder):
    """a = the k largest of ReLU(z)."""


@dataclass
class SignedTopKTranscoderConfig(sae_lens.TopKTranscoderConfig):
    @classmethod
    def architecture(cls) -> str:
        return "signed_topk_transcoder"


class SignedTopKTranscoder(_Sparse, sae_lens.TopKTranscoder):
    """a = the k largest of z, negative values kept. SAELens has no such class."""

    def get_activation_fn(self) -> Callable[[Tensor], Tensor]:
        return _KeepLargest(self.cfg.k)


@dataclass
class SignedTopKSkipTranscoderConfig(SignedTopKTranscoderConfig):
    @classmethod
    def architecture(cls) -> str:
        return "signed_topk_skip_transcoder"


class SignedTopKSkipTranscoder(SignedTopKTranscoder, sae_lens.SkipTranscoder):
    """The same, with x W_skip^T added to the output."""


class _KeepLargest(nn.Module):
    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def forward(self, z: Tensor) -> Tensor:
        values, indices = z.topk(self.k, sorted=False)
        return torch.zeros_like(z).scatter(-1, indices, values)


CLASSES: dict[Any, Any] = {
    SparseReLUTranscoder: SparseReLUTranscoderConfig,
    SparseTopKTranscoder: SparseTopKTranscoderConfig,
    SignedTopKTranscoder: SignedTopKTranscoderConfig,
    SignedTopKSkipTranscoder: SignedTopKSkipTranscoderConfig,
}
KNOWN_FORMULAS = {
    sae_lens.Transcoder,
    sae_lens.SkipTranscoder,
    sae_lens.TopKTranscoder,
    sae_lens.TopKSkipTranscoder,
    sae_lens.JumpReLUTranscoder,
    sae_lens.JumpReLUSkipTranscoder,
    *CLASSES,
}


def unusual_settings(transcoder: sae_lens.Transcoder) -> dict[str, Any]:
    """Those in its config that add to the formula."""
    usual = {"normalize_activations": "none", "rescale_acts_by_decoder_norm": False}
    found = {key: getattr(transcoder.cfg, key, value) for key, value in usual.items()}
    return {key: value for key, value in found.items() if value != usual[key]}


def activation_of(transcoder: sae_lens.Transcoder) -> TopK | Threshold | None:
    """The transcoder's activation function, or None if its formula has more to it than we know."""
    if type(transcoder) not in KNOWN_FORMULAS or unusual_settings(transcoder):
        return None
    if isinstance(transcoder, sae_lens.TopKTranscoder):
        signed = isinstance(transcoder, SignedTopKTranscoder)
        return TopK(transcoder.activation_fn.k, signed)
    if isinstance(transcoder, sae_lens.JumpReLUTranscoder):
        return Threshold(transcoder.threshold.detach().clamp_min(0))
    return Threshold()


def is_hooked(transcoder: sae_lens.Transcoder) -> bool:
    """Whether anything listens at the transcoder's own hook points."""
    return any(
        point._forward_hooks or point._forward_pre_hooks or point._backward_hooks
        for point in transcoder.hook_dict.values()
    )


def _can_be_sparse(transcoder: sae_lens.Transcoder) -> bool:
    return activation_of(transcoder) is not None and not is_hooked(transcoder)


def chunks(transcoder: sae_lens.Transcoder, x: Tensor) -> tuple[Tensor, ...]:
    """x (tokens, d_in) where the transcoder is, in parts whose pre-activations fit in memory."""
    x = x.to(transcoder.device, transcoder.dtype)
    return x.split(tokens_per_chunk(transcoder.cfg.d_sae, x.device))


def code_of(
    transcoder: sae_lens.Transcoder, x: Tensor, activation: TopK | Threshold | None
) -> Code:
    if activation is None:
        return DenseCode(transcoder.encode(x))
    return encode(x, transcoder.W_enc.T, transcoder.b_enc, activation)


def run_in_chunks(transcoder: sae_lens.Transcoder, x: Tensor) -> Iterator[tuple[Tensor, Code]]:
    """The output and the code for x (tokens, d_in), a bounded number of tokens at a time."""
    activation = None if is_hooked(transcoder) else activation_of(transcoder)
    for part in chunks(transcoder, x):
        if activation is None:
            output, acts = transcoder.forward_with_activations(part)
            yield output, DenseCode(acts)
            continue
        code = code_of(transcoder, part, activation)
        output = code.decode(transcoder.W_dec) + transcoder.b_dec
        if isinstance(transcoder, sae_lens.SkipTranscoder):
            output = output + part @ transcoder.W_skip.T
        yield output, code


def predict(transcoder: sae_lens.Transcoder, x: Tensor) -> Tensor:
    """`transcoder(x)` for x (..., d_in), sparsely unless a hook wants the dense activations."""
    if not _can_be_sparse(transcoder):
        return transcoder(x.to(transcoder.device))
    outputs = [output for output, _ in run_in_chunks(transcoder, x.reshape(-1, x.shape[-1]))]
    return concatenated(outputs).reshape(*x.shape[:-1], transcoder.cfg.d_out)
