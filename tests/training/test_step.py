"""The step's loss and every gradient, against autograd on the dense formula in float64."""

import pytest
import torch
from sae_lens import LanguageModelSAETrainingRunner

from sae_lens_transcoders.ops import select
from sae_lens_transcoders.training import jump_relu
from sae_lens_transcoders.training.step import train_step

from support.common import DEVICES
from support.runs import ARCHITECTURES, watch_updates

LINKS = {
    "one layer": {"layers": [1]},
    "cross-layer": {"layers": [0, 1, 3], "cross_layer": True},
    "tied": {"layers": [0, 1, 3], "cross_layer": True, "tied_decoders": True},
}


def dense_activations(name, z, weights):
    if name == "jumprelu":
        return z * (z > weights["sparsity.log_threshold"].exp())
    if name in ("topk", "signed"):
        z = z * (z >= z.topk(8).values[:, -1:])
    elif name == "batchtopk":
        z = z * (z >= z.flatten().topk(8 * len(z)).values[-1])
    return z if name == "signed" else z.relu()


def decoder_of(weights):
    """(features, layers, d)"""
    own = weights["W_dec"][:, None]
    later = (
        weights["later.W_dec"].unflatten(1, (-1, 32)) if "later.W_dec" in weights else own[:, :0]
    )
    gains = weights["later.gains"][:, :, None] if "later.gains" in weights else 1
    return torch.cat([own, gains * later], dim=1)


def straight_through(z, at_acts, threshold):
    """The gradient at the log thresholds, with the price that makes its sum zero."""
    is_near = (z / threshold - 1).abs() < jump_relu.HALF_WINDOW
    worth = -threshold * at_acts
    surplus = (worth - worth[is_near].mean()) * is_near / (2 * jump_relu.HALF_WINDOW)
    return surplus.sum(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("name", [*ARCHITECTURES, "dense l1", "dense jumprelu"])
def test_the_step_has_the_gradients_of_the_dense_formula(
    name, link, device, settings_for, monkeypatch
):
    if name.startswith("dense"):
        monkeypatch.setattr(select.Threshold, "select", lambda *_: None)
    config, options, _ = ARCHITECTURES[name := name.removeprefix("dense ")]
    sae = config(d_sae=4096, skip_connection=True, calibration_tokens=256, **options, **LINKS[link])
    runner = LanguageModelSAETrainingRunner(settings_for(sae, device=device))
    runner.calibrate()
    trainers, ((_, xs, ys),) = list(runner.trainers.values()), runner.store.next_batch()
    twins, layers, penalties = [], [], []
    for module, x in zip((trainer.module for trainer in trainers), xs, strict=True):
        module.b_enc.data += 1e-5  # calibration leaves one pre-activation right at ReLU's kink
        for weight in module.later.parameters() if module.later else ():
            weight.data.normal_(std=0.3 * module.W_dec.std().item() if weight.shape[1] > 3 else 1)
        twins.append(
            twin := {n: w.detach().double().requires_grad_() for n, w in module.named_parameters()}
        )
        u = module.standardise(x).double()
        z = u @ twin["W_enc"].T + twin["b_enc"]
        (acts := dense_activations(name, z, twin)).retain_grad()
        layers.append((u, z, acts, decoder_of(twin) / module.y_spread))
        strength = acts * layers[-1][-1].flatten(1).norm(dim=1)
        strength = {"l1": strength, "tanh": (8 * strength).tanh() / 8}.get(name, 0 * strength)
        penalties.append(0.1 * strength.sum(1).mean())
    losses = []
    for into, (twin, y) in enumerate(zip(twins, ys, strict=True)):
        writes = sum(acts @ W[:, into - n] for n, (*_, acts, W) in enumerate(layers[: into + 1]))
        rest = twin["b_dec"] + layers[into][0] @ twin["W_skip"].T - y
        error = writes + rest / trainers[into].module.y_spread
        losses.append(error.square().sum(1).mean() + penalties[into])
    sum(losses).backward()
    for twin, (_, z, acts, _) in zip(twins, layers, strict=True) if name == "jumprelu" else ():
        threshold = twin["sparsity.log_threshold"]
        threshold.grad = straight_through(z.detach(), acts.grad, threshold.detach().exp())

    updates = [watch_updates(trainer) for trainer in trainers]
    train_step(trainers, xs, ys)
    for trainer, twin, loss, (gradients,) in zip(trainers, twins, losses, updates, strict=True):
        assert trainer.metrics()["losses/overall_loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert gradients.keys() == twin.keys()
        for key, gradient in gradients.items():
            assert (gradient - twin[key].grad).norm() < 1e-3 * twin[key].grad.norm(), key
