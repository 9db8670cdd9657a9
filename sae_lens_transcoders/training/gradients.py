"""One layer's backward pass, which leaves the large weights' gradients as two factors.

Autograd sees only what is as small as the code: it leads from the entries that multiply the
decoders, and from any penalty, back to the pre-activations, thresholds and gains.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sae_lens_transcoders.ops.adam import FactoredGradient, Gradient
from sae_lens_transcoders.ops.code import Code
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.training.module import Encoded, TrainingTranscoder
from sae_lens_transcoders.training.sparsity import PenalisedSparsity


def gradients_of(
    module: TrainingTranscoder, encoded: Encoded, errors: Tensor, step: int
) -> tuple[dict[Tensor, Gradient], Tensor | None]:
    """Each weight's gradient, and this rank's part of any penalty, as means over tokens.

    `errors` (tokens, layers, d) are of its own layer and of later ones, in units of their spreads.
    """
    u, candidates, code, written = encoded
    own_and_later = errors.tensor_split([1], dim=1)[: len(written)]
    grad_writes = [
        (error * (2 / len(u))).reshape(-1, W.shape[1])
        for error, W in zip(own_and_later, module.decoders, strict=True)
    ]
    decodings = list(zip(module.decoders, written, grad_writes, strict=True))
    outputs = [entries.values for entries in written]
    with torch.no_grad():
        grad_outputs = [entries.slopes(grad, W) for W, entries, grad in decodings]
    row_norms, penalty = dict[Tensor, Tensor](), None
    if isinstance(module.sparsity, PenalisedSparsity):
        row_norms = {W: W.detach().norm(dim=1).requires_grad_() for W in module.decoders}
        lengths = module.write_lengths(list(row_norms.values())) / module.y_spread
        penalty = module.sparsity.penalty(code, lengths, step) / len(u)
        outputs.append(penalty)
        grad_outputs.append(torch.ones_like(penalty))

    gains = [] if module.later is None or module.later.gains is None else [module.later.gains]
    small_weights: list[Tensor] = [*gains, *module.sparsity.parameters()]
    inputs = [candidates.values, *small_weights, *row_norms.values()]
    grads = dict(zip(inputs, torch.autograd.grad(outputs, inputs, grad_outputs), strict=True))
    with torch.no_grad():
        grad_z = replace(candidates, values=grads[candidates.values] * (candidates.values != 0))
        gradients = _encoder_and_bias_gradients(module, u, grad_z, grad_writes[0])
        decays = {W: grads[norms] / norms.clamp_min(1e-30) for W, norms in row_norms.items()}
    for W, entries, grad in decodings:
        gradients[W] = FactoredGradient(entries, grad, decays.get(W))
    return gradients | {weight: grads[weight] for weight in small_weights}, penalty


def _encoder_and_bias_gradients(
    module: TrainingTranscoder, u: Tensor, grad_z: Code, grad_write: Tensor
) -> dict[Tensor, Gradient]:
    """The skip connection's too."""
    gradients: dict[Tensor, Gradient] = {
        module.W_enc: FactoredGradient(grad_z, u),
        module.b_enc: grad_z.feature_sums(grad_z.values),
        module.b_dec: grad_write.sum(0) / module.y_spread,
    }
    if module.W_skip is not None:
        product = linear(grad_write.T.to(module.product_dtype), u.T.to(module.product_dtype))
        gradients[module.W_skip] = product.float() / module.y_spread
    return gradients
