"""The shape of the steps, and what is held in place between them."""

from types import SimpleNamespace

import pytest
import torch
from sae_lens import LanguageModelSAETrainingRunner

from sae_lens_transcoders.training.schedule import StepShape

from support.runs import ARCHITECTURES, metrics, train


@pytest.mark.parametrize("name", ["topk", "signed", "batchtopk"])
@pytest.mark.parametrize(
    "link", [{}, {"cross_layer": True}, {"cross_layer": True, "tied_decoders": True}]
)
def test_all_features_of_a_new_top_k_transcoder_write_equally_far(name, link, settings_for):
    config, options, _ = ARCHITECTURES[name]
    sae = config(d_sae=64, layers=[0, 1, 2], calibration_tokens=256, **options, **link)
    runner = LanguageModelSAETrainingRunner(settings_for(sae, training_tokens=16 * 256))
    first = runner.run()["blocks.0.mlp"]
    spreads = [trainer.module.y_spread for trainer in runner.trainers.values()]
    rows = [first.W_dec, *(first.later_rows(slice(None), slot) for slot in range(2 * bool(link)))]
    lengths = torch.cat([row / spread for row, spread in zip(rows, spreads, strict=False)], 1).norm(
        dim=1
    )
    assert lengths.max() < 1.001 * lengths.min()


@pytest.mark.parametrize("name", ["topk", "batchtopk"])
def test_a_code_whose_biases_have_fallen_fills_again(name, settings_for):
    config, options, _ = ARCHITECTURES[name]
    runner = LanguageModelSAETrainingRunner(settings_for(config(d_sae=128, **options), lr=1e-9))
    module, calibrate = runner.trainers[1].module, runner.calibrate
    runner.calibrate = lambda: (calibrate(), module.b_enc.data.sub_(2))
    l0s = []
    runner.trainers[1].optimizer.register_step_pre_hook(
        lambda *_: l0s.append(runner.trainers[1].metrics().get("metrics/l0"))
    )
    runner.run()
    assert l0s[1] < 2 and metrics()["last_step"]["l0"] > 5


def test_fine_tuning_leaves_the_lengths_of_the_writes_free(settings_for):
    start = train(settings_for(output_path=None))
    start.W_dec.data[0] *= 3
    tuned = train(settings_for({"d_sae": 0}, lr=1e-9), override_sae=start)
    torch.testing.assert_close(tuned.W_dec, start.W_dec)


@pytest.mark.parametrize(
    ("scheduler", "decay_steps", "anneals"),
    [("Constant", 0, True), ("constant", 100, False), ("cosineannealing", 0, False)],
)
def test_steps_fall_to_zero_unless_the_run_has_its_own_decay(scheduler, decay_steps, anneals):
    cfg = SimpleNamespace(n_steps=128, lr_scheduler_name=scheduler, lr_decay_steps=decay_steps)
    assert StepShape().at(96, cfg) == pytest.approx(0.5 * (0.25 if anneals else 1))
    assert StepShape().at(0, cfg) < 0.1


def test_the_limit_on_steps_holds_in_fine_tuning_and_for_lr_end(settings_for):
    start = train(settings_for(output_path="start"))
    train(settings_for({"d_sae": 0}, lr=1.0, output_path="tuned"), override_sae=start)
    train(settings_for(lr=1e-6, lr_end=1e-2, lr_scheduler_name="cosineannealing"))
    first, *others = (metrics(name)["last_step"] for name in ("start", "tuned", "output"))
    for other in others:
        assert other["explained_variance"] > first["explained_variance"] - 0.15


def test_a_rate_that_is_far_too_high_does_not_wreck_a_run(settings_for):
    fits = []
    for factor in (1, 100):
        train(settings_for(lr=factor * 3e-4, training_tokens=200 * 256, output_path=str(factor)))
        fits.append(metrics(str(factor))["last_step"]["explained_variance"])
    assert fits[0] > 0.3 and fits[1] == pytest.approx(fits[0], abs=0.04) and fits[1] != fits[0]
