"""The transcoders that SAELens lists, from stand-in files through its real loaders."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import yaml
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from safetensors.torch import save_file

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.models.loading import hub_name

from support import tiny
from support.common import TOKEN, made_up_pairs
from support.runs import JumpReLU, ReLU
from support.stand_in_hub import repository
from support.truth import activations, random_weights, release_transcoder

TOKENS = torch.randint(256, (4, 16), generator=torch.Generator().manual_seed(0))
WEIGHTS = random_weights() | {"b_enc": random_weights()["b_enc"] + 1.5}
THRESHOLD, SKIP = torch.linspace(0, 0.6, 96), 0.1 * torch.arange(32.0).outer(torch.ones(32)).sin()


def qwen3(remote, path, monkeypatch):
    save_file(WEIGHTS, remote / path)
    (remote / "config.yaml").write_text("model_name: Qwen/Qwen3-8B")
    sizes = {"d_model": 32, "d_feature": 96, "batch_size": 8192}
    (remote / "wandb-config.yaml").write_text(
        yaml.dump({k: {"value": v} for k, v in sizes.items()})
    )


def gemma_scope(remote, path, monkeypatch):
    (remote / path).mkdir(parents=True)
    tensors = WEIGHTS | {"W_enc": WEIGHTS["W_enc"].T, "threshold": THRESHOLD}
    np.savez(remote / path / "params.npz", **{k: v.numpy() for k, v in tensors.items()})
    # Its loader takes the widths from the names, so these are the one thing changed.
    listed = get_pretrained_saes_directory()["gemma-scope-2b-pt-transcoders"]
    monkeypatch.setattr(listed, "config_overrides", {"d_in": 32, "d_out": 32, "d_sae": 96})


def gemma_scope_2(remote, path, monkeypatch):
    (remote / path).mkdir(parents=True)
    tensors = {name.lower(): tensor for name, tensor in WEIGHTS.items()} | {"threshold": THRESHOLD}
    tensors |= {"w_enc": WEIGHTS["W_enc"].T.contiguous(), "affine_skip_connection": SKIP}
    save_file(tensors, remote / path / "params.safetensors")
    config = {"architecture": "jump_relu", "model_name": "gemma-3-4b-pt", "affine_connection": True}
    (remote / path / "config.json").write_text(json.dumps(config))
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: shapes)


RELEASES = {
    "qwen3": ("mwhanna-qwen3-8b-transcoders", qwen3),
    "gemma2": ("gemma-scope-2b-pt-transcoders", gemma_scope),
    "gemma3_text": ("gemma-scope-2-270m-pt-transcoders-all", gemma_scope_2),
    "gemma3": ("gemma-scope-2-4b-pt-transcoders-all", gemma_scope_2),
}


class Truth:
    """Each release's site and formula, spelled out on the Hugging Face model."""

    def __init__(self, name):
        self.name, self.model = name, tiny.model(name)
        self.block = self.model.get_submodule(tiny.MLPS[name].format(1).removesuffix(".mlp"))

    def activations(self, x):
        acts = activations(WEIGHTS, x).float()
        return acts if self.name == "qwen3" else acts * (acts > THRESHOLD)

    def output(self, x):
        skip = x @ SKIP if "gemma3" in self.name else 0
        return self.activations(x) @ WEIGHTS["W_dec"] + WEIGHTS["b_dec"] + skip

    @contextmanager
    def editing(self, edit):
        block, seen = self.block, []
        if self.name == "gemma2":  # the normalised residual stream, before the gain
            reader = block.pre_feedforward_layernorm
            read = lambda _, args: seen.append(torch.rms_norm(args[0], [32], eps=reader.eps))  # noqa: E731
        else:
            reader, read = block.mlp, lambda _, args: seen.append(args[0])
        writer = getattr(block, "post_feedforward_layernorm", block.mlp)
        with (
            reader.register_forward_pre_hook(read),
            writer.register_forward_hook(lambda _, __, y: edit(seen.pop(), y)),
        ):
            yield

    def logits(self, edit, tokens=TOKENS):
        with torch.no_grad(), self.editing(edit):
            return self.model(tokens, use_cache=False).logits

    def pairs(self, tokens=TOKENS):
        seen = []
        self.logits(lambda x, y: seen.extend([x, y]), tokens)
        return seen


@pytest.fixture(params=RELEASES)
def listed(request, model_folder, monkeypatch):
    release, write = RELEASES[request.param]
    lookup = get_pretrained_saes_directory()[release]
    sae_id = next(
        one for one in lookup.saes_map if f"{one}_".startswith("layer_1_") or "layer_1/" in one
    )
    with repository(lookup.repo_id) as remote:
        write(remote, lookup.saes_map[sae_id], monkeypatch)
        model = slt.load_model(model_folder(request.param), "cpu")
        source = f"{release}/{sae_id}"
        yield model, slt.load_transcoder(source), Truth(request.param), source


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=2e-4)


def test_splicing_and_ablating_at_their_own_site(listed):
    model, transcoder, truth, _ = listed
    for hooks, edit in [
        (slt.splice(model, transcoder), lambda x, y: truth.output(x)),
        (
            slt.ablate(model, transcoder, [3, 7]),
            lambda x, y: y - truth.activations(x)[..., [3, 7]] @ WEIGHTS["W_dec"][[3, 7]],
        ),
    ]:
        close(model.run_with_hooks(TOKENS, fwd_hooks=hooks), truth.logits(edit))


def test_evaluating_and_profiling_at_their_own_site(listed, capsys):
    model, transcoder, truth, source = listed
    x, y = (t[:, 1:].flatten(0, 1) for t in truth.pairs())
    explained = 1 - (y - truth.output(x)).square().sum() / (y - y.mean(0)).square().sum()
    (profile,) = slt.profile_features(model, transcoder, [3], TOKENS).profiles
    assert profile.max_activation == pytest.approx(
        truth.activations(x)[:, 3].max().item(), rel=1e-4
    )

    with open("rows.json", "w") as file:  # noqa: PTH123
        json.dump(TOKENS.tolist(), file)
    name = model.original_model.name_or_path
    assert main(["eval", source, "--model", name, "--data", "rows.json", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert result["variance_explained"] == pytest.approx(explained.item(), rel=1e-3)


def test_explaining_at_their_own_site(listed):
    model, transcoder, truth, _ = listed
    pairs = made_up_pairs()
    result = slt.explain(model, pairs, TOKEN, transcoder, layer=2, screen=False, n_examples=1)
    top, formation = result.features[0], result.formation

    def mean(figure, held_out):
        prompts = [torch.tensor([pair.clean]) for pair in pairs if pair.held_out == held_out]
        return float(sum(map(figure, prompts)) / len(prompts))

    def ablation(x, y):
        y[0, -1] -= truth.activations(x)[0, -1, top.feature] * WEIGHTS["W_dec"][top.feature]

    def change(prompt):
        ablated, plain = truth.logits(ablation, prompt), truth.logits(lambda x, y: y, prompt)
        return (ablated - plain)[0, -1, TOKEN]

    activation = mean(lambda p: truth.activations(truth.pairs(p)[0])[0, -1, top.feature], False)
    assert top.clean == pytest.approx(activation, abs=1e-4)
    share = result.checks[0].ablate_clean.logit.value
    assert abs(share * result.logit_gap.value) == pytest.approx(abs(mean(change, True)), abs=1e-3)
    total = formation.embedding + sum(formation.attention) + sum(formation.mlp)
    assert total == pytest.approx(result.vector_norm, rel=1e-3)
    assert result.circuit.nodes


def test_explain_refuses_an_output_that_is_normed_before_it_is_written(model_folder):
    model = slt.load_model(model_folder("gemma2"), "cpu")
    with pytest.raises(ValueError, match="no fixed write along a vector"):
        slt.explain(model, made_up_pairs(), TOKEN, release_transcoder()[0], screen=False)


def test_their_names_and_slips_in_them():
    assert hub_name("gemma-2-2b") == "google/gemma-2-2b"
    with pytest.raises(OSError, match="mean mwhanna-qwen3-8b-transcoders/layer_24"):
        slt.load_transcoder("mwhana-qwen3-8b-transcoder/layer_24")
    with pytest.raises(ValueError, match=r"Did you mean layer_24\?"):
        slt.load_transcoder("mwhanna-qwen3-8b-transcoders/Layer24")


def test_fine_tuning_at_their_own_site(listed, settings_for):
    model, transcoder, truth, _ = listed
    kind = ReLU if truth.name == "qwen3" else JumpReLU
    sizes = {"train_batch_size_tokens": 60, "context_size": 16, "activations_mixing_fraction": 0}
    cfg = settings_for(kind(), model_name=model.original_model.name_or_path, lr=1e-12, **sizes)
    runner = slt.TranscoderTrainingRunner(cfg, override_dataset=TOKENS, override_sae=transcoder)
    ((_, xs, ys),) = runner.store.next_batch()
    for got, wanted in zip((*xs, *ys), truth.pairs(), strict=True):
        close(got, wanted[:, 1:].flatten(0, 1))
    runner.run()
    spliced = model.run_with_hooks(
        TOKENS, fwd_hooks=slt.splice(model, slt.load_transcoder("output"))
    )
    close(spliced, truth.logits(lambda x, y: truth.output(x)))
    transcoder.cfg.metadata.hook_name, cfg.output_path = "blocks.1.hook_resid_pre", None
    with pytest.raises(ValueError, match="We train from an MLP's input, or the stream before it"):
        slt.TranscoderTrainingRunner(cfg, override_sae=transcoder)


def test_a_site_that_is_not_ours_is_not_attributed_unseen(listed):
    model, transcoder, truth, _ = listed
    if truth.name == "gemma2":
        seen = (contrast := slt.Contrast(model, made_up_pairs(), TOKEN)).observe(sweep=False)
        with pytest.raises(ValueError, match="which was not observed"):
            slt.Attribution(seen, contrast.fit_vector(seen, 2), {1: transcoder}, 1.0)


def test_promoted_tokens_pass_through_gemmas_second_norm(model_folder):
    plain, (transcoder, weights) = tiny.model("gemma2"), release_transcoder()
    gains = (1 + plain.model.layers[1].post_feedforward_layernorm.weight) * (
        1 + plain.model.norm.weight
    )
    best = (plain.lm_head.weight[:261] @ (gains * weights["W_dec"][3])).topk(8).indices
    page = slt.profile_features(
        slt.load_model(model_folder("gemma2"), "cpu"), transcoder, [3], TOKENS
    )
    assert page.profiles[0].promotes == [tiny.tokenizer().decode([token]) for token in best]


def test_an_input_hook_that_does_not_fire_in_time_is_named(model_folder):
    model, (transcoder, _) = slt.load_model(model_folder(), "cpu"), release_transcoder()
    transcoder.cfg.metadata.hook_name = "blocks.1.hook_resid_post"
    with pytest.raises(ValueError, match="does not fire between"):
        model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, transcoder))
