"""Sets of transcoders, and prompts as text, in every function that takes them."""

import copy
import pickle
from pathlib import Path

import pytest
import sae_lens
import torch

import sae_lens_transcoders as slt
from sae_lens_transcoders.formats import loading

from support import tiny
from support.common import KINDS, TOKENS, close, logits_of
from support.folders import X, save_folder
from support.truth import activations, at_mlp, formula, mlp_pairs, random_weights, save_release

WEIGHTS = {layer: random_weights(seed=layer) for layer in (1, 2)}


@pytest.fixture
def transcoders():
    for layer, weights in WEIGHTS.items():
        save_release(f"set/transcoder_layer{layer}.pt", weights, layer, k=8)
    return slt.load_transcoders("set")


def by_hand(first, second):
    plain = tiny.model("llama")
    with (
        at_mlp(plain, "llama", 1, lambda x, y: first(x, y).float()),
        at_mlp(plain, "llama", 2, lambda x, y: second(x, y).float()),
    ):
        return plain(TOKENS).logits


def run(model, hooks):
    with slt.hooked(model, hooks):
        return logits_of(model, TOKENS)


def test_splicing_and_edits_by_layer(transcoders, llama):
    one, two = WEIGHTS.values()
    spliced = by_hand(lambda x, y: formula(one, x, 8), lambda x, y: formula(two, x, 8))
    for form in (
        transcoders,
        list(transcoders)[::-1],
        {"a": transcoders[0], "b": transcoders.at(2)},
    ):
        close(run(llama, slt.splice(llama, form)), spliced)
    close(
        run(llama, slt.steer(llama, transcoders, {2: {5: -1.0}, 1: {3: 2.0}})),
        by_hand(lambda x, y: y + 2 * one["W_dec"][3], lambda x, y: y - two["W_dec"][5]),
    )
    close(
        run(llama, slt.ablate(llama, transcoders, {2: range(96)})),
        by_hand(lambda x, y: y, lambda x, y: y - formula(two, x, 8) + two["b_dec"]),
    )
    source, features = slt.read_features(llama, transcoders, TOKENS.flip(0), "last"), range(96)
    each = [slt.swap_features(llama, transcoders.at(n), features, source[n]) for n in (1, 2)]
    both = slt.swap_features(llama, transcoders, {1: features, 2: features}, source)
    assert torch.equal(run(llama, both), run(llama, each[0] + each[1]))
    assert slt.evaluate(llama, transcoders, TOKENS) == {
        layer: slt.evaluate(llama, transcoders.at(layer), TOKENS) for layer in (1, 2)
    }
    assert slt.load_transcoders(slt.save_release(transcoders, "again")).layers == [1, 2]


@pytest.mark.parametrize(
    ("amounts", "complaint"),
    [({3: 1.0}, "give each feature's layer"), ({0: {3: 1.0}}, r"layer 0, only \[1, 2\]")],
)
def test_features_need_a_layer_of_the_set(amounts, complaint, transcoders, llama):
    with pytest.raises(ValueError, match=complaint):
        slt.steer(llama, transcoders, amounts)


def test_a_copy_of_a_set_has_weights_of_its_own(transcoders):
    copy.deepcopy(transcoders)[0].W_dec.data.zero_()
    assert torch.equal(transcoders[0].W_dec, WEIGHTS[1]["W_dec"])


def test_token_ids_in_every_form(transcoders, llama):
    row = TOKENS[0]
    expected = slt.read_features(llama, transcoders[0], row).code.to_dense()
    encoded = {"input_ids": row[None], "attention_mask": torch.ones(1, 9)}
    for form in (list(row), list(row.numpy()), row.numpy(), [row[None]], [row.tolist()], encoded):
        assert torch.equal(slt.read_features(llama, transcoders[0], form).code.to_dense(), expected)


def test_a_set_reads_only_the_layers_that_are_used(transcoders, llama, monkeypatch):
    loaded, assemble = [], loading.assemble
    monkeypatch.setattr(loading, "assemble", lambda *parts: loaded.append(1) or assemble(*parts))
    halves = slt.load_transcoders("set", dtype="bfloat16")
    assert (halves.layers, len(halves), loaded) == ([1, 2], 2, [])
    run(llama, slt.steer(llama, halves, {2: {5: 1.0}}))
    assert halves[1:][0] is halves.at(2) and halves.at(2).W_dec.dtype == torch.bfloat16
    assert loaded == [1]
    assert slt.load_transcoders("set", layers=[2]).layers == [2]


def test_a_file_that_changes_before_its_first_use(transcoders):
    Path("set/transcoder_layer1.pt").unlink()
    assert torch.equal(transcoders.at(1).W_dec, WEIGHTS[1]["W_dec"])
    Path("set/transcoder_layer2.pt").write_bytes(b"")
    with pytest.raises(ValueError, match="written over since it was opened"):
        transcoders.at(2)


@pytest.mark.parametrize(
    ("kind", "other"),
    [("relu", "release"), ("topk_skip", "sparsify"), ("jumprelu_skip", "circuit_tracer")],
)
def test_the_same_weights_are_one_class_from_every_format(kind, other):
    expected = save_folder("own", kind)
    ours, theirs = (
        slt.load_transcoder("own"),
        slt.load_transcoder(slt.convert("own", "other", other)),
    )
    stock = sae_lens.SAE.load_from_disk("own")
    assert type(ours) is type(theirs) is not type(stock) and isinstance(ours, type(stock))
    assert type(ours.cfg) is type(stock.cfg)
    close(pickle.loads(pickle.dumps(type(ours))).forward(ours, X).double(), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_text_and_messages_are_read_as_their_tokens(kind, transcoders, model_folder):
    model, tokenizer = (
        slt.load_model(model_folder(), "cpu", model_class_name=kind),
        tiny.tokenizer(),
    )
    messages, tools = [{"role": "user", "content": "Save it"}], [{"name": "write"}]
    wrapped = [{"type": "function", "function": tools[0]}]
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    with_tools = tokenizer.apply_chat_template(messages, wrapped, add_generation_prompt=True)
    bos = [] if kind == KINDS[0] else [tiny.BOS]
    prompts = ["Hello", messages, rendered, {"messages": messages, "tools": tools}, [5, 6]]
    ids = [bos + tokenizer.encode("Hello"), *[tokenizer.encode(rendered)] * 2]
    ids += [with_tools["input_ids"], [5, 6]]
    plain = tiny.model("llama")
    expected = [activations(WEIGHTS[1], mlp_pairs(plain, torch.tensor([i]))[0][0], 8) for i in ids]
    for prompt, acts in [*zip(prompts, expected, strict=True), (prompts, torch.cat(expected))]:
        close(slt.read_features(model, transcoders, prompt)[1].code.to_dense(), acts.float())
    circuits = [
        slt.trace_circuit(model, transcoders, p, lambda z: z[0, -1, 7]) for p in (messages, ids[1])
    ]
    assert circuits[0] == circuits[1] and circuits[0].edges
