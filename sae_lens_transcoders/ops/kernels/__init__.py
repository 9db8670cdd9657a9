"""Triton kernels. Each has a twin in torch, which serves wherever Triton cannot run."""

from sae_lens_transcoders.ops.kernels.sparse import adam, sample, times
from sae_lens_transcoders.ops.kernels.top_k import suits_top_k, top_k

__all__ = ["adam", "sample", "suits_top_k", "times", "top_k"]
