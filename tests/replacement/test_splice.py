"""`splice` and `run_with_saes` under error terms, gradients, other hooks and other dtypes."""

import pytest
import torch

import sae_lens_transcoders as slt

from support import tiny
from support.common import TOKENS, close, needs_lens_3
from support.truth import activations, at_mlp, formula, release_transcoder


@pytest.fixture(params=["TransformerBridge", pytest.param("HookedTransformer", marks=needs_lens_3)])
def model(request, model_folder):
    return slt.load_model(model_folder("gpt2"), "cpu", model_class_name=request.param)


@pytest.fixture(params=["splice", "run_with_saes"])
def run(request, model):
    def run(transcoder, error_term=False, hooks=()):
        if request.param == "splice":
            hooks = [*slt.splice(model, transcoder, error_term), *hooks]
            return model.run_with_hooks(TOKENS.to(model.cfg.device), fwd_hooks=hooks)
        with model.saes([transcoder], use_error_term=error_term):
            return model.run_with_hooks(TOKENS.to(model.cfg.device), fwd_hooks=list(hooks))

    return run


def by_hand(edit):
    plain = tiny.model("gpt2")
    with at_mlp(plain, "gpt2", 1, lambda x, y: edit(x, y).float()):
        return plain, plain(TOKENS).logits


@pytest.mark.parametrize("with_gradients", [True, False])
def test_the_error_term_gives_the_models_own_output_bit_for_bit(model, with_gradients):
    hooks = slt.splice(model, release_transcoder()[0], error_term=True)
    with torch.set_grad_enabled(with_gradients):
        assert torch.equal(model.run_with_hooks(TOKENS, fwd_hooks=hooks), model(TOKENS))


@pytest.mark.parametrize("error_term", [False, True])
def test_gradients(model, run, error_term):
    transcoder, weights = release_transcoder()
    weights = {name: weight.requires_grad_() for name, weight in weights.items()}

    def edit(x, y):
        output = formula(weights, x, 8)
        return output + (y - output).detach() if error_term else output

    plain, logits = by_hand(edit)
    logits[:, -1, 5].sum().backward()
    positions = next(w for w in model.parameters() if w.shape == (512, tiny.D_MODEL))
    run(transcoder, error_term)[:, -1, 5].sum().backward()

    close(positions.grad, plain.transformer.wpe.weight.grad)
    for name, weight in transcoder.named_parameters():
        close(weight.grad.T if name == "W_enc" else weight.grad, weights[name].grad)


def test_an_edit_of_the_features_is_not_undone_by_the_error_term(run):
    transcoder, weights = release_transcoder()
    feature = int(weights["b_enc"].argmax())
    keep = torch.arange(96) != feature
    with transcoder.hooks(fwd_hooks=[("hook_sae_acts_post", lambda acts, hook: acts * keep)]):
        logits = run(transcoder, error_term=True)
    _, expected = by_hand(
        lambda x, y: y - activations(weights, x, 8)[..., [feature]] * weights["W_dec"][feature]
    )
    close(logits, expected)


def test_a_later_edit_of_x_reaches_the_transcoder(run):
    transcoder, weights = release_transcoder()
    logits = run(transcoder, hooks=[("blocks.1.mlp.hook_in", lambda x, hook: 2 * x)])
    close(logits, by_hand(lambda x, y: formula(weights, 2 * x, 8))[1])


@pytest.mark.parametrize("error_term", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bf16_model_with_a_float32_transcoder_on_the_cpu(model, run, error_term, device):
    transcoder, _ = release_transcoder(k=0)
    expected = run(transcoder, error_term)
    model.to(torch.bfloat16).to(device)
    logits = run(transcoder, error_term)
    logits.float().square().sum().backward()
    assert (logits.dtype, transcoder.dtype) == (torch.bfloat16, torch.float32)
    assert (logits.cpu() - expected).norm() < 0.05 * expected.norm()
    assert transcoder.W_enc.grad.any()


def test_features_can_be_cached_and_nothing_is_left_behind(model):
    transcoder, weights = release_transcoder()
    before = transcoder.cfg.metadata.to_dict()
    _, cache = model.run_with_cache_with_saes(TOKENS, saes=[transcoder])
    acts = next(cache[name] for name in cache if name.endswith("hook_sae_acts_post"))
    close(acts, activations(weights, cache["blocks.1.mlp.hook_in"], 8).float())
    model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, transcoder))
    point = model.blocks[1].mlp.hook_in
    assert not point._forward_hooks and not point._forward_pre_hooks
    assert transcoder.cfg.metadata.to_dict() == before


def test_splicing_over_an_attached_transcoder_is_refused(model):
    transcoder, _ = release_transcoder()
    with model.saes([transcoder]), pytest.raises(ValueError, match="reset_saes"):
        slt.splice(model, transcoder)
