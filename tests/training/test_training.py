import re
from pathlib import Path

import pytest
import sae_lens
import torch
import wandb
from sae_lens import SAE, LanguageModelSAETrainingRunner, LoggingConfig
from sae_lens.llm_sae_training_runner import _parse_cfg_args

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.training.step import train_step

from support import tiny
from support.common import DEVICES
from support.corpus import conversations, write_jsonl
from support.runs import ARCHITECTURES, TOKENS, TopK, metrics, train
from support.truth import assert_same_weights, mlp_pairs, random_weights, save_release


@pytest.fixture
def score(llama, files):
    return lambda transcoder: slt.evaluate(llama, transcoder, files["held_out"], losses=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_learns_and_is_saved_as_it_was_trained(name, skip, device, settings_for, llama, score):
    config, options, saved_as = ARCHITECTURES[name]
    sae = config(d_sae=256, skip_connection=skip, **options)
    runner = LanguageModelSAETrainingRunner(
        settings_for(sae, training_tokens=25_000, device=device)
    )
    runner.run()
    saved = SAE.load_from_disk("output")
    assert saved.cfg.architecture() == saved_as.format("skip_" if skip else "")

    x = mlp_pairs(llama, TOKENS)[0].flatten(0, 1)
    module = runner.trainers[1].module.cpu().eval()
    formula, u = module.formula(), module.standardise(x)
    torch.testing.assert_close(saved(x), formula.decode(formula.encode(u), u), atol=1e-4, rtol=1e-4)

    untrained = train(settings_for(sae, training_tokens=25_000, lr=1e-12, output_path=None))
    result = score(saved)
    assert result.variance_explained > max(0.6, score(untrained).variance_explained + 0.05)
    if l0 := options.get("k") or options.get("target_l0"):
        assert result.l0 == pytest.approx(l0, rel=0.25)


def test_relu_rises_to_a_target_that_no_penalty_would_give(settings_for, score, caplog):
    def trained(target, **given):
        sae = slt.ReLUTrainingTranscoderConfig(d_sae=256, target_l0=target, skip_connection=True)
        return train(settings_for(sae, training_tokens=30_000, output_path=None), **given)

    assert score(sparse := trained(4)).l0 == pytest.approx(4, rel=0.25)
    assert "lifted" not in caplog.text
    assert score(trained(48, override_sae=sparse)).l0 == pytest.approx(48, rel=0.1)
    assert "needed its biases lifted" in caplog.text


def test_fine_tuning_relu_starts_from_the_penalty_that_was_tuned(settings_for, score):
    sae = slt.ReLUTrainingTranscoderConfig(d_sae=256, target_l0=16, l1_coefficient=2)
    first = train(settings_for(sae, training_tokens=50_000))
    tuned = metrics()["last_step"]["l1_coefficient"]
    second = train(
        settings_for(slt.ReLUTrainingTranscoderConfig(), output_path="second"), override_sae=first
    )
    assert tuned < 1
    assert metrics("second")["last_step"]["l1_coefficient"] == pytest.approx(tuned, rel=0.3)
    assert score(second).variance_explained > score(first).variance_explained - 0.005


def test_a_run_that_ends_with_an_empty_code_says_so(settings_for, caplog):
    weights = random_weights()
    weights["b_enc"] -= 1000
    train(settings_for({"d_sae": 0}, from_pretrained_path=save_release("off.pt", weights, k=8)))
    assert "no feature that still fires" in caplog.text


@pytest.mark.parametrize("init", ["data", "biases"])
def test_the_start_is_calibrated(init, settings_for, llama):
    sizes = {
        "train_batch_size_tokens": 248,
        "training_tokens": 248,
        "activations_mixing_fraction": 0,
    }
    cfg = settings_for({"init": init}, lr=1e-12, **sizes)
    transcoder = train(cfg, override_dataset=TOKENS)
    x, y = (t[:, 1:].flatten(0, 1) for t in mlp_pairs(llama, TOKENS))
    torch.testing.assert_close(transcoder.b_dec, y.mean(0), atol=1e-5, rtol=0)
    z = x @ transcoder.W_enc + transcoder.b_enc
    if init == "biases":
        torch.testing.assert_close(z.mean(0), torch.zeros(128), atol=1e-5, rtol=0)
    else:
        assert 6 < (z > 0).sum(1).median() < 11  # k is 8


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_keeps_float32_optimizer_state(device, settings_for, score):
    precision = {"dtype": "bfloat16", "autocast": True, "autocast_lm": True}
    loading = {"model_from_pretrained_kwargs": {"dtype": "bfloat16"}}
    runner = LanguageModelSAETrainingRunner(settings_for(device=device, **precision, **loading))
    dtypes = set()
    runner.trainers[1].optimizer.register_step_post_hook(
        lambda adam, *_: dtypes.update(t.dtype for s in adam.state.values() for t in s.values())
    )
    transcoder = runner.run()
    assert dtypes == {torch.float32} and transcoder.device.type == device
    assert transcoder.dtype == SAE.load_from_disk("output").dtype == torch.bfloat16
    full = score(train(settings_for(output_path=None))).variance_explained
    assert score(transcoder).variance_explained == pytest.approx(full, abs=0.03)


@pytest.mark.parametrize("name", tiny.MLPS)
def test_every_architecture_trains_and_the_model_stops_at_its_layer(
    name, settings_for, model_folder
):
    runner = LanguageModelSAETrainingRunner(settings_for(model_name=model_folder(name)))
    later = adapt(runner.model).final_norm
    later.register_forward_hook(lambda *_: pytest.fail("the model ran on"))
    transcoder = runner.run()
    assert (transcoder.cfg.d_in, transcoder.cfg.d_out) == (32, 32)
    assert (
        transcoder.cfg.metadata.hook_name_out in slt.load_model(model_folder(name), "cpu").hook_dict
    )
    assert metrics()["last_step"]["explained_variance"] > 0.3


def test_a_bridge_as_the_model_gives_the_same_run(settings_for, model_folder, score):
    bridge = slt.load_model(model_folder(), "cpu")
    one = score(train(settings_for(), override_model=bridge)).variance_explained
    assert one == pytest.approx(
        score(train(settings_for(output_path=None))).variance_explained, abs=0.01
    )


def test_replaying_the_calibration_changes_nothing_but_the_work(settings_for, monkeypatch, llama):
    def counted_run():
        sizes = []
        with llama.model.embed_tokens.register_forward_hook(
            lambda _, a, __: sizes.append(a[0].numel())
        ):
            return train(settings_for(output_path=None), override_model=llama), sum(sizes)

    replayed, n_tokens = counted_run()
    monkeypatch.setattr("sae_lens_transcoders.training.replay.MAX_BYTES", 0)
    plain, n_plain = counted_run()
    assert_same_weights(replayed, plain)
    assert n_tokens < 0.6 * n_plain


def test_each_of_many_layers_equals_its_own_run(settings_for, files):
    mixed = {"domain_dataset_path": files["tools"], "domain_fraction": 0.1, "outlier_factor": 1.7}
    together = train(settings_for(mixed | {"layers": [3, 0, 2]}))
    sinks = {metrics(f"output/{name}")["tokens_left_out"]["outlier"] for name in together}
    assert len(sinks) > 1
    for layer in (0, 2, 3):
        name = f"blocks.{layer}.mlp"
        alone = train(settings_for(mixed, hook_name=name, output_path=None))
        assert_same_weights(together[name], alone)
        assert_same_weights(slt.load_transcoder("output", layer=layer), alone)


@pytest.mark.parametrize("fraction", [0, 0.0005, 0.01, 0.5, 1])
def test_the_domain_gets_its_share(fraction, settings_for):
    tools = write_jsonl(Path("tools.jsonl"), conversations(4))
    train(
        settings_for(
            {"domain_dataset_path": tools, "domain_fraction": fraction}, training_tokens=10_240
        )
    )
    tokens = metrics()["tokens_by_source"]
    assert tokens["general"] + tokens["domain"] == 10_240
    assert tokens["domain"] == pytest.approx(fraction * 10_240, abs=1)
    assert (metrics()["repeats_by_source"].get("domain", 0) >= 5) == (fraction >= 0.5)


def test_batches_really_hold_the_domains_tokens_evenly(settings_for, llama):
    general, domain = [[5] * 32], Path(write_jsonl(Path("d.jsonl"), [{"tokens": [9] * 32}]))
    cfg = settings_for({"domain_dataset_path": str(domain), "domain_fraction": 0.125})
    store = LanguageModelSAETrainingRunner(cfg, override_dataset=general).store
    marker = mlp_pairs(llama, torch.tensor([[9, 9]]))[0][0, 1]
    for _ in range(5):
        ((_, (x,), (y,)),) = store.next_batch()
        assert ((x - marker).norm(dim=1) < 1e-3).sum() == 32
        torch.testing.assert_close(y, llama.model.layers[1].mlp(x))


def test_weighted_sources_and_held_out_prompts(settings_for, files):
    sources = [
        {"path": files["prose"], "weight": 1, "name": "prose"},
        {"path": Path(files["tools"]), "weight": 3, "name": "tools"},
    ]
    sae = {
        "sources": sources,
        "exclude_prompts_paths": [write_jsonl(Path("probes.jsonl"), conversations(3))],
        "eval_dataset_paths": [Path(files["held_out"])],
    }
    train(settings_for(sae, dataset_path="", training_tokens=20_480))
    assert metrics()["share_by_source"] == {"prose": 0.25, "tools": 0.75}
    assert metrics()["rows_left_out_by_source"] == {"prose": 0, "tools": 3}
    assert metrics()["evaluations"][0]["variance_explained"] > 0.3


def test_dead_features_are_counted_and_revived(settings_for):
    weights = random_weights()
    weights["b_enc"] += 2
    weights["b_enc"][:40] = -1e3
    start = save_release("start.pt", weights, k=8)
    for revive in (None, True):
        options = {
            "from_pretrained_path": start,
            "dead_feature_window": 5,
            "output_path": str(revive),
        }
        train(settings_for({"revive_dead_features": revive, "d_sae": 0}, **options))
    assert metrics("None")["last_step"]["dead_features"] >= 40
    assert metrics("True")["last_step"]["dead_features"] < 10


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_fine_tuning_starts_from_the_weights_and_improves_on_the_domain(
    name, settings_for, files, llama
):
    config, options, _ = ARCHITECTURES[name]
    start = train(
        settings_for(config(d_sae=256, skip_connection=True, **options), training_tokens=20_000)
    )
    unset = {"model_name": "gelu-2l", "hook_name": "blocks.0.hook_mlp_out", "output_path": None}
    sae = config(domain_dataset_path=files["tools"], domain_fraction=0.5)
    kept = train(settings_for(sae, from_pretrained_path="output", lr=1e-12, **unset))
    assert type(kept) is type(start)
    assert options.items() <= kept.cfg.metadata.training_architecture_details.items()
    for key in ("W_enc", "b_enc", "W_dec", "b_dec", "W_skip"):
        torch.testing.assert_close(getattr(kept, key), getattr(start, key), atol=1e-5, rtol=1e-5)

    tuned = train(settings_for(sae, from_pretrained_path="output", **unset))
    before, after = (slt.evaluate(llama, t, files["tools"], losses=False) for t in (start, tuned))
    assert after.variance_explained > before.variance_explained + 0.02
    assert torch.cosine_similarity(tuned.W_dec, start.W_dec).median() > 0.9


def test_fine_tuning_a_released_id(settings_for, monkeypatch):
    weights = random_weights(d_sae=300)
    path = save_release("qwen35-4b/transcoder_layer28.pt", weights, 28, k=250)
    monkeypatch.setattr("sae_lens_transcoders.formats.hub.hf_hub_download", lambda *_, **__: path)
    monkeypatch.setattr(tiny, "N_LAYERS", 29)
    model = tiny.model("qwen3_5_text")
    model.tokenizer = tiny.tokenizer()
    release = "mi4toolcalling-qwen35-4b/blocks.28.mlp"
    cfg = settings_for(TopK(), hook_name="blocks.28.mlp", from_pretrained_path=release, lr=1e-12)
    with pytest.warns(UserWarning, match="The transcoder's context_size"):
        tuned = train(cfg, override_model=model)
    assert (tuned.cfg.k, tuned.cfg.d_sae) == (250, 300)
    torch.testing.assert_close(tuned.W_enc.T, weights["W_enc"])
    assert tuned.cfg.metadata.release is None  # the card's figures are no longer its own


def test_cached_activations_give_the_run_that_the_model_gives(
    settings_for, model_folder, score, files
):
    from datasets import Dataset

    tokens = tiny.tokenizer()(" ".join(map(str, range(3000))), return_tensors="pt")["input_ids"]
    table = Dataset.from_dict({"tokens": tokens[0, :8192].view(-1, 32).tolist()})
    cache = sae_lens.CacheActivationsRunnerConfig(
        "unused",
        model_folder(),
        model_batch_size=8,
        hook_name="blocks.1.mlp.hook_in",
        d_in=32,
        training_tokens=8192,
        context_size=32,
        new_cached_activations_path="cache",
        device="cpu",
        buffer_size_gb=0.001048576,
    )
    sae_lens.CacheActivationsRunner(cache, override_dataset=table).run()
    options = {"use_cached_activations": True, "cached_activations_path": "cache"}
    runner = LanguageModelSAETrainingRunner(settings_for(dataset_path="", **options))
    runner.model.model.embed_tokens.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    cached = runner.run()
    live = train(settings_for(output_path=None), override_dataset=table.with_format(None))
    assert score(cached).variance_explained == pytest.approx(
        score(live).variance_explained, abs=0.01
    )
    # The model's residual stream is far larger than the ones that stand in for a cache's.
    model = tiny.model("granite")
    model.tokenizer, domain = tiny.tokenizer(), {"domain_dataset_path": files["tools"]}
    model.model.embed_tokens.weight.data *= 10
    train(settings_for(domain, output_path="mixed", **options), override_model=model)
    assert metrics("mixed")["tokens_by_source"]["domain"] == 51
    with pytest.raises(ValueError, match=r"Cache it with hook_name='blocks\.2\.mlp\.hook_in'"):
        train(settings_for(hook_name="blocks.2.mlp", output_path=None, **options))


def test_wandb_gets_transcoder_metrics(settings_for, monkeypatch, llama):
    logged, real_init = {}, wandb.init

    def init(**options):
        assert "secret" not in str(options)
        run = real_init(**options)
        monkeypatch.setattr(wandb, "log", lambda entries, step: logged.update(entries))
        return run

    monkeypatch.setattr(wandb, "init", init)
    logger = LoggingConfig(wandb_log_frequency=5, eval_every_n_wandb_logs=12)
    sizes = {"train_batch_size_tokens": 248, "activations_mixing_fraction": 0, "n_eval_batches": 1}
    options = {"lr_decay_steps": 50, "model_from_pretrained_kwargs": {"token": "secret"}}
    cfg = settings_for(logger=logger, training_tokens=60 * 248, **sizes, **options)
    transcoder = train(cfg, override_dataset=TOKENS)
    x, y = (t[:, 1:].flatten(0, 1) for t in mlp_pairs(llama, TOKENS))
    explained = (1 - (y - transcoder(x)).square().sum() / (y - y.mean(0)).square().sum()).item()
    assert logged["metrics/explained_variance"] == pytest.approx(explained, abs=0.01)
    assert logged["eval/general/variance_explained"] == pytest.approx(explained, abs=1e-4)
    assert logged["metrics/l0"] == pytest.approx(
        transcoder.encode(x).count_nonzero().item() / 248, 0.01
    )
    assert logged["details/current_learning_rate"] == pytest.approx(3e-4 / 50)
    assert not any("secret" in file.read_text() for file in Path("output").glob("*.json"))


@pytest.mark.parametrize(
    ("sae", "changes", "complaint"),
    [
        ({"k": 129}, {}, "k must be in .0, d_sae = 128"),
        ({"d_in": 48}, {}, "the model has width 32"),
        ({"domain_fraction": 0.1}, {}, "needs a domain_dataset_path"),
        ({"domain_dataset_path": "a", "domain_fraction": 5}, {}, "must be from 0 to 1"),
        ({"domain_dataset_path": "missing.jsonl"}, {}, "no file missing.jsonl"),
        ({"domain_dataset_path": "empty.jsonl"}, {}, "empty.jsonl has no tokens"),
        ({"domain_dataset_path": "late.jsonl"}, {}, "late.jsonl, line 201"),
        ({"eval_dataset_paths": ["late.jsonl"]}, {}, "late.jsonl, line 201"),
        ({"template_date": "May 5"}, {}, "template_date must be as in"),
        ({"sources": [{"path": "a", "wieght": 1}]}, {}, "a path and a weight"),
        ({"sources": [{"path": "a", "weight": 2}]}, {}, "add up to 2"),
        ({"eval_dataset_paths": ["empty.jsonl"]}, {}, "empty.jsonl has no tokens"),
        ({"layers": [0, 2]}, {"hook_name": "blocks.1.mlp"}, "give one or the other"),
        ({}, {"dataset_path": ""}, "Give a dataset_path"),
        ({}, {"hook_name": "blocks.1.hook_resid_post"}, "must name an MLP"),
        ({}, {"hook_name": "blocks.9.mlp"}, "no layer 9"),
        ({}, {"lr": -1.0}, "lr must be positive"),
        ({}, {"lr_scheduler_name": "wavy"}, "Unsupported scheduler"),
        ({}, {"context_size": 513}, "the model's 512 positions"),
        ({}, {"device": "cuda:99"}, "cannot be used"),
        ({}, {"model_from_pretrained_kwargs": {"fold_ln": True}}, "fold_ln would change"),
        ({}, {"resume_from_checkpoint": "nowhere"}, "no checkpoint"),
        ({}, {"from_pretrained_path": "relu.pt"}, "takes the architecture transcoder"),
        ({"d_sae": 64}, {"from_pretrained_path": "relu.pt"}, "d_sae is 64, but .* has 128"),
        ({"init": "none"}, {"from_pretrained_path": "relu.pt"}, "init has no part"),
        ({}, {"cached_activations_path": "cache"}, "only with use_cached_activations"),
        ({}, {"output_path": "taken"}, "already holds a result"),
        ({}, {"output_path": "empty.jsonl/out"}, "not a writable folder"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(
    sae, changes, complaint, settings_for, monkeypatch
):
    monkeypatch.setattr(
        slt.TranscoderTrainingRunner, "_load_model", lambda _: pytest.fail("loaded")
    )
    Path("empty.jsonl").touch()
    write_jsonl(Path("late.jsonl"), [*conversations(200), {"messages": [{"role": "robot"}]}])
    save_release("taken/cfg.json", {})
    save_release("relu.pt", random_weights(d_sae=128))
    with pytest.raises((ValueError, OSError), match=complaint):
        LanguageModelSAETrainingRunner(settings_for(sae, **changes))


@pytest.mark.gpu
def test_a_top_k_step_never_waits_for_the_gpu(settings_for):
    runner = LanguageModelSAETrainingRunner(settings_for(device="cuda", autocast=True))
    runner.calibrate()
    trainer, ((_, xs, ys),) = runner.trainers[1], runner.store.next_batch()
    train_step([trainer], xs, ys)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_step([trainer], xs, ys)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.n_steps == 2


def test_probes_are_left_out_of_the_only_source(settings_for, files):
    probes = write_jsonl(Path("probes.jsonl"), conversations(3))
    train(settings_for({"exclude_prompts_paths": [probes]}, dataset_path=files["tools"]))
    assert metrics()["rows_left_out_by_source"] == {"general": 3}


@pytest.mark.parametrize("as_chat", [False, True])
def test_evaluations_count_the_tokens_that_training_does(as_chat, settings_for, llama):
    texts = ["abcdefghij" * 3 + "k"]  # with BOS, one context
    held_out = write_jsonl(Path("held-out.jsonl"), [{"text": text} for text in texts])
    layout = {"seqpos_slice": (10, None), "disable_concat_sequences": True}
    layout |= {"use_chat_formatting": as_chat, "is_dataset_tokenized": False}
    transcoder = train(settings_for({"eval_dataset_paths": [held_out]}, **layout))
    chat = [{"role": "user", "content": texts[0]}]
    rendered = tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    n_tokens = len(rendered) if as_chat else 32
    assert metrics()["evaluations"][0]["n_tokens"] == n_tokens - 10
    assert slt.evaluate(llama, transcoder, texts[:1]).n_tokens == n_tokens - 10
    assert slt.profile_features(llama, transcoder, [0], [[5, 6, 7]]).n_tokens == 2


@pytest.mark.parametrize(("flags", "d_sae"), [([], 16 * 32), (["--d_sae", "1024"], 1024)])
def test_the_stock_command_line_has_our_default_width(flags, d_sae, model_folder, files):
    flags = [*flags, "--architecture", "topk_transcoder", "--model_name", model_folder()]
    flags += ["--hook_name", "blocks.1.mlp", "--dataset_path", files["prose"]]
    runner = LanguageModelSAETrainingRunner(_parse_cfg_args(flags))
    assert runner.trainers[1].module.W_dec.shape == (d_sae, 32)


def test_a_resumed_run_logs_to_the_same_wandb_run(settings_for, monkeypatch):
    runs, real_init = [], wandb.init

    def init(**options):
        run = real_init(**options)
        runs.append((run.id, options.get("resume")))
        return run

    monkeypatch.setattr(wandb, "init", init)
    train(settings_for(logger=LoggingConfig(), n_checkpoints=1, output_path=None))
    train(settings_for(logger=LoggingConfig(), resume_from_checkpoint="checkpoints"))
    assert runs[1] == (runs[0][0], "allow")


@pytest.mark.parametrize("n_words", [1, 6])
def test_no_two_features_start_as_copies_in_a_corpus_that_repeats(n_words, settings_for):
    rows = [[tiny.BOS, *range(65, 65 + 4 * n_words)]] * 50
    transcoder = train(
        settings_for({"d_sae": 512}, training_tokens=512, lr=1e-12), override_dataset=rows
    )
    units = torch.nn.functional.normalize(transcoder.W_dec, dim=1)
    assert (units @ units.T).fill_diagonal_(0).max() < 0.99


def test_a_run_says_what_it_found_in_each_source(settings_for, files, capsys):
    train(settings_for({"domain_dataset_path": files["tools"], "domain_fraction": 0.5}))
    found = r"30 rows \(messages 30\), [\d,]+ tokens, 90 turns, 30 calls, 30 tools; \d\d% of"
    assert re.search(f"domain: {found}.*Saved to", capsys.readouterr().err, re.DOTALL)
    assert metrics()["found_by_source"]["domain"]["totals"]["calls"] == 30


def test_dead_features_are_not_revived_as_copies(settings_for):
    weights = random_weights()
    weights["b_enc"][:60] = -1e3
    options = {"from_pretrained_path": save_release("start.pt", weights, k=8), "lr": 1e-12}
    cfg = settings_for({"revive_dead_features": True, "d_sae": 0}, dead_feature_window=5, **options)
    units = torch.nn.functional.normalize(train(cfg, override_dataset=TOKENS[:1]).W_dec, dim=1)
    assert metrics()["last_step"]["revived_features"] > 10
    assert (units @ units.T).fill_diagonal_(0).max() < 0.99
