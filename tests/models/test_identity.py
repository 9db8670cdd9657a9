"""A transcoder, a checkpoint or a vector meets no model but its own, unless the user says so."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from sae_lens import SAE, LanguageModelSAETrainingRunner
from sae_lens.analysis.compat import has_hooked_transformer
from safetensors.torch import load_file, save_file

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main

from support import tiny
from support.stand_in_hub import new_commit, repository
from support.truth import assert_same_weights, release_transcoder

TOKENS = torch.randint(22, 256, (2, 9), generator=torch.Generator().manual_seed(0))
PLAIN = "AutoModelForCausalLM"
ALLOW = r"allow_other_model\(model\)"


def train(cfg, **overrides):
    return LanguageModelSAETrainingRunner(cfg, **overrides).run()


@pytest.fixture
def short(settings_for):
    return lambda sae=None, **changes: settings_for(sae, **{"training_tokens": 512} | changes)


@pytest.mark.parametrize("name", tiny.MLPS)
def test_its_own_model_is_known_in_every_class_and_dtype(name, short, model_folder):
    transcoder = train(short(model_name=model_folder(name)))
    kinds = [PLAIN, "TransformerBridge"]
    kinds += ["HookedTransformer"] * (
        has_hooked_transformer() and name in ("gpt2", "llama", "qwen2", "qwen3")
    )
    other = tiny.save_model(name, Path("other").absolute(), seed=1)
    for kind in kinds:
        for dtype in ("float32", "bfloat16", "float16"):
            assert slt.splice(slt.load_model(model_folder(name), "cpu", dtype, kind), transcoder)
        with pytest.raises(ValueError, match=f"has other weights.*{ALLOW}"):
            slt.splice(slt.load_model(str(other), "cpu", model_class_name=kind), transcoder)
    assert slt.splice(tiny.model(name), transcoder)


def test_the_fingerprint_is_the_same_in_bf16_and_serves_after_float16(short, llama):
    def trained_in(dtype):
        return train(short(model_from_pretrained_kwargs={"dtype": dtype}, output_path=None))

    full, half = (trained_in(d).cfg.metadata.model_fingerprint for d in ("float32", "bfloat16"))
    assert full == half and 0 < len(full) < 40
    assert slt.splice(llama, trained_in("float16"))


@pytest.mark.parametrize(
    ("name", "options"), [("qwen3_5", {"center_unembed": False}), ("gpt2", {"no_processing": True})]
)
def test_a_bridge_in_compatibility_mode_is_still_its_model(name, options, short, model_folder):
    model = slt.load_model(model_folder(name), "cpu")
    model.enable_compatibility_mode(**options)
    assert slt.splice(model, train(short(model_name=model_folder(name))))


@pytest.mark.parametrize(
    "part",
    [
        "embed_tokens",
        "layers.0.self_attn.v_proj",
        "layers.1.mlp.down_proj",
        "layers.1.post_attention_layernorm",
    ],
)
def test_a_light_fine_tuning_of_one_weight_is_noticed(part, short):
    transcoder, model = train(short()), tiny.model("llama")
    model.model.layers[2].mlp.up_proj.weight.data *= 2  # which changes neither x nor y
    assert slt.splice(model, transcoder)
    weight = model.model.get_submodule(part).weight.data
    weight *= 1 + 0.01 * torch.randn_like(weight)
    with pytest.raises(ValueError, match="has other weights"):
        slt.splice(model, transcoder)


def test_other_edits_of_the_weights_are_noticed(short):
    transcoder, models = train(short()), [tiny.model("llama") for _ in range(5)]
    first, second = models[0].model.layers[:2]
    first.mlp, second.mlp = second.mlp, first.mlp
    models[1].model.embed_tokens.weight.data[100:] += 0.1
    models[2].model.layers[1].mlp.up_proj.weight.data[24:] = 0
    models[3].bfloat16().half().model.layers[1].mlp.down_proj.weight.data *= 2
    models[4].half().model.layers[1].post_attention_layernorm.weight.data.fill_(1)
    for model in models:
        with pytest.raises(ValueError, match="has other weights"):
            slt.splice(model, transcoder)
    assert slt.splice(tiny.model("llama").half().float(), transcoder)
    assert slt.splice(tiny.model("llama").bfloat16().half(), transcoder)


def test_an_attached_transcoder_is_no_part_of_the_model(short, model_folder):
    lower, upper = train(short({"layers": [0, 2]}, hook_name="blocks.0.mlp")).values()
    model = slt.load_model(model_folder(), "cpu")
    with model.saes([lower]):
        assert slt.splice(model, upper)


def test_every_way_in_refuses_until_the_one_call(short):
    transcoder = train(short())
    model = slt.load_model(str(tiny.save_model("llama", Path("other"), seed=1)), "cpu")
    pairs = [slt.Pair(str(i), [5, i, 7], [6, i, 7], i > 1) for i in range(4)]
    calls = [
        lambda: slt.evaluate(model, transcoder, TOKENS),
        lambda: slt.steer(model, transcoder, {1: 1.0}),
        lambda: slt.read_features(model, transcoder, TOKENS),
        lambda: slt.profile_features(model, transcoder, [1], TOKENS),
        lambda: slt.trace_circuit(model, transcoder, TOKENS[0], lambda logits: logits[0, -1, 0]),
        lambda: slt.explain(model, pairs, 7, transcoder, layer=2, screen=False),
        lambda: model.run_with_saes(TOKENS, saes=[transcoder]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=ALLOW):
            call()
    assert slt.allow_other_model(model) is model
    assert all(call() is not None for call in calls)


@pytest.mark.parametrize("to", ["sae_lens", "release", "sparsify"])
def test_the_identity_survives_a_conversion(to, short, llama):
    converted = slt.load_transcoder(slt.convert(train(short()), "converted", to))
    assert slt.splice(llama, converted)
    with pytest.raises(ValueError, match="has other weights"):
        slt.splice(tiny.model("llama", seed=1), converted)


@pytest.mark.parametrize("known", [{"model_type": "qwen3"}, {"model_name": "Qwen/Qwen3-8B"}])
def test_without_a_fingerprint_the_family_decides(known, llama):
    transcoder, _ = release_transcoder()
    vars(transcoder.cfg.metadata).update(known)
    assert slt.splice(tiny.model("qwen3"), transcoder)
    with pytest.raises(ValueError, match=f"a llama model, not a qwen3 one.*{ALLOW}"):
        slt.splice(llama, transcoder)


def test_a_vector_knows_its_model(llama):
    pairs = [slt.Pair(str(i), [5, i, 7], [6, i, 7], i > 1) for i in range(4)]
    slt.explain(llama, pairs, 7, layer=2, screen=False, n_examples=0).save("why")
    vector, other = slt.Vector.load("why/vector.safetensors"), tiny.model("llama", seed=1)
    other.tokenizer = tiny.tokenizer()
    assert slt.add_vector(tiny.model("llama"), vector)
    with pytest.raises(ValueError, match=f"The vector is for .*{ALLOW}"):
        slt.add_vector(other, vector)
    with pytest.raises(ValueError, match="The vector is for"):
        slt.score_vector(slt.Contrast(other, pairs, 7), vector, screen=False)


@pytest.fixture
def early():
    """The folder of org/model's branch step1000, whose weights are not main's."""
    with repository("org/model") as latest:
        tiny.save_model("llama", latest, seed=1)
        yield tiny.save_model("llama", new_commit(latest, "step1000"))


def test_commands_and_fine_tuning_load_the_revision(early, short, files, llama, capsys):
    revision = {"model_from_pretrained_kwargs": {"revision": "step1000"}}
    transcoder = train(short(model_name="org/model", **revision))
    assert transcoder.cfg.metadata.model_revision == early.name
    command = ["eval", "output", "--data", files["held_out"], "--json", "--no_losses"]

    def explained(*flags):
        capsys.readouterr()
        assert main([*command, *flags]) == 0
        return json.loads(capsys.readouterr().out)[0]["variance_explained"]

    right = slt.evaluate(llama, transcoder, files["held_out"]).variance_explained
    assert explained() == explained("--model", "org/model") == pytest.approx(right, abs=1e-4)
    assert main([*command, "--revision", "main"]) == 1
    assert "--allow_other_model" in capsys.readouterr().err
    assert explained("--revision", "main", "--allow_other_model") < right - 0.3
    with pytest.raises(ValueError, match=f'load_model\\("org/model", revision="{early.name}"\\)'):
        slt.splice(slt.load_model("org/model", "cpu"), transcoder)

    tuning = {"from_pretrained_path": "output", "model_name": "gelu-2l", "output_path": None}
    assert train(short(**tuning)).cfg.metadata.model_revision == early.name
    tuning["model_from_pretrained_kwargs"] = {"revision": "main"}
    with pytest.raises(ValueError, match=r"has other weights.*--allow_other_model"):
        train(short(**tuning))
    moved = train(short({"allow_other_model": True}, **tuning))
    assert slt.splice(slt.load_model("org/model", "cpu"), moved)


def test_an_earlier_versions_result_has_its_revision_among_its_settings(early, short):
    train(short(model_name="org/model", model_from_pretrained_kwargs={"revision": "step1000"}))
    config = json.loads((file := Path("output/cfg.json")).read_text())
    del config["metadata"]["model_revision"], config["metadata"]["model_fingerprint"]
    file.write_text(json.dumps(config))
    old = slt.load_transcoder("output")
    assert slt.splice(slt.load_model("org/model", "cpu", revision="step1000"), old)
    with pytest.raises(ValueError, match="at revision step1000"):
        slt.splice(slt.load_model("org/model", "cpu"), old)
    tuned = train(short(from_pretrained_path="output", model_name="gelu-2l", output_path=None))
    assert tuned.cfg.metadata.model_revision == early.name


@pytest.mark.parametrize("options", [{}, {"revision": "main"}])
def test_a_run_resumes_on_its_commit_after_the_branch_has_moved(options, short):
    short = partial(short, model_from_pretrained_kwargs=options)
    with repository("org/model") as first:
        tiny.save_model("llama", first)
        unbroken = train(short(model_name="org/model", n_checkpoints=1, output_path=None))
        tiny.save_model("llama", new_commit(first, "main"), seed=1)
        resumed = train(short(model_name="org/model", resume_from_checkpoint="checkpoints"))
    assert_same_weights(resumed, unbroken)
    assert resumed.cfg.metadata.model_revision == first.name


def test_a_run_resumes_on_its_own_weights_wherever_they_are(short):
    names = {"a": ("llama", 0), "b": ("qwen3", 0), "c": ("llama", 1)}
    for folder, (name, seed) in names.items():
        tiny.save_model(name, Path(folder, "model"), seed)
    unbroken = train(short(model_name="a/model", n_checkpoints=1, output_path=None))

    def resume(name, sae=None):
        cfg = short(sae, model_name=name, resume_from_checkpoint="checkpoints", output_path=None)
        return train(cfg)

    for name, cause in {"b/model": "a qwen3 model", "c/model": "has other weights"}.items():
        with pytest.raises(
            ValueError, match=f"The checkpoint is for.*{cause}.*--allow_other_model"
        ):
            resume(name)
    assert resume("c/model", {"allow_other_model": True}).cfg.metadata.model_name == "c/model"
    shutil.copytree("a/model", "elsewhere")
    assert_same_weights(resume("elsewhere"), unbroken)
    train(short(model_name="c/model", n_checkpoints=1, output_path=None))  # a later one of a sweep
    assert_same_weights(resume("a/model"), unbroken)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weights: {"model.norm.weight": weights["model.norm.weight"]},
        lambda weights: {
            k: v for k, v in weights.items() if k != "model.layers.0.mlp.up_proj.weight"
        },
        lambda weights: weights | {"model.layers.1.mlp.up_proj.weight": torch.ones(3, 3)},
    ],
)
def test_missing_weights_are_refused(spoil, files, capsys):
    file = tiny.save_model("llama", Path("model")) / "model.safetensors"
    save_file(spoil(load_file(file)), file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"weights of model are missing.*would be random"):
        slt.load_model("model", "cpu")
    flags = ["--model_name", "model", "--layers", "1", "--dataset_path", files["prose"]]
    assert main(["train", *flags, "--log_to_wandb", "False", "--training_tokens", "4096"]) == 1
    assert "are missing" in capsys.readouterr().err


def test_mistral_does_not_take_its_embedding_for_a_missing_unembedding():
    folder = tiny.save_model("mistral3", Path("model"))
    for shard in folder.glob("model-*.safetensors"):
        save_file({k: v for k, v in load_file(shard).items() if "lm_head" not in k}, shard)
    with pytest.raises(ValueError, match=r"such as lm_head\.weight"):
        slt.load_model("model", "cpu")


@pytest.mark.parametrize("kind", [PLAIN, "TransformerBridge", "HookedTransformer"])
def test_the_tokenizer_comes_from_the_models_cache_and_revision(kind):
    if kind == "HookedTransformer" and not has_hooked_transformer():
        pytest.skip("needs TransformerLens 3")
    name = "Qwen/Qwen3-0.6B"  # HookedTransformer takes only the names that it knows
    with repository(name, cache="cache") as latest:
        tiny.save_model("qwen3", latest)
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<early>"])
        tokenizer.save_pretrained(tiny.save_model("qwen3", new_commit(latest, "early")))
        model = slt.load_model(
            name, "cpu", model_class_name=kind, cache_dir="cache", revision="early"
        )
        result = slt.evaluate(model, release_transcoder()[0], ["<early>ab"], losses=False)
    assert result.n_tokens == 3


@pytest.mark.parametrize(("name", "starts_with"), [("mistral3", [1]), ("llama", [tiny.BOS])])
def test_a_bridge_adds_bos_once(name, starts_with, model_folder):
    model = slt.load_model(model_folder(name), "cpu")
    plain = model.tokenizer("ab", add_special_tokens=False)["input_ids"]
    assert model.to_tokens("ab")[0].tolist() == starts_with + plain
    assert model.to_tokens("ab", prepend_bos=False)[0].tolist() == plain


def test_saelenss_summed_cross_layer_release_can_only_be_read(
    model_folder, settings_for, monkeypatch
):
    from sae_lens.loading import pretrained_sae_loaders as loaders

    tensors = {"W_enc_1": torch.randn(8, 32), "b_enc_1": torch.ones(8), "b_dec_1": torch.ones(32)}
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: shapes)
    config = {"feature_input_hook": "hook_resid_mid", "feature_output_hook": "hook_mlp_out"}
    with repository("mntss/clt-gemma-2-2b-2.5M") as remote, pytest.warns(UserWarning):
        save_file(tensors, remote / "W_enc_1.safetensors")
        save_file({"W_dec_1": torch.randn(8, 3, 32)}, remote / "W_dec_1.safetensors")
        (remote / "config.yaml").write_text(
            json.dumps(config | {"model_name": "google/gemma-2-2b"})
        )
        summed = SAE.from_pretrained("mntss-gemma-2-2b-2.5m-clt-as-per-layer", "layer_1")
    model = slt.load_model(model_folder("gemma2"), "cpu")
    assert slt.read_features(model, summed, TOKENS).code.shape == (18, 8)
    saved = slt.load_transcoder(slt.convert(summed, "saved", "sae_lens"))
    for call in (
        lambda: slt.splice(model, summed),
        lambda: slt.evaluate(model, saved, TOKENS),
        lambda: slt.ablate(model, summed, [1]),
        lambda: slt.TranscoderTrainingRunner(settings_for(), override_sae=summed),
        lambda: slt.convert(summed, "set", "circuit_tracer"),
    ):
        with pytest.raises(ValueError, match="decoders SAELens has summed"):
            call()
