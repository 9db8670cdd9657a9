"""The fast analysis against the plain way: one whole pass, with torch hooks, for each figure."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import sae_lens
import torch
from transformers import AutoTokenizer

import sae_lens_transcoders as slt
from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.decisions import branches, intervals
from sae_lens_transcoders.decisions.generations import generations

from support import tiny
from support.common import DEVICES, LAYER, TOKEN, at_site, close, logits_of, made_up_pairs
from support.corpus import write_jsonl
from support.plain import Plain, sides
from support.truth import activations, at_mlp, mlp_pairs, release_transcoder


def assert_effect(effect, change, gap):
    got = torch.tensor([effect.logit.value, effect.margin.value])
    torch.testing.assert_close(got * gap, change, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
@pytest.mark.parametrize("name", ["gpt2", "granite", "granite4", "qwen3_5", "mistral3"])
def test_every_figure_equals_the_plain_ways(name, kind, device, model_folder, monkeypatch):
    monkeypatch.setattr(branches, "ROW_TOKEN_BUDGET", 200)
    model, plain = slt.load_model(model_folder(name), device, model_class_name=kind), Plain(name)
    pairs, (transcoder, weights) = made_up_pairs(), release_transcoder(layer=1)
    options = {"layer": LAYER, "screen": False, "sweep_verb": True, "n_examples": 1}
    result = slt.explain(model, pairs, TOKEN, [transcoder.to(device)], **options)

    clean, corrupt = sides(pairs, held_out=False)
    twins, gap = list(zip(clean, corrupt, strict=True)), plain.mean(clean) - plain.mean(corrupt)
    vector = torch.stack([plain.run(a)[1] - plain.run(b)[1] for a, b in twins]).mean(0)
    close(result.vector.values, vector)
    for points, is_verb in ((result.sweep, False), (result.verb_sweep, True)):
        assert [point.layer for point in points] == [1, 2, 3]
        for point in points:
            patched = []
            for a, b in twins:
                at = {"layer": point.layer, "position": 11 - len(a) if is_verb else -1}
                state = plain.run(a, **at)[1]
                patched.append(plain.run(b, edit=lambda _, state=state: state, **at)[0])
            assert_effect(point.effect, torch.stack(patched).mean(0) - plain.mean(corrupt), gap)

    scale, u = 0.22 if "granite" in name else 1, vector / vector.norm()
    (x, y), (x_, y_) = plain.mlp(clean, 1), plain.mlp(corrupt, 1)
    delta = (activations(weights, x, 8) - activations(weights, x_, 8)).mean(0).float()
    kappa, write = delta * (scale * weights["W_dec"] @ u), float(scale * (y - y_).mean(0) @ u)
    parts, (shares,) = result.formation, result.layers
    top = torch.tensor([feature.feature for feature in result.features[:5]])
    total = parts.embedding + sum(parts.attention) + sum(parts.mlp)
    assert total == pytest.approx(float(vector.norm()), abs=1e-3)
    assert [parts.mlp[1], shares.write, shares.features + shares.error] == pytest.approx(
        [write] * 3, abs=1e-3
    )
    assert shares.k_corrupt == pytest.approx(float(kappa[delta < 0].abs().sum()), abs=1e-3)
    close(torch.tensor([feature.kappa for feature in result.features[:5]]), kappa[top])

    clean, corrupt = sides(pairs, held_out=True)
    high, low = plain.mean(clean), plain.mean(corrupt)
    scores, gap = result.scores, high - low
    assert_effect(scores.sufficiency, plain.mean(corrupt, edit=lambda h: h + vector) - low, gap)
    assert_effect(scores.necessity, high - plain.mean(clean, edit=lambda h: h - vector), gap)

    def edited(prompts, new):
        found = []
        for i, prompt in enumerate(prompts):

            def edit(x, y, i=i):
                old = activations(weights, x[0, -1], 8)[top].float()
                y[0, -1] += (new(i, old) - old) @ weights["W_dec"][top]
                return y

            with at_mlp(plain.model, name, 1, edit):
                found.append(plain.run(prompt)[0])
        return torch.stack(found).mean(0)

    checks = {check.name: check for check in result.checks}
    of_twins = activations(weights, plain.mlp(clean, 1)[0], 8)[:, top].float()
    assert_effect(checks["top"].ablate_clean, high - edited(clean, lambda i, a: 0 * a), gap)
    assert_effect(checks["top"].swap, edited(corrupt, lambda i, a: of_twins[i]) - low, gap)
    assert_effect(checks["top"].steer_clean, high - edited(clean, lambda i, a: a - delta[top]), gap)
    active = (activations(weights, x, 8) - activations(weights, x_, 8)).any(0).nonzero().flatten()
    others = set(active.tolist()) - {feature.feature for feature in result.features}
    controls = {feature for _, feature in checks["controls"].features} if others else set()
    assert controls <= others and (controls or not others)

    tokenizer = AutoTokenizer.from_pretrained(model_folder(name))
    for got, prompt, push in zip(
        result.generations, (corrupt[0], clean[0]), (vector, -vector), strict=True
    ):
        before, after = (plain.greedy(prompt, p, tokenizer.eos_token_id) for p in (0, push))
        assert (got.before, got.after) == (tokenizer.decode(before), tokenizer.decode(after))


@pytest.mark.parametrize("name", ["gpt2", "granite4", "qwen3_5", "mistral3"])
def test_the_steered_text_is_that_of_a_plain_hook(name, model_folder):
    """The vector is long enough here to change the text."""
    model, plain = slt.load_model(model_folder(name), "cpu"), Plain(name)
    contrast, push = slt.Contrast(model, made_up_pairs(), TOKEN), 30 * torch.randn(32)
    pair, tokenizer = contrast.held_out[0], model.tokenizer
    shown = generations(contrast, slt.Vector(push, LAYER), pair)
    for got, prompt, sign in zip(shown, (pair.corrupt, pair.clean), (1, -1), strict=True):
        assert got.after == tokenizer.decode(
            plain.greedy(prompt, sign * push, tokenizer.eos_token_id)
        )
        assert "" != got.before != got.after != ""


def test_screening_and_the_choice_of_layer_use_training_pairs_alone():
    model, pairs, plain = tiny.model("llama"), made_up_pairs(90), Plain("llama")
    model.tokenizer = tiny.tokenizer()
    # Make the token's logit read the difference between the two sides.
    states = [
        torch.cat([model.model(torch.tensor([p])).last_hidden_state[:, -1] for p in prompts])
        for prompts in sides(pairs, held_out=False)
    ]
    targets = torch.tensor([6.0] * 60 + [-1.0] * 60)[:, None]
    row = torch.linalg.lstsq(torch.cat(states), targets).solution[:, 0].detach()
    model.lm_head.weight.data[TOKEN] = plain.model.lm_head.weight.data[TOKEN] = row
    flips = [plain.run(p.clean)[0][1] > 0 > plain.run(p.corrupt)[0][1] for p in pairs]
    kept = [
        sum(f for f, p in zip(flips, pairs, strict=True) if p.held_out == h) for h in (False, True)
    ]

    result = slt.explain(model, pairs, TOKEN, n_examples=0)
    assert [result.pairs["training_kept"], result.pairs["held_out_kept"]] == kept
    assert 0 < sum(kept) < 90
    recovery = [point.effect.flips.value for point in result.sweep]
    assert result.layer == 1 + next(i for i, r in enumerate(recovery) if r >= 0.9 * max(recovery))
    assert not result.features and not result.layers and result.circuit is None

    fewer = [pair for i, pair in enumerate(pairs) if not pair.held_out or i > 40]
    assert torch.equal(
        slt.explain(model, fewer, TOKEN, n_examples=0).vector.values, result.vector.values
    )
    assert slt.score_vector(slt.Contrast(model, pairs, TOKEN), result.vector) == result.scores


def test_no_contrast_is_said_in_words(llama):
    same = [slt.Pair(p.id, p.clean, p.clean, p.held_out) for p in made_up_pairs()]
    for pairs, screen in ((same, False), (same, True), (made_up_pairs(), True)):
        with pytest.raises(ValueError, match="There is no contrast to explain"):
            slt.explain(llama, pairs, TOKEN, screen=screen)
    assert intervals.ratio(torch.ones(4), torch.zeros(4)).value is None
    assert intervals.ratio(torch.ones(4), torch.tensor([-1, 1, -1, 1.1])).low is None


def test_a_bootstrap_interval_has_the_textbook_width():
    values = torch.randn(400) + 3
    estimate = intervals.mean(values)
    assert estimate.high - estimate.low == pytest.approx(
        2 * 1.96 * values.std().item() / 20, rel=0.1
    )
    assert estimate.low < estimate.value < estimate.high


@torch.no_grad()
def test_features_bias_skip_and_error_add_up_to_the_write_in_the_residual_stream():
    model, tokens = tiny.model("granite"), torch.randint(256, (1, 12))
    block, seen = model.model.layers[1], []
    block.post_attention_layernorm.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    block.register_forward_hook(lambda *args: seen.append(args[2]))
    x, y = mlp_pairs(model, tokens, "granite")
    sizes = {"d_in": 32, "d_out": 32, "d_sae": 64, "apply_b_dec_to_input": False}
    transcoder = sae_lens.SAE.from_dict({"architecture": "topk_skip_transcoder", "k": 4} | sizes)
    for weight in transcoder.parameters():
        weight.normal_()
    direction = torch.randn(32)
    write = slt.split_write(transcoder, x[0], y[0], direction, residual_scale=0.22)
    measured = float((seen[1] - seen[0])[0].mean(0) @ direction)
    assert float(write.features.sum()) + write.bias + write.skip + write.error == pytest.approx(
        measured, abs=1e-3
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
@pytest.mark.parametrize("name", ["granite", "qwen3_5", "mistral3"])
def test_attributions_and_edges_agree_with_small_interventions(name, kind, device, model_folder):
    model = slt.load_model(model_folder(name), device, model_class_name=kind)
    transcoders = {n: release_transcoder(n, seed=n, k=3)[0].to(device) for n in (0, 2)}
    tokens, step = torch.randint(256, (1, 7)), 0.002

    def metric(logits):
        return logits[0, -1].log_softmax(-1)[TOKEN]

    def slope(node, measure):
        """What `measure` gains for each unit by which the node is scaled."""
        transcoder, ends = transcoders[node.layer], []
        for change in (step, -step):
            if node.feature is None:
                at = change * (torch.arange(7, device=device) == node.position)[:, None]
                hooks = at_site(model, transcoder, lambda x, y, at=at: y + at * (y - transcoder(x)))
            else:
                hooks = slt.scale_features(
                    model, transcoder, {node.feature: 1 + change}, node.position
                )
            with torch.no_grad(), slt.hooked(model, hooks):
                ends.append(float(measure()))
        return (ends[0] - ends[1]) / (2 * step)

    circuit = slt.trace_circuit(model, list(transcoders.values()), tokens, metric, 16, 8)
    assert {node.feature is None for node in circuit.nodes} == {True, False}
    for node in circuit.nodes[:8]:
        real = slope(node, lambda: metric(logits_of(model, tokens)))
        assert node.attribution == pytest.approx(real, rel=0.03, abs=2e-3)
    assert len(circuit.edges) == 8
    for edge in circuit.edges:
        to = circuit.nodes[edge.target]
        real = slope(
            circuit.nodes[edge.source],
            lambda to=to: slt.read_features(model, transcoders[2], tokens, to.position).of(
                [to.feature]
            ),
        )
        assert edge.weight == pytest.approx(real, rel=0.03, abs=2e-3)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
@pytest.mark.parametrize("name", ["gpt2", "granite", "granite4", "qwen3_5"])
def test_a_bf16_model_that_computes_in_float32(name, kind, model_folder, monkeypatch):
    monkeypatch.setattr(
        "sae_lens_transcoders.models.precision.has_bf16_instructions", lambda: False
    )
    monkeypatch.setattr("sae_lens_transcoders.models.precision._ROWS", 20)
    model = slt.load_model(model_folder(name), "cpu", "bfloat16", kind)
    twin = slt.load_model(
        model_folder(name), "cpu", "bfloat16", kind, compute_in_float32=False
    ).float()
    tokens = torch.randint(256, (2, 9))
    ours, wanted = (logits_of(one, tokens) for one in (model, twin))
    close(ours, wanted)
    dtypes = {w.dtype for key, w in model.named_parameters() if "mlp" in key and w.ndim == 2}
    assert dtypes == {torch.float32 if name == "gpt2" else torch.bfloat16}  # it has no nn.Linear
    (ours.square().sum() + wanted.square().sum()).backward()
    for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        if theirs.grad is not None:
            assert (mine.grad - theirs.grad).norm() <= (
                0.1 if kind == "TransformerBridge" else 0.02
            ) * theirs.grad.norm() + 1e-3


@torch.no_grad()
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
def test_profiles(kind, model_folder):
    model, plain = slt.load_model(model_folder(), "cpu", model_class_name=kind), tiny.model("llama")
    (transcoder, weights), tokens = release_transcoder(), torch.randint(33, 90, (70, 12))
    acts = activations(weights, mlp_pairs(plain, tokens)[0], 8)[:, 1:]
    feature, tokenizer = int(acts.sum((0, 1)).argmax()), tiny.tokenizer()
    (profile,) = slt.profile_features(model, transcoder, [feature], tokens, n_contexts=3).profiles
    peaks = acts[..., feature].amax(1).topk(3)
    assert profile.firing_rate == pytest.approx((acts[..., feature] != 0).double().mean().item())
    assert [max(c.activations) for c in profile.contexts] == pytest.approx(
        peaks.values.tolist(), 1e-4
    )
    assert tokenizer.decode(tokens[peaks.indices[0]]).startswith(
        "".join(profile.contexts[0].tokens)
    )
    effect = plain.lm_head.weight[:261] @ (plain.model.norm.weight * weights["W_dec"][feature])
    assert profile.promotes[0] == tokenizer.decode([effect.argmax()])
    assert profile.suppresses[0] == tokenizer.decode([effect.argmin()])


def test_pairs_from_every_form_are_the_same():
    tokenizer, tools = tiny.tokenizer(), [{"name": "write"}]
    requests = ["the poem", "Now {verb} the song", "the tale"]
    built = slt.build_pairs(tokenizer, requests, ["Save"], ["Read"], tools)
    assert "Now Read the song<|end|>\n<|turn|>assistant\n" in tokenizer.decode(built[1].corrupt)
    assert sum(pair.held_out for pair in built) == 1

    def rows(form):
        return [{"clean": form(pair.clean), "corrupt": form(pair.corrupt)} for pair in built]

    for form in (list, tokenizer.decode, lambda ids: {"input_ids": ids}):
        assert slt.read_pairs(write_jsonl(Path("pairs.jsonl"), rows(form)), tokenizer) == built

    Path("set/pair").mkdir(parents=True)
    manifest = []
    for pair in built:
        Path(f"set/pair/{pair.id}.txt").write_text(
            "\ufeff" + tokenizer.decode(pair.clean), newline="\r\n"
        )
        Path(f"set/pair/{pair.id}.json").write_text(json.dumps({"input_ids": pair.corrupt}))
        files = {"clean_relpath": f"{pair.id}.txt", "corrupt_relpath": f"pair/{pair.id}.json"}
        manifest.append(
            {"sample_id": pair.id, "split": ["train", "heldout"][pair.held_out], **files}
        )
    write_jsonl(Path("set/pair/manifest.jsonl"), manifest)
    assert slt.read_pairs("set", tokenizer) == slt.read_pairs("set/pair", tokenizer) == built


@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("true", "False"), (" Yes", "no"), (1.0, "0")])
def test_held_out_as_people_write_it(yes, no):
    flags = [yes, yes, no, yes, no, yes]
    rows = [{"clean": "a", "corrupt": "b", "held_out": flag} for flag in flags]
    assert [p.held_out for p in slt.read_pairs(rows, tiny.tokenizer())] == [f == yes for f in flags]


def test_built_pairs_hold_out_every_verb_and_do_not_think():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += "{% if enable_thinking is not false %}<think>{% endif %}"
    pairs = slt.build_pairs(tokenizer, [f"task {i}" for i in range(30)], ["Do"], ["A", "B", "C"])
    assert len({pair.corrupt[pair.shared_start] for pair in pairs if pair.held_out}) == 3
    assert tokenizer.decode(pairs[0].clean).endswith("assistant\n")
    assert slt.read_pairs([asdict(pair) for pair in pairs[::-1]], tokenizer) == pairs[::-1]


def test_a_character_of_several_tokens_is_shown_whole():
    tokenizer = tiny.tokenizer()
    assert token_texts(tokenizer, tokenizer("é 诗!")["input_ids"]) == [
        "",
        "é",
        " ",
        "",
        "",
        "诗",
        "!",
    ]


@pytest.mark.parametrize(
    ("rows", "token", "complaint"),
    [
        ([{"clean": "a"}], "x", "line 1 has no `corrupt`"),
        ([{"clean": "a", "corrupt": ""}], "x", "line 1, `corrupt`: it is empty"),
        ([{"clean": "a", "corrupt": "b", "split": "later"}], "x", "its split is 'later'"),
        ([{"clean": "a", "corrupt": "b", "held_out": "some"}], "x", "its held_out is 'some'"),
        ([{"clean": "a", "corrupt": "b", "held_out": 1, "split": "train"}], "x", "but its split"),
        ([{"clean": "a", "corrupt": "b"}], "x", "0 training and 1 held-out"),
        ([{"clean": "a", "corrupt": "b"}] * 2, "x", "repeats the training pair"),
        ([{"clean": "a", "corrupt": "b"}], "xy", "not one token"),
    ],
)
def test_bad_pairs_are_refused(rows, token, complaint, llama):
    with pytest.raises(ValueError, match=complaint):
        slt.explain(llama, write_jsonl(Path("pairs.jsonl"), rows), token)
