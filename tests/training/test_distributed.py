"""Real ranks under torchrun, with Gloo on loopback, against one process."""

import json
import pickle
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from sae_lens import SAE, LoggingConfig
from safetensors.torch import load_file
from transformers import MistralConfig

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.files import shipped
from sae_lens_transcoders.training import launch
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner

from support import tiny
from support.common import TOKEN, made_up_pairs
from support.corpus import prose, write_jsonl
from support.runs import ARCHITECTURES, TOKENS, metrics, torchrun, train, whole_checkpoints
from support.truth import at_mlp, formula, random_weights, release_transcoder, save_release

# Many runs in one job, because starting a job takes longer than they do.
RUN_EACH = """
import json, os, pathlib, pickle
import torch.distributed as dist
from sae_lens import LanguageModelSAETrainingRunner
from sae_lens_transcoders.data.contexts import Layout

rank, sizes, rows, notes = int(os.environ["RANK"]), [], [], {}
Layout.document = lambda self, row, tokenize=Layout.document: rows.append(1) or tokenize(self, row)
def counting(collective):
    def call(*args, **kwargs):
        sizes.append(max(a.numel() for a in args if hasattr(a, "numel")))
        return collective(*args, **kwargs)
    return call
for name in ("all_gather", "all_reduce", "all_to_all_single"):
    setattr(dist, name, counting(getattr(dist, name)))

def failing_once(function):
    errors = [MemoryError()]
    def call(*args):
        if errors:
            raise errors.pop()
        return function(*args)
    return call

for name, cfgs in pickle.loads(pathlib.Path("runs.pickle").read_bytes()).items():
    sizes.clear()
    try:
        runner = LanguageModelSAETrainingRunner(cfgs[rank % len(cfgs)])
        tokens = []
        embedding = runner.model.model.embed_tokens
        embedding.register_forward_hook(lambda _, args, __: tokens.append(args[0].numel()))
        calibrate = runner.calibrate  # which exchanges a sketch of each feature, once
        runner.calibrate = lambda: (calibrate(), sizes.clear(), rows.clear())
        if name == "out of memory":
            runner._write_layer = failing_once(runner._write_layer)
        result = runner.run()
        notes[name] = {
            "returned": result is not None,
            "features": len(next(iter(runner.trainers.values())).module.W_enc),
            "model_tokens": sum(tokens),
            "rows_tokenized": len(rows),
            "largest_exchange": max(sizes),
        }
    except (OSError, ValueError) as error:
        notes[name] = str(error)
pathlib.Path(f"notes{rank}.json").write_text(json.dumps(notes))
"""


def run_on_ranks(n_ranks, runs):
    """`runs` has a config by name, or a list with one for each rank. Gives each rank's notes."""
    runs = {name: cfg if isinstance(cfg, list) else [cfg] for name, cfg in runs.items()}
    Path("runs.pickle").write_bytes(pickle.dumps(runs))
    Path("run_each.py").write_text(RUN_EACH)
    job = torchrun(n_ranks, "run_each.py")
    errors = job.communicate(timeout=400)[1]
    assert job.returncode == 0, errors[-4000:]
    return [json.loads(Path(f"notes{rank}.json").read_text()) for rank in range(n_ranks)]


def assert_same_run(one, other):
    """Within rounding. Adam magnifies it in the few entries whose gradient is near zero."""
    files = sorted(Path(one).rglob("sae_weights.safetensors"))
    assert files
    for file in files:
        ours, theirs = file.parent, Path(other, file.parent.relative_to(one))
        assert (ours / "cfg.json").read_text() == (theirs / "cfg.json").read_text()
        got, wanted = load_file(file), load_file(theirs / file.name)
        for name in wanted:
            assert (got[name] - wanted[name]).norm() <= 1e-3 * wanted[name].norm(), (file, name)
        got, wanted = metrics(ours), metrics(theirs)
        assert got["last_step"] == pytest.approx(wanted["last_step"], rel=1e-3), file
        for key in ("tokens_by_source", "tokens_left_out", "repeats_by_source"):
            assert got[key] == wanted[key]


@pytest.mark.parametrize("n_ranks", [2, 3])
def test_ranks_train_what_one_process_trains(n_ranks, settings_for, files):
    dead = random_weights(d_sae=101)
    dead["b_enc"] += 2
    dead["b_enc"][::3] = -1e3
    mixed = {"domain_dataset_path": files["tools"], "domain_fraction": 0.1, "outlier_factor": 1.7}
    held_out = {"eval_dataset_paths": [files["held_out"]]}
    logger = LoggingConfig(wandb_log_frequency=2, eval_every_n_wandb_logs=2)
    cases = {
        **{
            name: (config(d_sae=101, skip_connection=True, **options), {})
            for name, (config, options, _) in ARCHITECTURES.items()
        },
        **{
            f"cross-layer {name}": (
                config(
                    d_sae=101, layers=[0, 1, 3], cross_layer=True, tied_decoders=tied, **options
                ),
                {},
            )
            for name, tied in (("topk", False), ("jumprelu", False), ("tanh", True))
            for config, options, _ in [ARCHITECTURES[name]]
        },
        "k above a share": ({"d_sae": 20, "k": 15, "init": "biases"}, {}),
        "mixed layers": (mixed | {"layers": [0, 2]}, {}),
        "evaluated": (held_out, {"logger": logger, "n_eval_batches": 1}),
        "revived": (
            {"revive_dead_features": True, "d_sae": 0},
            {"from_pretrained_path": save_release("dead.pt", dead, k=8), "dead_feature_window": 3},
        ),
        "wide": ({"d_sae": 5000}, {}),
        "lifted": (
            ARCHITECTURES["tanh"][0](d_sae=101, init="biases", target_l0=95, l1_coefficient=5),
            {"train_batch_size_tokens": 16},
        ),
    }

    def runs(root):
        return {
            name: settings_for(sae, output_path=f"{root}/{name}", training_tokens=2048, **changes)
            for name, (sae, changes) in cases.items()
        }

    others = {
        "logging alone": [
            settings_for(logger=logger, n_checkpoints=1, n_eval_batches=1, output_path=None),
            *[settings_for(output_path=None)] * 2,
        ],
        "longer": settings_for(training_tokens=20_000, output_path="longer"),
        "two runs": [settings_for(lr=rate) for rate in (1e-3, 1e-4)],
        "too narrow": settings_for({"d_sae": 1, "k": 1}),
        "taken": settings_for(output_path="many/topk"),
    }
    notes = run_on_ranks(n_ranks, runs("many") | others)
    for cfg in runs("one").values():
        train(cfg)
    assert_same_run("many", "one")
    assert metrics("many/revived")["last_step"]["revived_features"] > 30
    assert metrics("many/lifted")["last_step"]["l0"] > 80
    many, one = (metrics(f"{root}/evaluated")["evaluations"][0] for root in ("many", "one"))
    assert many["kl_spliced"] == pytest.approx(one["kl_spliced"], rel=1e-3)

    assert [n["topk"]["returned"] for n in notes] == [True] + [False] * (n_ranks - 1)
    assert [n["topk"]["features"] for n in notes] == {2: [51, 50], 3: [34, 34, 33]}[n_ranks]
    shares = [n["topk"]["model_tokens"] for n in notes]
    assert max(shares) < 1.25 * min(shares) and sum(shares) < 2 * 2048
    n_rows = metrics("longer")["found_by_source"]["general"]["shapes"]["text"]
    for own in notes:
        assert (
            abs(own["longer"]["rows_tokenized"] / n_rows - 1 / n_ranks) < 0.2
        )  # all take the first
        assert own["wide"]["largest_exchange"] < own["wide"]["features"] * tiny.D_MODEL / 2
        assert own["logging alone"]["features"] > 0
        assert "differs in lr" in own["two runs"]
        assert "leaves nothing for the last" in own["too narrow"]
        assert "already holds a result" in own["taken"]


def test_a_checkpoint_resumes_on_any_number_of_ranks(settings_for):
    def cfg(name, source=None):
        sae = ARCHITECTURES["batchtopk"][0](d_sae=101, k=8, layers=[0, 2], skip_connection=True)
        places = {"output_path": name, "checkpoint_path": f"saved/{name}"}
        resume = source and f"saved/{source}"
        return settings_for(
            sae, training_tokens=2048, n_checkpoints=1, resume_from_checkpoint=resume, **places
        )

    train(cfg("one"))
    run_on_ranks(2, {"two": cfg("two"), "1 to 2": cfg("1 to 2", "one"), "2": cfg("2 to 2", "two")})
    run_on_ranks(3, {"2 to 3": cfg("2 to 3", "two")})
    train(cfg("2 to 1", "two"))
    for name in ("1 to 2", "2 to 1", "2 to 3"):
        assert_same_run(name, "one")
    torch.testing.assert_close(
        *(slt.load_transcoder(name, layer=2).state_dict() for name in ("two", "2 to 2")),
        atol=0,
        rtol=0,
    )

    (checkpoint,) = Path("saved/two").glob("*/*")
    assert slt.load_transcoder(checkpoint, layer=0).cfg.d_sae == 101
    sorted(checkpoint.glob("shards/*/*.safetensors"))[0].unlink()
    with pytest.raises(ValueError, match="a rank's file is missing"):
        train(cfg("broken", "two"))


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)], ids=str
)
def test_a_rank_that_dies_ends_the_job_and_leaves_a_checkpoint(victim, number, model_folder, files):
    flags = ["--model_name", model_folder(), "--hook_name", "blocks.1.mlp", "--k", "4"]
    flags += ["--dataset_path", files["prose"], "--log_to_wandb", "False", "--d_sae", "64"]
    flags += ["--train_batch_size_tokens", "256", "--calibration_tokens", "256"]
    endless = ["--training_tokens", "1000000000"]
    with torchrun(2, "-m", "sae_lens_transcoders", "train", *flags, *endless) as job:
        try:
            deadline = time.monotonic() + 120
            while not whole_checkpoints() and job.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(0.3)
            ranks = {p.environ()["RANK"]: p for p in psutil.Process(job.pid).children()}
            ranks[str(victim)].send_signal(number)
            if number == signal.SIGTERM:  # again, as when torchrun passes on what all were sent
                time.sleep(0.01)
                ranks[str(victim)].send_signal(number)
            errors = job.communicate(timeout=60)[1]
        finally:
            job.terminate()
    assert job.returncode != 0 and not any(process.is_running() for process in ranks.values())
    (checkpoint,) = whole_checkpoints()
    asked_to_stop = f"--resume_from_checkpoint {checkpoint}"
    assert (asked_to_stop if number == signal.SIGTERM else "has lost the others") in errors
    assert (int(checkpoint.name) > 256) == (number == signal.SIGTERM)
    rest = ["--training_tokens", str(int(checkpoint.name) + 512)]
    assert main(["train", *flags, *rest, "--resume_from_checkpoint", str(checkpoint)]) == 0
    assert SAE.load_from_disk("output")(torch.ones(32)).isfinite().all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train_what_one_trains(settings_for):
    def cfg(output):
        return settings_for(
            device="cuda", training_tokens=2048, n_checkpoints=1, output_path=output
        )

    run_on_ranks(2, {"two": cfg("two")})
    train(cfg("one"))
    assert_same_run("two", "one")


def test_upper_layers_are_loaded_only_for_an_evaluation(settings_for, files, capfd):
    lower = TranscoderTrainingRunner(settings_for()).model
    assert len(lower.model.layers) == 2 and "UNEXPECTED" not in capfd.readouterr().err
    with pytest.raises(ValueError, match="only the layers that training needed"):
        lower(TOKENS)
    cfg = settings_for({"eval_dataset_paths": [files["held_out"]]})
    assert len(TranscoderTrainingRunner(cfg).model.model.layers) == tiny.N_LAYERS


def spread_over(far):
    """The embedding and two blocks are on `far`, among them the one that the tests use."""
    parts = ["model.norm", "model.rotary_emb", "lm_head", "model.layers.0", "model.layers.3"]
    far_parts = ["model.embed_tokens", "model.layers.1", "model.layers.2"]
    near = "cpu" if far == "disk" else 0
    return {"device_map": dict.fromkeys(parts, near) | dict.fromkeys(far_parts, far)}


FAR = ["disk", pytest.param("cpu", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("far", FAR)
@pytest.mark.parametrize("kind", ["TransformerBridge", "AutoModelForCausalLM"])
def test_splicing_and_steering_a_spread_model(kind, far, model_folder, llama, files):
    options = spread_over(far) | {"offload_folder": "offload"}
    model = slt.load_model(model_folder(), model_class_name=kind, **options)
    transcoder, weights = release_transcoder()
    edits = [
        (slt.splice(model, transcoder), lambda x, y: formula(weights, x, 8).float()),
        (slt.steer(model, transcoder, {3: 2.0}), lambda x, y: y + 2 * weights["W_dec"][3]),
    ]
    for hooks, edit in edits:
        with torch.no_grad(), slt.hooked(model, hooks), at_mlp(llama, "llama", 1, edit):
            got = model(TOKENS)
            got = got if kind == "TransformerBridge" else got.logits
            torch.testing.assert_close(got.cpu(), llama(TOKENS).logits, atol=1e-4, rtol=1e-4)
    spread, whole = (slt.evaluate(m, transcoder, files["held_out"]) for m in (model, llama))
    spread_page, whole_page = (
        slt.profile_features(m, transcoder, [3], TOKENS) for m in (model, llama)
    )
    assert spread_page.profiles[0].promotes == whole_page.profiles[0].promotes
    spread_result, whole_result = (
        slt.explain(m, made_up_pairs(), TOKEN, transcoder, layer=2, screen=False)
        for m in (model, llama)
    )
    assert spread_result.sufficiency == pytest.approx(whole_result.sufficiency, abs=1e-3)
    assert spread.kl_spliced == pytest.approx(whole.kl_spliced, rel=1e-3)


@pytest.mark.parametrize("far", FAR)
def test_training_on_a_spread_model(far, settings_for):
    options = spread_over(far) | {"offload_folder": "offload"}
    train(settings_for(model_from_pretrained_kwargs=options, training_tokens=1024, output_path="a"))
    train(settings_for(training_tokens=1024, output_path="b"))
    assert_same_run("a", "b")


def dry_run(capsys, *flags):
    assert main(["train", "--dry_run", "--json", *flags]) == 0
    return {(n["rank"], n["device"]): n["parts"] for n in json.loads(capsys.readouterr().out)}


@pytest.mark.parametrize("name", tiny.MLPS)
def test_a_dry_run_needs_only_the_config_and_counts_what_a_run_holds(
    name, model_folder, settings_for, capsys
):
    Path("bare").mkdir()
    shutil.copy(Path(model_folder(name), "config.json"), "bare")
    flags = ["--model_name", "bare", "--hook_name", "blocks.1.mlp", "--d_sae", "128", "--k", "8"]
    parts = dry_run(capsys, *flags, "--log_to_wandb", "False")[0, "cpu"]
    assert [path.name for path in Path().iterdir()] == ["bare"]

    runner = TranscoderTrainingRunner(settings_for(model_name=model_folder(name)))
    module = runner.trainers[1].module
    assert parts["model"] == sum(weight.nbytes for weight in runner.model.parameters())
    held = 3 * sum(weight.nbytes for weight in module.parameters()) + module.whitening.nbytes
    assert parts["weights and Adam"] == held


@pytest.mark.parametrize("recipe", sorted(shipped("recipes").glob("*.yaml")), ids=lambda p: p.stem)
def test_a_recipe_has_its_releases_layers_and_fits_a_plan(recipe, capsys, monkeypatch):
    import yaml

    from sae_lens_transcoders.formats.catalog import catalog

    settings = yaml.safe_load(recipe.read_text())
    released = [e for e in catalog() if e.model == settings["model_name"]]
    assert settings["layers"] == [e.layer for e in released if e.k == settings.get("k", 0)]

    monkeypatch.setattr(tiny, "N_LAYERS", 40)
    tiny.model("llama").config.save_pretrained("bare")
    flags = [
        "--config",
        recipe.stem,
        "--model_name",
        "bare",
        "--llm_device",
        "cuda:4",
        "--log_to_wandb",
        "True",
    ]
    one, four = (dry_run(capsys, *flags, "--ranks", n) for n in "14")
    assert four[0, "cuda:4"]["model"] > four[1, "cuda:5"]["model"]
    assert four[1, "cuda:1"]["weights and Adam"] == pytest.approx(
        one[0, "cuda"]["weights and Adam"] / 4, rel=0.01
    )
    assert main(["train", "--dry_run", "--ranks", "4", *flags]) == 0
    assert "each up to 3" in capsys.readouterr().out


def test_the_mistral_recipe_fits_eight_80_gb_cards(capsys):
    sizes = {"hidden_size": 5120, "intermediate_size": 32_768, "num_hidden_layers": 40}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    MistralConfig(vocab_size=131_072, dtype="bfloat16", **sizes, **heads).save_pretrained("bare")
    flags = ["--config", "mi4toolcalling-mistral-small-3.2-24b", "--model_name", "bare"]
    needs = dry_run(capsys, *flags, "--ranks", "8")
    assert 50e9 < sum(needs[0, "cuda:0"].values()) < 75e9


def test_each_rank_counts_its_gpus_on_from_the_first():
    options = {"device_map": {"a": 0, "b": "cuda:4", "c": "cpu"}, "max_memory": {"0": 5, "cpu": 9}}
    assert launch._own_placement(options, 2) == {
        "device_map": {"a": 2, "b": "cuda:6", "c": "cpu"},
        "max_memory": {2: 5, "cpu": 9},
    }


def test_ranks_save_at_a_bad_row_and_outlive_a_checkpoint_that_fails(settings_for):
    rows = prose(300)
    path = write_jsonl(Path("prose.jsonl"), [*rows[:40], 7, *rows[41:]])
    sae = {"calibration_tokens": 256, "checkpoint_every_minutes": 0}
    unwritable = settings_for(n_checkpoints=1, output_path="kept", checkpoint_path="full")
    Path("full").mkdir()
    Path(unwritable.checkpoint_path).symlink_to("nowhere")
    runs = {"bad": settings_for(sae, dataset_path=path), "full": unwritable}
    runs["out of memory"] = settings_for(output_path="survived", checkpoint_path="other")
    notes = run_on_ranks(2, runs)
    assert Path("survived/cfg.json").exists()
    assert all("line 41" in own["bad"] for own in notes) and Path("kept/cfg.json").exists()
    (saved,) = whole_checkpoints()
    write_jsonl(Path(path), rows)
    train(settings_for(sae, dataset_path=path, resume_from_checkpoint=saved))
    train(settings_for(sae, dataset_path=path, output_path="unbroken"))
    assert_same_run("output", "unbroken")
