"""Whole runs of cross-layer transcoders."""

import itertools
import json

import pytest
import torch
from sae_lens import LanguageModelSAETrainingRunner, LoggingConfig

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.ops.code import DenseCode
from sae_lens_transcoders.ops.ranks import ALONE
from sae_lens_transcoders.training.jump_relu import JumpReLUSparsity
from sae_lens_transcoders.training.step import train_step
from sae_lens_transcoders.training.trainer import Trainer

from support import cross_layer, tiny
from support.common import DEVICES, TOKENS, close, logits_of
from support.runs import ARCHITECTURES, JumpReLU, ReLU, metrics, train, whole_checkpoints
from support.truth import assert_same_weights, python

LAYERS = [0, 2, 3]
LINKED = {"layers": LAYERS, "cross_layer": True}


def spliced(model, transcoders):
    with slt.hooked(model, slt.splice(model, transcoders)):
        return logits_of(model, TOKENS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["topk", "signed", "batchtopk", "jumprelu", "tanh"])
def test_it_is_saved_as_it_was_trained_and_resumes_exactly(name, tied, device, settings_for, llama):
    config, options, _ = ARCHITECTURES[name]
    sae = config(d_sae=128, skip_connection=tied, tied_decoders=tied, **options, **LINKED)
    options = {"device": device, "dead_feature_window": 2}
    runner = LanguageModelSAETrainingRunner(settings_for(sae, n_checkpoints=1, **options))
    trained, saved = runner.run(), slt.load_transcoders("output", device)
    assert saved.writes_to(0) == LAYERS and saved.at(0).later_rows(slice(None), 1).any()
    if tied:
        learned = runner.trainers[0].module.later.gains[:, 1]
        assert (learned - 0.5).abs().mean() > 0.02
    assert name != "jumprelu" or saved.at(0).threshold.log().std() > 0.02
    ((_, xs, _),), totals = runner.store.next_batch(), dict.fromkeys(LAYERS, 0)
    modules = {layer: trainer.module.eval() for layer, trainer in runner.trainers.items()}
    for (layer, module), x in zip(modules.items(), xs, strict=True):
        encoded, code = module.encode(x), saved.encode(layer, x.to(device))
        for into, write in zip(
            saved.writes_to(layer),
            torch.cat(module.feature_writes(encoded), 1).unbind(1),
            strict=True,
        ):
            own = module.formula().bias_and_skip(encoded.u) * (into == layer)
            totals[into] += (
                write * modules[into].y_spread + own - saved.decode(layer, code, x.to(device), into)
            )
    assert all(total.abs().max() < 1e-4 for total in totals.values())

    again = settings_for(
        sae, resume_from_checkpoint=str(whole_checkpoints()[0]), output_path=None, **options
    )
    for key, resumed in train(again).items() if device == "cpu" else ():
        assert_same_weights(resumed, trained[key])


def test_later_decoders_lower_the_error_of_later_layers(settings_for, llama, files):
    errors = []
    for linked in (False, True):
        sae = {"layers": [0, 1, 2, 3], "cross_layer": linked, "d_sae": 32, "k": 2}
        trained = train(settings_for(sae, training_tokens=40_000, output_path=None))
        errors.append(
            1 - slt.evaluate(llama, trained, files["held_out"], losses=False)[3].variance_explained
        )
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize("tied", [False, True])
def test_it_starts_from_a_per_layer_set_and_then_from_itself(tied, settings_for, llama):
    per_layer = train(settings_for({"layers": LAYERS}, output_path="per-layer"))
    sae, frozen = LINKED | {"tied_decoders": tied, "d_sae": 0}, {"lr": 1e-12, "output_path": None}
    start = train(settings_for(sae, from_pretrained_path="per-layer", **frozen))
    close(spliced(llama, start), spliced(llama, per_layer))
    extended = train(settings_for(sae, lr=3e-3), override_sae=per_layer)
    assert (spliced(llama, extended) - spliced(llama, per_layer)).abs().max() > 0.01
    for untie in ({}, {"tied_decoders": False}):
        again = train(
            settings_for({"layers": LAYERS} | untie, from_pretrained_path="output", **frozen)
        )
        close(spliced(llama, again), spliced(llama, extended))
        assert (again["blocks.0.mlp"].decoder_gains is not None) == (tied and not untie)
    for changes, complaint in [
        ({"layers": [0, 2]}, r"all of its \[0, 2, 3\]"),
        ({"layers": LAYERS, "cross_layer": False}, "cannot drop the later decoders"),
        *[({"layers": LAYERS, "tied_decoders": True}, "cannot tie")] * (not tied),
    ]:
        with pytest.raises(ValueError, match=complaint):
            train(settings_for(changes, from_pretrained_path="output", **frozen))


def test_a_published_one_is_fine_tuned_at_its_own_site(settings_for, model_folder):
    folder = cross_layer.save_for_circuit_tracer("theirs", ("hook_resid_mid", "hook_mlp_out"))
    model, options = (
        slt.load_model(model_folder("gemma2"), "cpu"),
        {"model_name": model_folder("gemma2")},
    )
    sizes = {"train_batch_size_tokens": 16, "training_tokens": 16, "context_size": 9}
    options |= sizes | {"from_pretrained_path": str(folder), "activations_mixing_fraction": 0}
    train(settings_for(JumpReLU(layers=[0, 1, 2, 3]), lr=1e-12, **options), override_dataset=TOKENS)
    for layer, result in slt.evaluate(model, slt.load_transcoders(folder), TOKENS).items():
        own = metrics(f"output/blocks.{layer}.mlp")["last_step"]
        wanted = [result.variance_explained, result.l0]
        assert [own["explained_variance"], own["l0"]] == pytest.approx(wanted, rel=5e-3)
    assert slt.load_transcoder("output", layer=1).cfg.metadata.hook_name.endswith("hook_resid_mid")


def test_after_an_error_in_mid_step_no_layer_learns_twice(settings_for, monkeypatch):
    learn, calls, steps = Trainer.learn, itertools.count(), []

    def learn_or_fail(trainer, *args):
        if next(calls) == 10:
            raise torch.OutOfMemoryError
        steps.append(trainer.n_steps)
        learn(trainer, *args)

    monkeypatch.setattr(Trainer, "learn", learn_or_fail)
    with pytest.raises(torch.OutOfMemoryError):
        train(settings_for(LINKED))
    train(settings_for(LINKED, resume_from_checkpoint="checkpoints"))
    assert steps == [step for step in range(20) for _ in LAYERS]


def test_all_layers_drop_the_same_tokens_and_are_evaluated_together(settings_for, files):
    sae = LINKED | {"outlier_factor": 1.7, "eval_dataset_paths": [files["held_out"]]}
    logger = LoggingConfig(wandb_log_frequency=5, eval_every_n_wandb_logs=2)
    train(settings_for(sae, logger=logger, n_eval_batches=1))
    found = [metrics(f"output/blocks.{layer}.mlp") for layer in LAYERS]
    assert len({own["tokens_left_out"]["outlier"] for own in found} - {0}) == 1
    assert len({own["evaluations"][0]["together/kl_spliced"] for own in found} - {None}) == 1


def test_from_both_command_lines(model_folder, files, capsys):
    flags = ["--model_name", model_folder(), "--dataset_path", files["prose"], "--layers", "1", "2"]
    flags += ["--cross_layer", "--d_sae", "64", "--training_tokens", "512", "--context_size", "32"]
    flags += ["--train_batch_size_tokens", "256", "--log_to_wandb", "False"]
    flags += ["--architecture", "jumprelu_transcoder", "--target_l0", "8", "--device", "cpu"]
    assert main(["train", *flags, "--output_path", "ours"]) == 0
    python("-m", "sae_lens.llm_sae_training_runner", *flags, "--output_path", "theirs")
    for ours, theirs in zip(*map(slt.load_transcoders, ("ours", "theirs")), strict=True):
        assert_same_weights(ours, theirs)
    assert ours.cfg.architecture() == "cross_layer_jumprelu_transcoder"
    flags += ["--layers", "0", "1", "2", "3"]
    for tied, n_decoders in (([], 10), (["--tied_decoders"], 7)):
        capsys.readouterr()
        assert main(["train", *flags, *tied, "--dry_run", "--json"]) == 0
        need = json.loads(capsys.readouterr().out)[0]["parts"]["weights and Adam"]
        d = tiny.D_MODEL
        assert need == pytest.approx(12 * 64 * d * (4 + n_decoders) + 16 * d * d, rel=0.04)


@pytest.mark.parametrize(
    ("sae", "complaint"),
    [
        ({"cross_layer": True}, "at least two `layers`"),
        ({"layers": LAYERS, "tied_decoders": True}, "needs cross_layer"),
    ],
)
def test_settings_that_make_no_sense(sae, complaint, settings_for):
    with pytest.raises(ValueError, match=complaint):
        train(settings_for(sae))


def test_a_revived_feature_starts_afresh_in_every_layer(settings_for):
    sae = JumpReLU(d_sae=64, target_l0=4, tied_decoders=True, **LINKED)
    runner = LanguageModelSAETrainingRunner(settings_for(sae, dead_feature_window=1))
    runner.calibrate()
    module = runner.trainers[0].module
    for weight in (module.sparsity.log_threshold, *module.later.parameters()):
        weight.data[5] = 20
    train_step(list(runner.trainers.values()), *next(runner.store.next_batch())[1:])
    assert not module.later.W_dec[5].any() and module.later.gains[5].tolist() == [1, 0.5]
    thresholds = module.sparsity.log_threshold
    assert thresholds[5].item() == pytest.approx(thresholds.median().item(), abs=0.05)


@pytest.mark.parametrize(("mean", "target"), [(0, 32), (4, 32), (2, 4)])
def test_jump_relu_holds_its_target_however_steep_the_tail(mean, target):
    sparsity, seen = JumpReLUSparsity(target, 16_384, ALONE), []
    with torch.no_grad():
        sparsity.start_at(torch.tensor(mean + 3.0), 1.0)
        for step in range(30):
            code = sparsity.activate(DenseCode(mean + torch.randn(64, 16_384)))
            seen.append(code.firing_counts().sum() / 64)
            sparsity.observe(code, seen[-1], step)
    assert torch.stack(seen[-6:]).tolist() == pytest.approx([target] * 6, rel=0.25)


def test_a_large_target_is_met_and_a_missed_one_is_reported(settings_for, caplog):
    train(settings_for(JumpReLU(d_sae=128, target_l0=100), training_tokens=30_000))
    assert metrics()["last_step"]["l0"] == pytest.approx(100, rel=0.1) and not caplog.text
    train(settings_for(ReLU(d_sae=128, target_l0=120), output_path=None))
    assert "not its target 120" in caplog.text


def test_layers_of_two_runs_do_not_mix(settings_for, llama):
    one, other = (
        train(settings_for(LINKED, seed=n, training_tokens=256, output_path=None)) for n in (0, 1)
    )
    with pytest.raises(ValueError, match="layer 2 is from another"):
        slt.splice(llama, mixed := one | {"blocks.2.mlp": other["blocks.2.mlp"]})
    with pytest.raises(ValueError, match="layer 2 is from another"):
        train(settings_for(LINKED), override_sae=mixed)


def test_a_per_layer_checkpoint_is_not_resumed_across_layers(settings_for):
    train(settings_for({"layers": LAYERS}, n_checkpoints=1, output_path=None))
    with pytest.raises(ValueError, match="cross_layer was False, now True"):
        train(settings_for(LINKED, resume_from_checkpoint="checkpoints"))
