"""A set's figures, with all of its layers spliced in at once, against plain torch hooks."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.evaluation import evaluate, whole_model

from support import cross_layer, tiny
from support.common import DEVICES
from support.corpus import conversations
from support.cross_layer import LAYERS, by_hand
from support.truth import random_weights, save_release

TOKENS = torch.randint(256, (6, 20), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def plain_logits(tokens, layers):
    """With these layers spliced in, except at the first position."""
    model, later = tiny.model("llama"), torch.arange(tokens.shape[1]) > 0
    with by_hand(model, spliced=lambda layer: later & (layer in layers)) as seen:
        return model(tokens).logits.log_softmax(-1), seen


@pytest.mark.parametrize("device", DEVICES)
def test_each_layer_and_all_together(device, model_folder):
    model = slt.load_model(model_folder(), device, "float32")
    result = slt.evaluate(model, cross_layer.load(device), TOKENS, batch_tokens=50)
    clean, seen = plain_logits(TOKENS, [])
    p, targets = clean[:, 1:-1].flatten(0, 1), TOKENS[:, 2:].flatten()
    for layers, got in [*(([n], result[n]) for n in LAYERS), (LAYERS, result.together)]:
        q = plain_logits(TOKENS, layers)[0][:, 1:-1].flatten(0, 1)
        wanted = [F.nll_loss(p, targets), F.nll_loss(q, targets), (p.exp() * (p - q)).sum(1).mean()]
        assert [got.loss_clean, got.loss_spliced, got.kl_spliced] == pytest.approx(
            torch.stack(wanted).tolist(), rel=1e-3
        )
    assert got.top_token_agreement == pytest.approx(
        (p.argmax(1) == q.argmax(1)).float().mean().item()
    )
    assert (got.n_predictions, got.n_turns, got.call_agreement) == (len(p), 0, None)
    for layer, (y, output) in seen.items():
        y, output = y[:, 1:].flatten(0, 1), output[:, 1:].flatten(0, 1)
        unexplained = (y - output).square().sum() / (y - y.mean(0)).square().sum()
        assert 1 - result[layer].variance_explained == pytest.approx(float(unexplained), rel=1e-3)


def test_a_shared_start_is_spliced_in_every_conversation(llama, monkeypatch):
    system = {"role": "system", "content": "Look at all of the things. " * 10}
    rows = [{"messages": [system, *row["messages"][1:]]} for row in conversations(12)]
    tops, render = [], tiny.tokenizer().apply_chat_template
    for row in rows:
        prompt = torch.tensor(
            [render(row["messages"][:2], add_generation_prompt=True)["input_ids"]]
        )
        tops.append([int(plain_logits(prompt, own)[0][0, -1].argmax()) for own in ([], LAYERS)])
    clt = cross_layer.load()
    for token in set(tops[-1]):  # a random model never starts a real call
        monkeypatch.setattr(whole_model, "call_token", lambda _, token=token: token)
        got = slt.evaluate(llama, clt, rows, losses="together", outlier_factor=torch.inf)
        clean, spliced = (torch.tensor(tops) == token).T.float()
        assert got[1].kl_spliced is None and got.together.n_turns == len(rows) > 5
        assert [
            got.together.call_rate_clean,
            got.together.call_rate_spliced,
            got.together.call_agreement,
        ] == pytest.approx(torch.stack([clean, spliced, clean == spliced]).mean(1).tolist())


def test_a_sink_in_one_layer_is_left_out_of_all_that_it_writes_to(llama):
    result = slt.evaluate(llama, cross_layer.load(), TOKENS, losses=False, outlier_factor=1.4)
    n_tokens = [result[layer].n_tokens for layer in LAYERS]
    assert n_tokens == sorted(set(n_tokens), reverse=True)


def test_graph_scores_and_the_command(llama, model_folder, capsys):
    clt, prompts = cross_layer.load(), ["The hill", "A cold river"]
    options = {"losses": False, "graph_prompts": prompts, "max_nodes": 30}
    got = slt.evaluate(llama, clt, TOKENS, **options).together
    scores = [slt.attribute(llama, clt, prompt, max_nodes=30).scores for prompt in prompts]
    means = torch.tensor(scores).mean(0).tolist()
    assert [got.replacement_score, got.completeness_score] == pytest.approx(means)
    assert (got.n_graphs, got.kl_spliced) == (2, None)

    Path("rows.json").write_text(json.dumps(TOKENS.tolist()))
    Path(file := "prompts.txt").write_text("\ufeffThe hill\r\n\r\nA cold river\r\n")
    flags = ["eval", "clt", "--model", model_folder(), "--data", "rows.json", "--device", "cpu"]
    assert main([*flags, "--graph_prompts", file, "--max_nodes", "30", "--json"]) == 0
    (printed,) = json.loads(capsys.readouterr().out)
    assert [own["layer"] for own in printed["layers"]] == list(LAYERS)
    assert printed["together"]["replacement_score"] == pytest.approx(means[0], rel=1e-3)
    assert main([*flags, "--layer_losses"]) == 0
    table = capsys.readouterr().out
    assert "KL, all layers spliced in" in table and "KL, spliced alone" in table
    assert main([*flags, "--layer", "1"]) != 0 and "is missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"losses": "all"}, "losses must be"), ({"graph_prompts": "Hi"}, "a list of prompts")],
)
def test_requests_that_are_refused(options, complaint, llama):
    with pytest.raises(ValueError, match=complaint):
        slt.evaluate(llama, cross_layer.load(), TOKENS, **options)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("kind", ["text", "shared starts"])
def test_reusing_the_blocks_below_a_set_changes_nothing(name, kind, model_folder, monkeypatch):
    model = slt.load_model(model_folder(name), "cpu", model_class_name="AutoModelForCausalLM")
    upper = [
        slt.load_transcoder(save_release(f"{n}.pt", random_weights(seed=n), n, k=8)) for n in (1, 2)
    ]
    system = {"role": "system", "content": "Look at all of the things. " * 10}
    rows = [{"messages": [system, *row["messages"][1:]]} for row in conversations(12)]
    data = TOKENS if kind == "text" else rows
    fast = slt.evaluate(model, upper, data, losses="together").together
    for module in (whole_model, evaluate):
        monkeypatch.setattr(module, "lower_blocks_once", lambda *_: nullcontext())
    plain = slt.evaluate(model, upper, data, losses="together").together
    assert fast.kl_spliced > 0
    assert fast.to_dict() == {k: v and pytest.approx(v, 1e-4) for k, v in plain.to_dict().items()}
