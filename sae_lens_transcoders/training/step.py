"""One training step of the layers that make up a transcoder: one, or several across layers.

Each layer's features write to its own output and to all later ones. The loss is the sum over those
outputs of the fraction of variance unexplained (FVU), so errors are measured in units of each y's
spread. Once they are known, each layer learns from those that it writes to, on its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sae_lens_transcoders.training.module import Encoded, TrainingTranscoder
from sae_lens_transcoders.training.trainer import Trainer


def train_step(trainers: Sequence[Trainer], xs: Sequence[Tensor], ys: Sequence[Tensor]) -> None:
    """Each layer's x and y are (tokens, d), for the same tokens, and the same on all ranks."""
    step = min(trainer.n_steps for trainer in trainers)
    passes = [trainer.module.encode(x) for trainer, x in zip(trainers, xs, strict=True)]
    with torch.no_grad():
        errors = _feature_outputs([trainer.module for trainer in trainers], passes)
        for place, (trainer, y) in enumerate(zip(trainers, ys, strict=True)):
            module = trainer.module
            rest = module.formula().bias_and_skip(passes[place].u) - y.to(errors.device)
            errors[:, place].addcdiv_(rest, module.y_spread)
    for place, (trainer, y) in enumerate(zip(trainers, ys, strict=True)):
        if trainer.n_steps == step:  # after an error in mid-step, the first ones are ahead
            trainer.learn(passes[place], errors[:, place:], y)


def _feature_outputs(modules: Sequence[TrainingTranscoder], passes: Sequence[Encoded]) -> Tensor:
    """(tokens, layers, d): what the features of all layers and all ranks write."""
    own, *later = modules[0].feature_writes(passes[0])
    total = torch.cat([own, *later], dim=1) if later else own
    for place in range(1, len(modules)):
        for first, writes in enumerate(modules[place].feature_writes(passes[place]), start=place):
            total[:, first : first + writes.shape[1]] += writes
    return modules[0].ranks.all_reduce(total, "SUM")
