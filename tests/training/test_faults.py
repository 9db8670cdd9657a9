"""Checkpoints, resuming, and what a run leaves behind when something goes wrong."""

import itertools
import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from sae_lens import SAE, LanguageModelSAETrainingRunner

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.ops import screening
from sae_lens_transcoders.training import results
from sae_lens_transcoders.training.trainer import Trainer

from support.corpus import prose, write_jsonl
from support.runs import ARCHITECTURES, metrics, train, whole_checkpoints
from support.truth import assert_same_weights, python, random_weights, save_release

# Dies for real once the second checkpoint's weights are on disk, and its state is not.
DIE_IN_A_SAVE = """
import os, signal, sys
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.training import checkpoints
save, calls = checkpoints.save_file, []
def save_or_die(*args):
    if calls:
        os.kill(os.getpid(), signal.SIGKILL)
    calls.append(save(*args))
checkpoints.save_file = save_or_die
main(sys.argv[1:])
"""


@pytest.fixture
def flags(model_folder, files):
    return [
        *("--architecture", "topk_transcoder", "--model_name", model_folder()),
        *("--hook_name", "blocks.1.mlp", "--d_sae", "128", "--k", "4", "--log_to_wandb", "False"),
        *("--dataset_path", files["prose"], "--domain_dataset_path", files["tools"]),
        *("--training_tokens", "150000", "--train_batch_size_tokens", "256"),
        *("--lr_scheduler_name", "cosineannealing", "--dead_feature_window", "3"),
    ]


def assert_resumes_to_the_unbroken_run(flags):
    assert not Path("output").exists()
    for checkpoint in whole_checkpoints():
        assert SAE.load_from_disk(checkpoint)(torch.ones(32)).isfinite().all()
    assert main(["train", *flags, "--resume_from_checkpoint", "checkpoints"]) == 0
    assert main(["train", *flags, "--output_path", "unbroken"]) == 0
    assert_same_weights(SAE.load_from_disk("output"), SAE.load_from_disk("unbroken"))
    assert metrics() == metrics("unbroken")
    assert metrics()["repeats_by_source"]["general"] > 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_real_process_is_stopped_in_mid_run(number, flags):
    command = [sys.executable, "-m", "sae_lens.llm_sae_training_runner", *flags]
    with subprocess.Popen([*command, "--n_checkpoints", "9"], stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 120
        while not whole_checkpoints() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)
        process.send_signal(number)
        message = process.communicate()[1].decode()
    assert process.returncode != 0
    if number != signal.SIGKILL:
        assert f"--resume_from_checkpoint {whole_checkpoints()[-1]}" in message
    assert_resumes_to_the_unbroken_run(flags)


def test_a_real_process_is_killed_in_mid_save(flags):
    rolling = ["--checkpoint_every_minutes", "0.002"]
    done = python("-c", DIE_IN_A_SAVE, "train", *flags, *rolling, check=False)
    assert done.returncode == -signal.SIGKILL
    assert (
        len(whole_checkpoints()) == len(list(Path("checkpoints").glob("*/.partial*/cfg.json"))) == 1
    )
    assert_resumes_to_the_unbroken_run(flags)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_resumes_exactly_on_many_layers(name, settings_for, monkeypatch):
    config, options, _ = ARCHITECTURES[name]
    sae = config(d_sae=256, layers=[0, 2], skip_connection=True, **options)
    unbroken = train(settings_for(sae, n_checkpoints=2, lr_warm_up_steps=9, dead_feature_window=2))
    first = whole_checkpoints()[0]
    assert slt.load_transcoder(first, layer=2).cfg.d_sae == 256

    steps, step = [], Trainer.learn
    monkeypatch.setattr(Trainer, "learn", lambda *args: steps.append(step(*args)))
    again = {"lr_warm_up_steps": 9, "dead_feature_window": 2, "output_path": None}
    resumed = train(settings_for(sae, resume_from_checkpoint=str(first), **again))
    assert len(steps) == 2 * 13
    for key in unbroken:
        assert_same_weights(resumed[key], unbroken[key])


@pytest.mark.gpu
def test_a_gpu_run_resumes_on_either_device(settings_for):
    train(settings_for(device="cuda", act_store_device="cpu", n_checkpoints=1))
    for device in ("cuda", "cpu"):
        train(settings_for(device=device, resume_from_checkpoint="checkpoints", output_path=device))
        loss = metrics(device)["last_step"]["mse_loss"]
        assert loss == pytest.approx(metrics()["last_step"]["mse_loss"], rel=0.03)


def test_a_run_resumes_with_the_model_in_another_dtype(settings_for):
    train(settings_for(n_checkpoints=1))
    loading = {"model_from_pretrained_kwargs": {"dtype": "bfloat16"}}
    train(settings_for(resume_from_checkpoint="checkpoints", output_path="half", **loading))
    loss = metrics("half")["last_step"]["mse_loss"]
    assert loss == pytest.approx(metrics()["last_step"]["mse_loss"], rel=0.05)


@pytest.mark.skipif(not screening.has_8_bit_products(), reason="needs oneDNN on x86")
def test_a_screened_run_resumes_exactly_and_ends_as_an_exact_one(settings_for, monkeypatch):
    def run(name, **changes):
        sae = {"d_sae": 4096, "calibration_tokens": 256}
        transcoder = train(settings_for(sae, output_path=name, **changes))
        return transcoder, metrics(name)["last_step"]["explained_variance"]

    exact_fit, screened = run("exact")[1], []
    monkeypatch.setattr(screening, "is_worth_screening", lambda *_: screened.append(1) or True)
    whole, fit = run("whole", n_checkpoints=1)
    assert len(screened) >= 20 and fit == pytest.approx(exact_fit, abs=0.005)
    assert_same_weights(run("resumed", resume_from_checkpoint=whole_checkpoints()[0])[0], whole)


def test_a_finished_run_can_be_extended(settings_for, llama, files):
    sae, longer = {"calibration_tokens": 5120}, {"training_tokens": 7680, "output_path": None}
    short = train(settings_for(sae, save_final_checkpoint=True, output_path=None))
    (final,) = whole_checkpoints()
    extended = train(settings_for(sae, resume_from_checkpoint=final, **longer))
    whole = train(settings_for(sae, **longer))
    fits = [
        slt.evaluate(llama, one, files["held_out"], losses=False).variance_explained
        for one in (short, extended, whole)
    ]
    assert fits[0] + 0.01 < fits[1] == pytest.approx(fits[2], abs=0.03)
    with pytest.raises(ValueError, match="has done 20 steps, and this run is to have 1"):
        train(settings_for(sae, resume_from_checkpoint=final, training_tokens=256))


def test_only_the_latest_rolling_checkpoint_is_kept_until_the_result_is_saved(settings_for):
    train(settings_for({"checkpoint_every_minutes": 1e-9}, n_checkpoints=1))
    assert [path.name for path in whole_checkpoints()] == ["2560"]
    train(settings_for({"checkpoint_every_minutes": 1e-9}, output_path=None))
    assert [path.name for path in whole_checkpoints()] == ["2560", "4864"]


def test_each_run_of_a_sweep_resumes_its_own_checkpoint(settings_for):
    starts = [save_release(f"{i}.pt", random_weights(d_sae=128, seed=i), k=8) for i in range(2)]
    sweep = [{"lr": 1e-4}, {"lr": 1e-3}, *({"from_pretrained_path": path} for path in starts)]
    unbroken = [train(settings_for(n_checkpoints=1, output_path=None, **run)) for run in sweep]
    for run, expected in zip(sweep, unbroken, strict=True):
        cfg = settings_for(resume_from_checkpoint="checkpoints", output_path=None, **run)
        assert_same_weights(train(cfg), expected)
    with pytest.raises(ValueError, match="of another run"):
        train(settings_for(lr=5e-3, resume_from_checkpoint="checkpoints"))


def test_a_signal_in_the_final_save_waits_for_it(settings_for, monkeypatch):
    write = results.write_layer
    monkeypatch.setattr(
        results, "write_layer", lambda *a: signal.raise_signal(signal.SIGTERM) or write(*a)
    )
    transcoder = train(settings_for())
    assert_same_weights(SAE.load_from_disk("output"), transcoder)


def test_other_settings_or_data_do_not_resume(settings_for):
    path = write_jsonl(Path("prose.jsonl"), prose(300))
    train(settings_for(dataset_path=path, n_checkpoints=1, output_path=None))
    with pytest.raises(ValueError, match="k was 8, now 9"):
        train(settings_for({"k": 9}, resume_from_checkpoint="checkpoints"))
    write_jsonl(Path(path), prose(300, seed=5))
    with pytest.raises(ValueError, match=r"prose\.jsonl has changed"):
        train(settings_for(dataset_path=path, resume_from_checkpoint="checkpoints"))
    state = whole_checkpoints()[0] / "training_state.json"
    state.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="format 99: upgrade"):
        train(settings_for(resume_from_checkpoint="checkpoints"))


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(settings_for, monkeypatch):
    step = Trainer.learn
    monkeypatch.setattr(
        Trainer, "learn", lambda t, x, e, y: step(t, x, e * (torch.nan if t.n_steps == 6 else 1), y)
    )
    with pytest.raises(FloatingPointError, match="not finite by step 7"):
        train(settings_for({"checkpoint_every_minutes": 1e-9}))
    (kept,) = whole_checkpoints()
    assert kept.name == str(6 * 256) and not Path("output").exists()
    assert SAE.load_from_disk(kept).W_dec.isfinite().all()


def test_a_malformed_row_can_be_mended_and_the_run_resumed(settings_for):
    rows, path = prose(300), Path("prose.jsonl")
    write_jsonl(path, [*rows[:40], {"txt": "oops"}, *rows[41:]])
    sae = {"calibration_tokens": 256}
    with pytest.raises(ValueError, match=r"prose\.jsonl, line 41") as raised:
        train(settings_for(sae, dataset_path=str(path)))
    (saved,) = whole_checkpoints()
    assert raised.value.__notes__[-1].endswith(f"--resume_from_checkpoint {saved}")
    assert int(saved.name) > 3000
    write_jsonl(path, rows)
    resumed = train(settings_for(sae, dataset_path=str(path), resume_from_checkpoint="checkpoints"))
    assert_same_weights(resumed, train(settings_for(sae, output_path=None)))


def test_a_write_that_fails_keeps_the_last_good_checkpoint(settings_for):
    runner = LanguageModelSAETrainingRunner(settings_for(n_checkpoints=1, output_path=None))
    runner.run()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # the nearest to a full disk
    try:
        with pytest.raises(OSError, match=r"Could not write checkpoints/.*File too large"):
            runner.save_checkpoint()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("checkpoints").glob("*/*")] == ["2560"]


def test_a_result_that_appears_during_the_run_is_not_overwritten(settings_for):
    late = LanguageModelSAETrainingRunner(settings_for({"k": 3}))
    first = train(settings_for())
    second = late.run()
    assert_same_weights(SAE.load_from_disk("output"), first)
    assert_same_weights(SAE.load_from_disk("output-1"), second)


def test_a_bad_row_in_a_later_source_rewinds_the_earlier_ones(settings_for):
    rows, path = prose(300, seed=3), write_jsonl(Path("domain.jsonl"), prose(300, seed=3))
    sae = {"calibration_tokens": 256, "domain_dataset_path": path, "domain_fraction": 0.5}
    runner = LanguageModelSAETrainingRunner(settings_for(sae))
    write_jsonl(Path(path), [*rows[:20], 7])  # after it was checked
    with pytest.raises(ValueError, match="line 21"):
        runner.run()
    write_jsonl(Path(path), rows)
    resumed = train(settings_for(sae, resume_from_checkpoint="checkpoints"))
    assert_same_weights(resumed, train(settings_for(sae, output_path="unbroken")))
    assert metrics() == metrics("unbroken")


@pytest.mark.parametrize("failing_call", [10, 11])
def test_an_error_between_two_layers_steps_resumes_exactly(failing_call, settings_for, monkeypatch):
    sae, step, calls = {"layers": [0, 2]}, Trainer.learn, itertools.count()
    unbroken = train(settings_for(sae, output_path=None))

    def step_or_fail(*args):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError
        step(*args)

    monkeypatch.setattr(Trainer, "learn", step_or_fail)
    with pytest.raises(torch.OutOfMemoryError):
        train(settings_for(sae))
    for name, resumed in train(settings_for(sae, resume_from_checkpoint="checkpoints")).items():
        assert_same_weights(resumed, unbroken[name])


def test_a_result_that_cannot_be_written_leaves_a_checkpoint(settings_for):
    runner = LanguageModelSAETrainingRunner(settings_for(output_path="place/output"))
    Path("place").touch()
    with pytest.raises(OSError, match="Could not write place/output"):
        runner.run()
    resumed = train(settings_for(resume_from_checkpoint="checkpoints"))
    assert_same_weights(resumed, train(settings_for(output_path=None)))


def test_checkpoints_that_cannot_be_written_do_not_end_the_run(settings_for, caplog):
    kinds = {"n_checkpoints": 1, "save_final_checkpoint": True}
    runner = LanguageModelSAETrainingRunner(
        settings_for({"checkpoint_every_minutes": 1e-9}, **kinds)
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        transcoder = runner.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_weights(SAE.load_from_disk("output"), transcoder)
    assert "goes on without this checkpoint" in caplog.text and not whole_checkpoints()


def test_a_checkpoint_does_not_take_the_results_room(settings_for, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=150_000)  # a checkpoint alone would fit
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    train(settings_for(n_checkpoints=1))
    assert Path("output/cfg.json").exists() and not whole_checkpoints()


def test_a_run_that_stops_saves_beside_its_output_if_it_must(settings_for):
    path = write_jsonl(Path("prose.jsonl"), [*prose(40), 7])
    runner = LanguageModelSAETrainingRunner(
        settings_for({"calibration_tokens": 256}, dataset_path=path)
    )
    Path("checkpoints").touch()
    with pytest.raises(ValueError, match="line 41"):
        runner.run()
    assert SAE.load_from_disk(next(Path("output-checkpoints").iterdir())).W_dec.any()
