"""`why`, `score_turns` and `check_fix` against whole passes of the plain model."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.data.pairs import pair_template
from sae_lens_transcoders.data.spans import find_spans
from sae_lens_transcoders.data.turns import call_token
from sae_lens_transcoders.data.words import text_at, words_of
from sae_lens_transcoders.decisions import intervals
from sae_lens_transcoders.decisions.logs import TurnReader
from sae_lens_transcoders.replacement.model import ReplacementModel

from support import tiny
from support.common import DEVICES
from support.corpus import conversation, prose, write_jsonl
from support.plain import Plain, setting
from support.shapes import WHOLE
from support.truth import activations, at_mlp, release_transcoder

CALL = tiny.tokenizer().convert_tokens_to_ids("<|call|>")
TOOLS = [{"type": "function", "function": {"name": "look"}}]
LOG = conversation("look at the hill") | {"tools": TOOLS}
LOG["messages"] += [
    {"role": "tool", "content": "green"},
    {"role": "assistant", "content": "It is green."},
    {"role": "user", "content": "and the river stone?"},
]


def ids_of(messages, tools=TOOLS):
    return tiny.tokenizer().apply_chat_template(messages, tools=tools, add_generation_prompt=True)[
        "input_ids"
    ]


def asking(request):
    return {"messages": [{"role": "user", "content": request}], "tools": TOOLS}


def loaded(name, kind, device, model_folder):
    model = slt.load_model(model_folder(name), device, "float32", model_class_name=kind)
    model.tokenizer = AutoTokenizer.from_pretrained(model_folder())
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
@pytest.mark.parametrize("name", ["granite", "granite4", "qwen3_5", "gpt2"])
def test_every_push_is_a_real_removal_patch_or_ablation(name, kind, device, model_folder):
    model, plain = loaded(name, kind, device, model_folder), Plain(name, CALL)
    (transcoder, weights), row = release_transcoder(layer=2), asking("see the cold river_2")
    result = slt.why(model, row, transcoders=transcoder.to(device), budget=10_000, max_nodes=400)
    ids = ids_of(row["messages"])

    def without(removals):
        return [
            token
            for at, token in enumerate(ids)
            if not any(at in one.positions for one in removals)
        ]

    assert (result.token, result.margin) == ("<|call|>", pytest.approx(plain.margin(ids), abs=1e-3))
    assert {one.text for one in result.words} == {
        "see",
        "the",
        "cold",
        "river_2",
        "type",
        "function",
        "name",
        "look",
    }
    assert [one.text for one in result.spans] == ["schema of look", "user turn 1"]
    for one in result.words + result.spans:
        assert one.push == pytest.approx(result.margin - plain.margin(without([one])), abs=1e-3)
    leaders = [one for one in result.words if one.joint_push is not None]
    supports = [one.push * result.margin for one in (leaders[0], *result.words[len(leaders) :])]
    assert supports == sorted(supports, reverse=True)
    for n, leader in enumerate(leaders):
        lost = [result.margin - plain.margin(without([*leaders[:n], w])) for w in result.words[n:]]
        best = max(lost, key=lambda push: push * result.margin)
        assert [leader.joint_push] * 2 == pytest.approx([lost[0], best], abs=1e-3)
    edit, edited = result.edit, without(result.edit.removed)
    assert edit.margin == pytest.approx(plain.margin(edited), abs=1e-3)
    for text, prompt in ((result.text, ids), (edit.text, edited)):
        assert text == tiny.tokenizer().decode(
            plain.greedy(prompt, 0, tiny.tokenizer().eos_token_id, 24)
        )

    assert edit.heads and result.features
    with ExitStack() as together:
        for head in edit.heads[::-1]:
            own = plain.head_slice(head.layer, head.head)
            patch = setting(
                plain.output_projection(head.layer), own, plain.heads(edited, head.layer)
            )
            if head is edit.heads[-1]:
                with patch:
                    assert head.push == pytest.approx(result.margin - plain.margin(ids), abs=1e-3)
        sources = {head.layer: plain.heads(edited, head.layer) for head in edit.heads}
        for head in edit.heads:
            own = plain.head_slice(head.layer, head.head)
            together.enter_context(
                setting(plain.output_projection(head.layer), own, sources[head.layer])
            )
        assert edit.heads_push == pytest.approx(result.margin - plain.margin(ids), abs=1e-3)
    for head in edit.heads:
        pattern, request = plain.pattern(ids, head.layer), find_spans(result.tokens)[-2]
        wanted = (
            None
            if pattern is None
            else pytest.approx(
                float(pattern[head.head, request.start : request.end].sum()), abs=1e-4
            )
        )
        own = [share for name, share in head.spans.items() if name.endswith(request.name)]
        assert (sum(own) if own else None) == wanted

    def ablate(x, y):
        y[0, -1] -= activations(weights, x[0, -1], 8)[best.feature] * weights["W_dec"][best.feature]
        return y

    best = result.features[0]
    with at_mlp(plain.model, name, 2, ablate):
        assert best.push == pytest.approx(result.margin - plain.margin(ids), abs=1e-3)


def fitted(examples):
    """A tiny Llama whose margins on these requests are about as given."""
    model = tiny.model("llama")
    model.tokenizer = tiny.tokenizer()
    with torch.no_grad():
        prompts = [torch.tensor([ids_of(asking(text)["messages"])]) for text in examples]
        states = torch.cat([model.model(prompt)[0][:, -1] for prompt in prompts])
        model.lm_head.weight[CALL] = 0
        wanted = torch.tensor(list(examples.values())) + model.lm_head(states).amax(1)
        model.lm_head.weight[CALL] = states.double().pinverse() @ wanted.double()
    return model


def test_it_finds_the_two_words_that_only_together_flip_the_call():
    margins = {
        "a b c": 4,
        " b c": 1,
        "a  c": 2,
        "a b ": 3.5,
        "  c": -1,
        "  ": -2,
        " b ": 1,
        "a  ": 1,
    }
    result = slt.why(model := fitted(margins), asking("a b c"), budget=0)
    assert result.edit is None and not result.words and "calls a tool" in repr(result)
    row = asking("a b c")
    result = slt.why(model, row)
    margin_without = {one.text: result.margin - one.push for one in result.words}
    assert [margin_without[word] for word in "abc"] == pytest.approx([1, 2, 3.5], abs=0.05)
    assert result.edit.flips and result.edit.margin < 0
    removed = result.edit.removed
    assert len(removed) == 1 or not any(result.margin < word.push for word in result.words)
    for word in removed if len(removed) > 1 else ():  # none can be spared
        kept = {at for other in removed if other != word for at in other.positions}
        ids = [t for at, t in enumerate(ids_of(row["messages"])) if at not in kept]
        assert int(model(torch.tensor([ids])).logits[0, -1].argmax()) == CALL


def test_any_turn_of_any_shape(llama):
    tokenizer, messages = tiny.tokenizer(), LOG["messages"]
    for row, turn, n_messages, recorded in [
        (LOG, None, 6, None),
        (LOG, 1, 2, True),
        (LOG | {"messages": messages[:4]}, None, 2, True),
        (LOG, -2, 4, False),
        (LOG | {"messages": messages[:5]}, None, 2, True),
        (tokenizer.decode(ids_of(messages)), 1, 2, True),
        (torch.tensor(ids_of(messages)), 2, 4, False),
    ]:
        result = slt.why(llama, row, turn=turn, budget=0)
        assert "".join(result.tokens) == tokenizer.decode(ids_of(messages[:n_messages]))
        assert result.recorded_call == recorded
    for row in WHOLE.values():
        assert slt.why(llama, row, budget=0).tokens[-2:] == ["t", "\n"]
    assert [one.text for one in slt.why(llama, " a cold hill", "x").words] in (
        ["a", "cold"],
        ["cold", "a"],
    )
    for cause, row, turn in [("are 1 to 3", LOG, 4), ("no turn of the user's", messages[:1], None)]:
        with pytest.raises(ValueError, match=cause):
            slt.why(llama, row, turn=turn)


@pytest.mark.parametrize("token", [161, 153, 89, 7])
def test_a_removal_that_was_seen_to_flip_is_the_edit(token, llama):
    for text in ("by cold cold", "the is by go on cold", "then b is by cold then"):
        result = slt.why(llama, text, token)
        left = [result.margin - (word.joint_push or word.push) for word in result.words]
        assert result.edit.flips or all(margin * result.margin > 0 for margin in left)
        assert {word.text for word in result.words} <= set(text.split())


def test_each_models_own_call_token_and_words(model_folder):
    tokenizers = {
        "<tool_call>": tiny.qwen_tokenizer(),
        "[TOOL_CALLS]": AutoTokenizer.from_pretrained(model_folder("mistral3")),
    }
    for text, tokenizer in tokenizers.items():
        assert tokenizer.convert_ids_to_tokens(call_token(pair_template(tokenizer, None))) == text
    tokens = token_texts(
        tiny.tokenizer(), ids_of([{"role": "user", "content": "né, get_x (4) 日本"}], None)
    )
    assert [text_at(tokens, word) for word in words_of(tokens, find_spans(tokens)[0])] == [
        "né",
        "get_x",
        "4",
        "日本",
    ]


@pytest.mark.parametrize("name", ["granite4", "qwen3_5"])
def test_every_turn_of_a_log_is_scored_from_one_pass(name, model_folder):
    model, plain = loaded(name, "AutoModelForCausalLM", "cpu", model_folder), Plain(name, CALL)
    vector, n_run = slt.Vector(torch.randn(32), 2), []
    slt.score_turns(model, [asking("a")])  # after which nothing more is probed
    embed = (embedding := model.get_input_embeddings()).forward
    embedding.forward = lambda ids: n_run.append(ids.numel()) or embed(ids)
    scores = slt.score_turns(model, [{"messages": LOG["messages"]}], vector=vector, tools=TOOLS)
    prompts = [ids_of(LOG["messages"][:end]) for end in (2, 4, 6)]
    assert [(one.turn, one.recorded_call) for one in scores] == [(1, True), (2, False), (3, None)]
    assert [one.margin for one in scores] == pytest.approx(
        list(map(plain.margin, prompts)), abs=1e-3
    )
    along = [float(plain.run(prompt)[1] @ vector.direction) for prompt in prompts]
    assert [one.along_vector for one in scores] == pytest.approx(along, abs=1e-3)
    assert sum(n_run) <= len(prompts[-1]) + 2


@pytest.mark.parametrize("kind", ["vector", "features"])
def test_a_fix_is_counted_as_plain_hooks_count_it(kind):
    """The model calls too readily, so some push against the call must help."""
    margins = dict(
        zip(
            ["a", "bb", "ccc", "d d", "ee e", "f", "g g g", "hi"],
            [9, 7, 8, -0.5, 2, 1, 0.5, -3],
            strict=True,
        )
    )
    model, plain = fitted(margins), Plain("llama", CALL)
    plain.model.lm_head.weight.data = model.lm_head.weight.data
    rows, should = [asking(text) for text in margins for _ in range(4)], torch.arange(32) < 16
    prompts, text = [ids_of(row["messages"]) for row in rows], prose(1)[0]["text"][:40]
    readout = model.lm_head.weight[CALL].detach() * model.model.norm.weight.detach()
    transcoder, push = release_transcoder(layer=2)[0], 4 * readout / readout.norm() ** 2
    transcoder.W_dec.data[5] = push / 2
    fix = slt.Vector(push, 3) if kind == "vector" else {2: {5: 2.0}}
    strengths = [-4, -2, -1, -0.5, 2]
    options = {"transcoders": transcoder, "strengths": strengths, "text": [text]}
    check = slt.check_fix(model, fix, rows[:16], rows[16:], max_kl=99, **options)

    def calls(strength):
        return torch.tensor(
            [plain.margin(p, layer=3, edit=lambda h: h + strength * push) > 0 for p in prompts]
        )

    before, n_right = calls(0), {}
    tokens = torch.tensor(
        [[tiny.tokenizer().bos_token_id, *tiny.tokenizer().encode(text, add_special_tokens=False)]]
    )
    for one in check.sweep:
        after = calls(one.strength)
        n_right[one.strength] = int((after == should).sum())
        assert (one.fix.stopped.count, one.fix.stopped.total) == (
            (before & ~after).sum(),
            before.sum(),
        )
        assert one.fix.induced.count == (after & ~before).sum()
        assert one.fix.wrong_calls_stopped.count == (before & ~after & ~should).sum()
        assert one.fix.right.count == n_right[one.strength]
        added = one.strength * push * (torch.arange(tokens.shape[1]) > 0)[:, None]
        p = plain.model(tokens).logits[0, 1:-1].log_softmax(-1)
        with plain.blocks[3].register_forward_pre_hook(
            lambda _, args, added=added: (args[0] + added, *args[1:])
        ):
            q = plain.model(tokens).logits[0, 1:-1].log_softmax(-1)
        assert one.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=0.01, abs=1e-4)
    assert check.right_before.count == 16 < n_right[check.recommended] == max(n_right.values())
    assert slt.check_fix(model, fix, rows[:16], rows[16:], max_kl=-1, **options).recommended is None


def test_a_fix_is_scored_at_the_last_request_and_chance_is_not_recommended(llama):
    vector, options = slt.Vector(torch.ones(32), 2), {"text": ["some text"], "strengths": [1]}
    with_words = LOG["messages"][2] | {"content": "Let me look."}
    (turn,) = slt.score_turns(llama, [[*LOG["messages"][:2], with_words]])
    assert turn.recorded_call is False
    spoken = [*LOG["messages"][:2], with_words, LOG["messages"][3]]
    assert [slt.why(llama, one, budget=0).turn for one in (spoken, ids_of(spoken))] == [1, 1]
    answered = [*LOG["messages"], {"role": "assistant", "content": "No."}]
    reader = TurnReader.of(ReplacementModel(llama), None, None, None)
    assert [t.turn for t in reader.read([answered, LOG["messages"][:5]], False)] == [3, 1]
    with pytest.raises(ValueError, match="row 2: The conversation has no turn"):
        slt.check_fix(llama, vector, [LOG, LOG["messages"][:1]], **options)
    model = fitted({"a": 0.1})
    readout = model.lm_head.weight[CALL].detach() * model.model.norm.weight.detach()
    against, options["strengths"] = slt.Vector(-readout / readout.norm() ** 2, 3), [0.5, 1, 2, 4, 8]
    few, many = (
        slt.check_fix(model, against, None, [asking("a")] * n, max_kl=99, **options) for n in (5, 6)
    )
    assert few.recommended is None and many.recommended > 0 and "may be chance" in repr(few)


def test_a_rows_own_system_prompt_and_tools_stay(llama):
    own = {"messages": LOG["messages"], "functions": [{"name": "look"}]}
    assert slt.score_turns(llama, [own], system="No.", tools=[{"name": "x"}]) == slt.score_turns(
        llama, [own]
    )
    with pytest.raises(ValueError, match="no turn of an assistant's"):
        slt.score_turns(llama, [])
    with pytest.raises(ValueError, match="not the file"):
        slt.why(llama, __file__)


def test_a_fix_that_scales_features_is_scale_features(llama):
    transcoders = [release_transcoder(layer, k=0, seed=layer)[0] for layer in (1, 3)]
    rows, features = [asking("a" * n + "b") for n in range(12)], {1: range(40), 3: range(60)}

    def top_tokens(factor):
        factors = {layer: dict.fromkeys(own, factor) for layer, own in features.items()}
        with slt.hooked(llama, slt.scale_features(llama, transcoders, factors, "prompt_end")):
            prompts = (torch.tensor([ids_of(row["messages"])]) for row in rows)
            return torch.stack([llama(prompt).logits[0, -1].argmax() for prompt in prompts])

    token = int(top_tokens(1)[0])
    check = slt.check_fix(
        llama, features, None, rows, token, transcoders, strengths=[-0.1, -3, 9], text=["some text"]
    )
    stopped = [
        int(((top_tokens(1) == token) & (top_tokens(1 + s) != token)).sum()) for s in (-3, -0.1, 9)
    ]
    assert [one.fix.stopped.count for one in check.sweep] == stopped and any(stopped)
    for one in (one for one in check.sweep if not one.fix.induced.count):
        assert one.p_value == 0.5**one.fix.stopped.count


def test_wilsons_interval_is_the_published_one():
    for hits, wanted in (([1] * 8 + [0] * 2, (0.490, 0.943)), ([0] * 10, (0, 0.278))):
        found = intervals.share(torch.tensor(hits))
        assert (found.low, found.high) == pytest.approx(wanted, abs=1e-3)


def test_the_commands(model_folder, capsys):
    log, model = write_jsonl(Path("log.jsonl"), [asking("hi"), LOG]), ["--model", model_folder()]
    Path("messages.json").write_text(json.dumps(LOG["messages"], indent=1), encoding="utf-8-sig")
    Path("tools.json").write_text(json.dumps(TOOLS))
    slt.Vector(torch.ones(32), 2).save("v.safetensors")
    assert main(["why", log, *model, "--out", "a"]) == 1
    assert "Choose one with --row" in capsys.readouterr().err
    assert main(["why", log, "--row", "2", *model, "--out", "a", "--budget", "500"]) == 0
    assert (
        main(
            [
                "why",
                "messages.json",
                "--tools",
                "tools.json",
                *model,
                "--out",
                "b",
                "--budget",
                "500",
            ]
        )
        == 0
    )
    one, other = (json.loads(Path(name, "results.json").read_text()) for name in "ab")
    assert one == other and "does not call a tool" in capsys.readouterr().out
    assert main(["turns", log, *model, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[-1]["margin"] == pytest.approx(
        one["margin"], abs=1e-4
    )
    text = write_jsonl(Path("text.jsonl"), prose(2))
    assert (
        main(
            ["fix", "--vector", "v.safetensors", "--log", log, "--text", text, *model, "--out", "c"]
        )
        == 0
    )
    check = json.loads(Path("c/results.json").read_text())
    assert (check["n_should_call"], check["n_should_not_call"], len(check["sweep"])) == (1, 1, 10)
