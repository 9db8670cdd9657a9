"""Decoders that no table names, against plain torch hooks that spell out each one's site."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
import torch.nn.functional as F

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.fingerprint import fingerprint
from sae_lens_transcoders.models.kinds import adapt

from support import tiny
from support.common import KINDS, TOKEN, TOKENS, close, logits_of, made_up_pairs, needs_lens_3
from support.runs import train
from support.truth import formula, release_transcoder

# A block's path, the module that reads x, and the modules whose outputs add up to y.
SITES = {
    "gpt_neox": ("gpt_neox.layers.1", "mlp", ["mlp"]),
    "phi": ("model.layers.1", "mlp", ["mlp"]),
    "phi3": ("model.layers.1", "mlp", ["mlp"]),
    "olmo": ("model.layers.1", "mlp", ["mlp"]),
    "olmo2": ("model.layers.1", "mlp", ["mlp"]),
    "mixtral": ("model.layers.1", "mlp", ["mlp"]),
    "gpt_oss": ("model.layers.1", "mlp", ["mlp"]),
    "granite4_experts": ("model.layers.1", "block_sparse_moe", ["block_sparse_moe", "shared_mlp"]),
    "opt": ("model.decoder.layers.1", "fc1", ["fc2"]),
    "bloom": ("transformer.h.1", "mlp", ["mlp.dense_4h_to_h"]),
    "falcon": ("transformer.h.1", "mlp", ["mlp"]),
    "bamba": ("model.layers.1", "feed_forward", ["feed_forward"]),
}
MODELS = [
    *((name, kind) for name in SITES for kind in KINDS[:2]),
    pytest.param("gpt_neox", "HookedTransformer", marks=needs_lens_3),
]


@contextmanager
def replacing(plain, name, function):
    """y becomes `function(x)`. Gives a list that gets x and the original y."""
    block, reader, writers = SITES[name]
    seen, parts = [], []

    def write(_, __, output):
        y = output[0] if isinstance(output, tuple) else output
        parts.append(y.clone())
        new = torch.zeros_like(y)
        if len(parts) % len(writers) == 0:
            seen.append(sum(parts[-len(writers) :]))
            new = function(seen[-2]).float().view_as(y)
        return (new, *output[1:]) if isinstance(output, tuple) else new

    with ExitStack() as stack:
        module = plain.get_submodule(f"{block}.{reader}")
        stack.enter_context(module.register_forward_pre_hook(lambda _, args: seen.append(args[0])))
        for path in writers:
            stack.enter_context(plain.get_submodule(f"{block}.{path}").register_forward_hook(write))
        yield seen


@torch.no_grad()
@pytest.mark.parametrize(("name", "kind"), MODELS)
def test_splicing_evaluating_and_identity(name, kind, model_folder):
    model, plain = (
        slt.load_model(model_folder(name), "cpu", model_class_name=kind),
        tiny.model(name),
    )
    transcoder, weights = release_transcoder()
    clean = plain(TOKENS, use_cache=False).logits
    with replacing(plain, name, lambda x: formula(weights, x, 8)) as seen:
        expected = plain(TOKENS, use_cache=False).logits
    assert (expected - clean).abs().max() > 0.02
    with slt.hooked(model, slt.splice(model, transcoder)):
        close(logits_of(model, TOKENS), expected)

    x, y = (one.view(2, 9, -1) for one in seen)
    close(adapt(model).block(1).run_mlp(x), y)
    x, y = x[:, 1:].flatten(0, 1), y[:, 1:].flatten(0, 1)
    explained = 1 - (y - formula(weights, x, 8)).square().sum() / (y - y.mean(0)).square().sum()
    loss = F.cross_entropy(clean[:, 1:-1].flatten(0, 1), TOKENS[:, 2:].flatten())
    result = slt.evaluate(model, transcoder, TOKENS)
    assert (result.variance_explained, result.loss_clean) == pytest.approx(
        (explained.item(), loss.item()), 1e-3
    )
    assert fingerprint(adapt(model), 4) == fingerprint(adapt(plain), 4)


@torch.no_grad()
@pytest.mark.parametrize("name", SITES)
def test_explain_gives_the_gaps_of_whole_passes(name, model_folder):
    """Bamba's cache is wrong in parts, and BLOOM cannot take more rows in mid-pass."""
    model = slt.load_model(model_folder(name), "cpu", model_class_name=KINDS[0])
    result = slt.explain(model, made_up_pairs(), TOKEN, layer=2, screen=False, n_examples=1)
    held_out, block = [p for p in made_up_pairs() if p.held_out], SITES[name][0]

    def mean_logit(side, push=0):
        def add(_, args):
            return torch.cat([args[0][:, :-1], args[0][:, -1:] + push], 1), *args[1:]

        with model.get_submodule(f"{block[:-1]}2").register_forward_pre_hook(add):
            runs = [model(torch.tensor([getattr(p, side)]), use_cache=False) for p in held_out]
        return sum(float(run.logits[0, -1, TOKEN]) for run in runs) / len(runs)

    gap = mean_logit("clean") - mean_logit("corrupt")
    gain = mean_logit("corrupt", result.vector.values) - mean_logit("corrupt")
    assert (result.logit_gap.value, result.sufficiency * gap) == pytest.approx(
        (gap, gain), abs=1e-3
    )


@pytest.mark.parametrize(
    "name", ["gpt_neox", "olmo2", "mixtral", "granite4_experts", "opt", "bamba"]
)
def test_training_learns_the_whole_blocks_output(name, settings_for, model_folder, files):
    transcoder = train(settings_for(model_name=model_folder(name), training_tokens=10_000))
    model = slt.load_model(model_folder(name), "cpu")
    assert slt.evaluate(model, transcoder, files["held_out"], losses=False).variance_explained > 0.4


def test_a_block_that_breaks_the_rule_is_refused():
    with pytest.raises(ValueError, match="mamba model is not supported: a block has no MLP"):
        slt.splice(tiny.model("mamba"), release_transcoder()[0])
    model = tiny.model("granite")
    model.model.layers[3].residual_multiplier = 0.3
    with pytest.raises(ValueError, match="does not simply add its MLP's output"):
        slt.splice(model, release_transcoder()[0])


def test_the_check_runs_once_and_unseen_by_a_users_hooks():
    model, lengths, passes = tiny.model("llama"), [], []
    forward = model.model.norm.forward
    model.model.norm.forward = lambda hidden: passes.append(1) or forward(hidden)
    with model.model.layers[0].register_forward_hook(
        lambda *args: lengths.append(args[2].shape[1])
    ):
        for _ in range(2):
            slt.read_features(model, release_transcoder()[0], TOKENS)
    assert (lengths, passes) == ([9, 9], [1])


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "hook", ["hook_resid_pre", "hook_resid_mid", "hook_mlp_in", "ln2.hook_normalized"]
)
def test_an_input_from_the_residual_stream(hook, name, kind, model_folder):
    model, plain = (
        slt.load_model(model_folder(name), "cpu", model_class_name=kind),
        tiny.model(name),
    )
    transcoder, weights = release_transcoder()
    transcoder.cfg.metadata.hook_name = f"blocks.1.{hook}"
    transcoder.cfg.metadata.hook_name_out = "blocks.1.hook_mlp_out"
    block, seen = plain.get_submodule(tiny.MLPS[name].format(1).removesuffix(".mlp")), []
    norm = block.ln_2 if name == "gpt2" else block.post_attention_layernorm
    (block if "pre" in hook else norm).register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    )

    def replace(*_):
        x = seen.pop()
        if "normalized" in hook:
            x = x - x.mean(-1, keepdim=True) if name == "gpt2" else x
            x = x / x.square().mean(-1, keepdim=True).sqrt()
        return formula(weights, x, 8).float()

    block.mlp.register_forward_hook(replace)
    with slt.hooked(model, slt.splice(model, transcoder)):
        close(logits_of(model, TOKENS), plain(TOKENS).logits)
