"""`explain`, `why`, fixes, circuits and the index, with features that write to several layers."""

import copy

import pytest
import torch
from transformers import AutoTokenizer

import sae_lens_transcoders as slt

from support import cross_layer, tiny
from support.common import DEVICES, LAYER, TOKEN, close, made_up_pairs
from support.cross_layer import DECODERS, LAYERS, acts_of, by_hand, write_of
from support.plain import Plain

TOKENS = torch.randint(256, (1, 9), generator=torch.Generator().manual_seed(0))


def setting(values, position=-1):
    """An edit that gives features, by (layer, number), these activations at one position."""

    def edit(layer, acts):
        for (own, number), value in values.items():
            if own == layer:
                acts[0, position, number] = value
        return acts

    return edit


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["granite", "qwen3_5"])
def test_explain(name, device, model_folder):
    model, plain = slt.load_model(model_folder(name), device, "float32"), Plain(name)
    pairs = made_up_pairs()
    result = slt.explain(model, pairs, TOKEN, cross_layer.load(device), layer=LAYER, screen=False)
    training, held_out = ([p for p in pairs if p.held_out == side] for side in (False, True))
    sides = [pair.clean for pair in training], [pair.corrupt for pair in training]
    readout = (0.22 if name == "granite" else 1) * result.vector.direction
    changes, gradients = {}, {}
    for n in LAYERS:
        (x, y), (x_, y_) = (plain.mlp(side, n) for side in sides)
        changes[n] = acts_of(n, x) - acts_of(n, x_)
        gradients[n] = sum(plain.gradients(side, n) for side in sides) / 2
        features, write = (float(one.mean(0) @ readout) for one in (write_of(changes, n), y - y_))
        got = result.layers[n]
        assert [got.features, got.error] == pytest.approx([features, write - features], abs=1e-3)
    gap = len(training) * float((plain.mean(sides[0]) - plain.mean(sides[1]))[1])
    assert any(feature.layer < 2 for feature in result.features)
    for feature in result.features:
        n, rows = feature.layer, DECODERS[feature.layer][feature.feature]
        slopes = sum(gradients[into] @ rows[into - n] for into in LAYERS[n:])
        assert feature.effect == pytest.approx(
            float(changes[n][:, feature.feature] @ slopes) / gap, abs=1e-3, rel=1e-2
        )
        assert feature.beta == pytest.approx(
            float(rows[: max(1, LAYER - n)].sum(0) @ readout), abs=1e-3
        )

    swap = next(
        one
        for one in result.swaps
        if (one.scope, one.kind, one.count) == ("any_layer", "features", 20)
    )
    gained = []
    for pair in held_out:
        values = {(n, f): acts_of(n, plain.mlp([pair.clean], n)[0])[0, f] for n, f in swap.units}
        with by_hand(plain.model, name, setting(values)):
            swapped = plain.margin(pair.corrupt)
        low = plain.margin(pair.corrupt)
        gained.append([swapped - low, plain.margin(pair.clean) - low])
    gain, gap = torch.tensor(gained).mean(0).tolist()
    assert swap.effect.margin.value * gap == pytest.approx(gain, abs=1e-3)


def test_why_and_a_fix(model_folder):
    model, plain, clt = slt.load_model(model_folder(), "cpu"), Plain("llama"), cross_layer.load()
    ids = TOKENS[0].tolist()
    result = slt.why(model, ids, TOKEN, clt, max_nodes=400)
    assert any(one.layer < 3 for one in result.features)
    for one in result.features:
        with by_hand(plain.model, edit=setting({(one.layer, one.feature): 0})):
            assert one.push == pytest.approx(result.margin - plain.margin(ids), abs=1e-3)


def test_a_circuits_attributions_are_slopes(llama):
    def metric(logits):
        return logits[0, -1].log_softmax(-1)[TOKEN]

    circuit, plain = (
        slt.trace_circuit(llama, cross_layer.load(), TOKENS, metric, 40),
        tiny.model("llama"),
    )
    nodes = [node for node in circuit.nodes if node.feature is not None and node.layer < 3]
    assert nodes
    for node in nodes[:6]:
        value = torch.tensor(node.activation, requires_grad=True)

        def edit(layer, acts, node=node, value=value):
            return setting({(node.layer, node.feature): value}, node.position)(layer, acts)

        with by_hand(plain, edit=edit):
            (slope,) = torch.autograd.grad(metric(plain(TOKENS).logits), value)
        assert node.attribution == pytest.approx(node.activation * slope.item(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_graphs_interventions_and_heads(device, model_folder):
    model, clt = slt.load_model(model_folder(), device, "float32"), cross_layer.load(device)
    graph, plain = (
        slt.attribute(model, clt, TOKENS, slt.Margin(TOKEN, 9), max_nodes=None),
        tiny.model("llama"),
    )

    def margin():
        return float(plain(TOKENS).logits[0, -1, [TOKEN, 9]] @ torch.tensor([1.0, -1.0]))

    clean, target = margin(), graph.nodes[0]
    last = [node for node in graph.features if node.position == 8 and node.layer < 2]
    for node in [*last[:2], *graph.features[:2]]:
        with by_hand(plain, edit=setting({(node.layer, node.number): 0}, node.position)):
            assert slt.intervene(model, clt, graph, node).measured == pytest.approx(
                margin() - clean, abs=1e-3
            )
        split = slt.split_edge(model, clt, graph, node, target)
        weight = float(graph.weights[0, graph.index(node)])
        assert split.residual + sum(split.heads.values()) == pytest.approx(weight, abs=1e-4)


def test_the_index_knows_a_feature_by_all_that_it_writes(llama, files, model_folder):
    clt, plain = cross_layer.load(), tiny.model("llama")
    index = slt.index_features(llama, clt, files["held_out"], "index")
    total, tokenizer = DECODERS[1][5].sum(0), AutoTokenizer.from_pretrained(model_folder())
    best = (plain.lm_head.weight[:261] @ (plain.model.norm.weight * total)).topk(8).indices
    assert len(index[1, 5].promotes) == 8
    assert index[1, 5].promotes[0] == tokenizer.decode(best[:1]) or "�" in tokenizer.decode(
        best[:1]
    )
    top = index.search_direction(clt, total, n=1)[0]
    assert (top.layer, top.feature) == (1, 5)
    alone = slt.profile_features(llama, clt.at(1), [5], files["held_out"]).profiles[0]
    close(alone.max_activation, index[1, 5].max_activation)
    assert alone.promotes == index[1, 5].promotes
    assert slt.profile_features(llama, clt, {1: [5]}, files["held_out"]).profiles == [alone]
    for factor in (-1, 2):
        (other := copy.deepcopy(clt)).at(0).W_dec_later.data[:, 1] *= factor
        with pytest.raises(ValueError, match="transcoder"):
            index.neighbours(other, 0, 3)
