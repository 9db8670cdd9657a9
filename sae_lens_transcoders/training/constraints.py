"""What is held in place between the steps of TopK and BatchTopK, where gradients let it drift.

**The length of each feature's write.** A feature can trade its activation against its decoder row
at no cost in loss. With all writes equally long, the largest activations are the largest writes,
which are the ones that a sparse code should keep.

**The level of the encoder's biases.** While steps are large, features write noise, and the quickest
cure is to fire less. So all biases fall, until most of the top k are negative. ReLU zeroes those,
and they get no gradient that could bring them back. Lifting all biases together refills the code,
and does not change which features are the top k.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.training.module import TrainingTranscoder
from sae_lens_transcoders.training.sparsity import bias_lift

RESCALING_INTERVAL = 8
"""Rescaling is a pass over the decoder, and in every step it would be no better."""
LEAST_FILL = 0.7
"""The share of the top k that should be positive."""


@dataclass(frozen=True)
class Constraints:
    write_length: float | None = None
    k: int | None = None

    @classmethod
    @torch.no_grad()
    def of(cls, module: TrainingTranscoder) -> Constraints:
        """Those that suit a newly calibrated layer. A decoder that starts at zero must grow."""
        if not module.sparsity.keeps_largest:
            return cls()
        length = float(module.ranks.all_gather(module.W_dec.norm(dim=1)).mean())
        return cls(length or None, module.sparsity.rectified_k)

    @torch.no_grad()
    def restore(self, module: TrainingTranscoder, code: Code, l0: Tensor, n_done: int) -> None:
        if self.k:
            # Twice what would do for now, since the next step pushes the biases down again.
            module.b_enc.add_(2 * bias_lift(code, l0, LEAST_FILL * self.k, module.ranks))
        if self.write_length and n_done % RESCALING_INTERVAL == 0:
            rescale_writes(module, self.write_length)


def rescale_writes(module: TrainingTranscoder, length: float) -> Tensor:
    """Gives the factors (features,)."""
    lengths = module.write_lengths([W.norm(dim=1) for W in module.decoders])
    factors = torch.where(lengths > 0, length / lengths, 1)
    for W in module.decoders:
        W.mul_(factors[:, None])
    return factors
