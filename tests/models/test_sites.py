"""x, y and spliced logits, on every architecture and model class, against plain torch hooks."""

import subprocess

import pytest
import torch

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.points import capture

from support import tiny
from support.common import TOKENS, at_site, close, logits_of, needs_lens_3
from support.truth import at_mlp, formula, mlp_pairs, release_transcoder

LENS_MODELS = [
    *((name, "TransformerBridge") for name in tiny.MLPS),
    *(pytest.param(n, "HookedTransformer", marks=needs_lens_3) for n in ("gpt2", "llama", "qwen3")),
]
MODELS = [*LENS_MODELS, *((name, "AutoModelForCausalLM") for name in tiny.MLPS)]
ADVICE = r".*sae_lens_transcoders\.load_model\("


def spliced_by_hand(name, weights):
    model = tiny.model(name)
    with at_mlp(model, name, 1, lambda x, y: formula(weights, x, 8).float()):
        return model(TOKENS, use_cache=False).logits


@pytest.mark.parametrize(("name", "kind"), MODELS)
def test_x_y_and_spliced_logits(name, kind, model_folder, monkeypatch):
    monkeypatch.setattr(subprocess, "check_call", lambda *a, **_: pytest.fail(f"ran {a}"))
    model = slt.load_model(model_folder(name), "cpu", model_class_name=kind)
    assert not any("vis" in key for key, _ in model.named_parameters())
    x, y = mlp_pairs(tiny.model(name), TOKENS, name)
    block, seen = adapt(model).block(1), []
    transcoder, weights = release_transcoder()
    with slt.hooked(model, at_site(model, transcoder, lambda x, y: seen.extend([x, y]) or y)):
        clean = logits_of(model, TOKENS)
    close(seen, [x, y])
    close([*capture(lambda: logits_of(model, TOKENS), [block.x]), block.run_mlp(x)], [x, y])

    expected = spliced_by_hand(name, weights)
    assert (expected - clean).abs().max() > 0.05
    with slt.hooked(model, slt.splice(model, transcoder)):
        close(logits_of(model, TOKENS), expected)
    if kind != "AutoModelForCausalLM":
        close(model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, transcoder)), expected)
        close(model.run_with_saes(TOKENS, saes=[transcoder]), expected)
    assert torch.equal(logits_of(model, TOKENS), clean)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3"])
def test_a_multimodal_hugging_face_model(name):
    model, (transcoder, weights) = tiny.model(name), release_transcoder()
    with slt.hooked(model, slt.splice(model, transcoder)):
        close(model(TOKENS).logits, spliced_by_hand(name, weights))


@pytest.mark.parametrize(("name", "kind"), LENS_MODELS)
def test_generation_with_a_cache(name, kind, model_folder):
    model = slt.load_model(model_folder(name), "cpu", model_class_name=kind)
    transcoder, weights = release_transcoder()
    plain, expected = tiny.model(name), TOKENS[:1]
    with at_mlp(plain, name, 1, lambda x, y: formula(weights, x, 8).float()):
        for _ in range(6):
            best = plain(expected, use_cache=False).logits[:, -1:].argmax(-1)
            expected = torch.cat([expected, best], dim=1)
    options = {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False, "verbose": False}
    assert not torch.equal(model.generate(TOKENS[:1], **options), expected)
    for spliced in (slt.hooked(model, slt.splice(model, transcoder)), model.saes([transcoder])):
        with spliced:
            assert torch.equal(
                model.generate(TOKENS[:1], use_past_kv_cache=True, **options), expected
            )


@pytest.mark.parametrize(
    ("name", "processing", "complaint"),
    [
        ("llama", {}, "folded"),
        ("granite", {}, "folded"),
        ("mistral3", {}, "folded"),
        ("gpt2", {}, "folded"),
        ("gpt2", {"fold_ln": False}, "centred"),
        ("gpt2", {"no_processing": True}, None),
        ("llama", {"fold_ln": False, "center_unembed": False}, None),
        ("qwen3_5", {"center_unembed": False}, None),
        ("granite4", {"center_unembed": False}, None),
    ],
)
def test_a_processed_bridge_is_right_or_refused(name, processing, complaint, model_folder):
    model = slt.load_model(model_folder(name), "cpu")
    model.enable_compatibility_mode(**processing)
    transcoder, weights = release_transcoder()
    for run in (
        lambda: model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, transcoder)),
        lambda: model.run_with_saes(TOKENS, saes=[transcoder]),
    ):
        if complaint is None:
            close(run(), spliced_by_hand(name, weights))
        else:
            with pytest.raises(ValueError, match=complaint + ADVICE):
                run()


@needs_lens_3
@pytest.mark.parametrize(("fold_ln", "complaint"), [(True, "folded"), (False, "centred")])
def test_a_processed_hooked_transformer_is_refused(fold_ln, complaint, model_folder):
    model = slt.load_model(model_folder("gpt2"), "cpu", model_class_name="HookedTransformer")
    model.process_weights_(fold_ln=fold_ln)
    with pytest.raises(ValueError, match=complaint + ADVICE):
        slt.splice(model, release_transcoder()[0])


@needs_lens_3
def test_a_plain_hooked_transformer_which_has_no_hook_for_x(model_folder):
    from transformer_lens import HookedTransformer

    loaded = slt.load_model(model_folder("gpt2"), "cpu", model_class_name="HookedTransformer")
    model = HookedTransformer(loaded.cfg, loaded.tokenizer)
    model.load_state_dict(loaded.state_dict())
    transcoder, weights = release_transcoder()
    hooks = slt.splice(model, transcoder)
    close(model.run_with_hooks(TOKENS, fwd_hooks=hooks), spliced_by_hand("gpt2", weights))


@pytest.mark.parametrize(
    ("changes", "complaint"), [({"layer": 4}, "no layer 4"), ({"d": 16}, "has width 32")]
)
def test_a_wrong_layer_or_width_is_refused(changes, complaint, model_folder, llama):
    bridge, (transcoder, _) = slt.load_model(model_folder(), "cpu"), release_transcoder(**changes)
    for model in (bridge, llama):
        with pytest.raises(ValueError, match=complaint + ADVICE):
            slt.splice(model, transcoder)
    with pytest.raises(ValueError, match=complaint + ADVICE):
        bridge.run_with_saes(TOKENS, saes=[transcoder])


def test_a_bridge_that_would_ignore_its_cache_is_refused(model_folder, monkeypatch):
    versions = {"transformer-lens": "4.3.0", "transformers": "5.27.1"}
    monkeypatch.setattr("sae_lens_transcoders.models.loading.version", versions.get)
    with pytest.raises(ImportError, match="generates wrong text"):
        slt.load_model(model_folder(), "cpu")


def test_other_peoples_hooks_are_taken_at_their_word(model_folder):
    """On Granite, `hook_mlp_out` is after the residual multiplier."""
    model, (transcoder, weights) = (
        slt.load_model(model_folder("granite"), "cpu"),
        release_transcoder(),
    )
    transcoder.cfg.metadata.hook_name_out = "blocks.1.hook_mlp_out"
    plain = tiny.model("granite")
    with at_mlp(plain, "granite", 1, lambda x, y: formula(weights, x, 8).float() / 0.22):
        expected = plain(TOKENS).logits
    close(model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, transcoder)), expected)
