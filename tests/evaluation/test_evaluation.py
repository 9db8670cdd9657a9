import contextlib
import itertools

import pytest
import sae_lens
import torch
import torch.nn.functional as F
from sae_lens.saes.sae import SAEMetadata

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.ops.twins import has_twin

from support import tiny
from support.common import needs_lens_3
from support.corpus import conversations
from support.truth import activations, at_mlp, formula, mlp_pairs, release_transcoder

TOKENS = torch.randint(256, (6, 20), generator=torch.Generator().manual_seed(0))
KINDS = [
    "AutoModelForCausalLM",
    "TransformerBridge",
    pytest.param("HookedTransformer", marks=needs_lens_3),
]


def variance_explained(y, prediction):
    return float(1 - (y - prediction).square().sum() / (y - y.mean(0)).square().sum())


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_every_figure_against_plain_hooks(kind, model_folder):
    plain, (transcoder, weights) = tiny.model("gpt2"), release_transcoder()
    x, y = (t[:, 1:].flatten(0, 1).double() for t in mlp_pairs(plain, TOKENS, "gpt2"))
    prediction, fired = formula(weights, x, 8), activations(weights, x, 8) != 0
    expected = {
        "n_tokens": 6 * 19,
        "variance_explained": variance_explained(y, prediction),
        "variance_explained_release": variance_explained(y.flatten(), prediction.flatten()),
        "l0": float(fired.sum(1).double().mean()),
        "silent_features": int((~fired.any(0)).sum()),
        "dense_features": int((fired.double().mean(0) > 0.1).sum()),
    }
    log_p = {}
    for name, output in {
        "clean": lambda x, y: y,
        "spliced": lambda x, y: formula(weights, x, 8).float(),
        "ablated": lambda x, y: 0 * y,
    }.items():
        with at_mlp(
            plain, "gpt2", 1, lambda x, y, f=output: torch.cat([y[:, :1], f(x, y)[:, 1:]], 1)
        ):
            log_p[name] = plain(TOKENS).logits[:, 1:-1].flatten(0, 1).log_softmax(-1)
        expected[f"loss_{name}"] = float(F.nll_loss(log_p[name], TOKENS[:, 2:].flatten()))
    for name in ("spliced", "ablated"):
        gap = log_p["clean"].exp() * (log_p["clean"] - log_p[name])
        expected[f"kl_{name}"] = float(gap.sum(1).mean())

    model = slt.load_model(model_folder("gpt2"), "cpu", model_class_name=kind).train()
    got = slt.evaluate(model, transcoder, TOKENS, batch_tokens=50).to_dict()
    assert {key: got[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert model.training


def test_batching_and_padding_change_nothing(llama):
    transcoder, _ = release_transcoder()
    rows = [row[: 5 + 3 * i].tolist() for i, row in enumerate(TOKENS)]
    alone = slt.evaluate(llama, transcoder, rows, batch_tokens=1)
    padded = [[tiny.PAD] * i + row + [tiny.PAD] * 2 for i, row in enumerate(rows)]
    together = slt.evaluate(llama, transcoder, padded)
    assert together.tokens_left_out == {"first_position": 6, "padding": 12}
    for key in ("n_tokens", "variance_explained", "l0", "loss_spliced", "kl_ablated"):
        assert getattr(together, key) == pytest.approx(getattr(alone, key), rel=1e-4)


def test_attention_sinks_are_left_out_and_counted():
    model, (transcoder, weights) = tiny.model("llama"), release_transcoder()
    model.tokenizer = tiny.tokenizer()
    model.model.embed_tokens.weight.data[260] *= 2000
    tokens = TOKENS.clone()
    tokens[:, 7] = 260
    result = slt.evaluate(model, transcoder, tokens, losses=False)
    x, y = (t[:, [*range(1, 7), *range(8, 20)]].flatten(0, 1) for t in mlp_pairs(model, tokens))
    assert result.tokens_left_out["outlier"] == 6
    assert result.variance_explained == pytest.approx(
        variance_explained(y, formula(weights, x, 8)), 1e-4
    )
    assert result.loss_clean is None


@torch.no_grad()
@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "skip_transcoder"},
        {"architecture": "jumprelu_skip_transcoder"},
        {"architecture": "topk_skip_transcoder", "k": 4},
        {"architecture": "topk_transcoder", "k": 4, "rescale_acts_by_decoder_norm": True},
    ],
)
def test_any_of_saelenss_transcoders(settings, llama):
    sizes = {"d_in": 32, "d_out": 32, "d_sae": 64, "apply_b_dec_to_input": False}
    transcoder = sae_lens.SAE.from_dict(sizes | settings)
    transcoder.cfg.metadata = SAEMetadata(
        hook_name="blocks.1.mlp.hook_in", hook_name_out="blocks.1.hook_mlp_out"
    )
    for weight in transcoder.parameters():
        weight.normal_(std=0.3)
    x, y = (t[:, 1:].flatten(0, 1) for t in mlp_pairs(llama, TOKENS))
    result = slt.evaluate(llama, transcoder, TOKENS, losses=False)
    assert result.variance_explained == pytest.approx(variance_explained(y, transcoder(x)), 1e-4)
    assert result.l0 == pytest.approx(float(transcoder.encode(x).count_nonzero()) / len(x))


def test_an_endless_stream_is_read_only_as_far_as_asked(llama):
    def endless():
        for seed in itertools.count():
            yield from conversations(3, seed)

    result = slt.evaluate(llama, release_transcoder()[0], endless(), max_tokens=600, losses=False)
    assert 600 <= result.n_tokens < 600 + 300


def test_refusals(llama, files):
    transcoder, _ = release_transcoder()
    with pytest.raises(ValueError, match="has 0 tokens"):
        slt.evaluate(llama, transcoder, [""])
    with pytest.raises(ValueError, match="cannot name files"):
        slt.evaluate(llama, transcoder, [files["prose"]])


@pytest.mark.parametrize("kind", ["TransformerBridge", "AutoModelForCausalLM"])
@pytest.mark.parametrize("name", ["gpt2", "qwen3_5_text", "granite4", "gemma2"])
def test_lower_blocks_run_once_and_the_figures_stay(name, kind, model_folder, monkeypatch):
    model = slt.load_model(model_folder(name), "cpu", model_class_name=kind)
    tokens, transcoder, passes = torch.randint(256, (4, 16)), release_transcoder(layer=2)[0], []
    adapt(model).block(0).mlps[0].register_forward_hook(lambda *_: passes.append(1))
    with slt.hooked(model, slt.add_vector(model, slt.Vector(torch.randn(32), 2), positions="all")):
        fast = slt.evaluate(model, transcoder, tokens)
        assert len(passes) == 1
        monkeypatch.setattr(
            "sae_lens_transcoders.evaluation.evaluate.lower_blocks_once",
            lambda *_: contextlib.nullcontext(),
        )
        assert slt.evaluate(model, transcoder, tokens) == fast and len(passes) == 4


def test_no_feature_is_called_dead_on_little_text(llama):
    transcoder, _ = release_transcoder()
    transcoder.b_enc.data[:5] = -1e3
    few, many = (
        slt.evaluate(llama, transcoder, torch.randint(256, (n, 101)), losses=False)
        for n in (10, 100)
    )
    assert few.dead_features is None and few.silent_features >= 5
    assert many.dead_features == many.silent_features >= 5


@pytest.mark.parametrize("d", [32, 300])
def test_twins_are_those_that_all_pairs_show(d):
    rows = torch.randn(3000, d)
    noise = torch.linspace(0.02, 0.3, 600)[:, None] * torch.randn(600, d)
    rows[2400:] = 3 * (rows[torch.randint(300, (600,))] + noise)
    rows[500:502] = 0
    units = F.normalize(rows.double(), dim=1)
    expected = (units @ units.T).fill_diagonal_(0).amax(1) > 0.99
    assert torch.equal(has_twin(rows), expected) and 300 < expected.sum() < 800


def test_the_share_with_a_twin_is_reported(llama):
    transcoder, _ = release_transcoder()
    transcoder.W_dec.data[:12] = transcoder.W_dec.data[12:24] * 2
    assert slt.evaluate(llama, transcoder, TOKENS, losses=False).twin_share == 24 / 96
