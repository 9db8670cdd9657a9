"""Attribution graphs, against circuit-tracer and against interventions in a model that is held."""

import json
import random
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble
from sae_lens_transcoders.graphs import edges
from sae_lens_transcoders.graphs.frozen import attention, delta_net, patterns
from sae_lens_transcoders.graphs.graph import scores

from support import peer_cases, tiny
from support.common import DEVICES, KINDS, TOKEN, close
from support.held import Held
from support.truth import activations, at_mlp, formula, mlp_pairs, random_weights, save_release

TOKENS = torch.randint(256, (1, 60), generator=torch.Generator().manual_seed(0))
SHORT = TOKENS[:, :10]
WEIGHTS = {layer: random_weights(seed=layer) for layer in (1, 3)}
WEIGHTS = {layer: own | {"W_dec": own["W_dec"] / 4} for layer, own in WEIGHTS.items()}


def transcoder(weights, layer, k=0, signed=False):
    stored = StoredTranscoder(dict(weights), site_metadata(layer), k, signed)
    return assemble(*stored.for_loading("cpu", None, copy=True))


@pytest.fixture
def transcoders():
    return [transcoder(weights, layer, k=4) for layer, weights in WEIGHTS.items()]


def approx(value, **tolerance):
    return pytest.approx(float(value), **tolerance)


def assert_adds_up(graph):
    rows = graph.nodes[: len(graph.weights)]
    totals = graph.weights.sum(1) + torch.tensor([node.bias + node.omitted for node in rows])
    close(totals, torch.tensor([node.activation for node in rows]))


def written_by(node, seen):
    """(1, position, d_model): what a source writes, from the formula."""
    if node.kind == "input":
        vector = seen["input", node.layer][0, node.position]
    elif node.kind == "feature":
        vector = node.activation * WEIGHTS[node.layer]["W_dec"][node.number]
    else:
        x, y = (seen[name, node.layer][0, node.position] for name in "xy")
        vector = y - (
            formula(WEIGHTS[node.layer], x, 4) if node.position else WEIGHTS[node.layer]["b_dec"]
        )
    positions = torch.arange(seen["input", 0].shape[1])
    return (positions == node.position)[None, :, None] * vector.float()


@pytest.mark.parametrize("kind", peer_cases.KINDS)
@pytest.mark.parametrize("name", peer_cases.MODELS)
def test_edges_equal_circuit_tracers(name, kind):
    recorded = load_file(Path(__file__).with_name("circuit_tracer.safetensors"))
    theirs = {
        key: recorded[f"{name}/{kind}/{key}"]
        for key in ("features", "logits", "edges", "scores", "kept")
    }
    model, layers = peer_cases.model(name), range(peer_cases.N_LAYERS)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(32)}, "0"))
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    k = peer_cases.K * (kind == "topk")
    if kind == "cross-layer":
        ours = slt.load_transcoders(peer_cases.save_cross_layer("clt"))
    else:
        ours = [transcoder(peer_cases.weights(kind, n), n, k, signed=bool(k)) for n in layers]
    graph = slt.attribute(model, ours, peer_cases.TOKENS, max_nodes=None)

    assert [target.number for target in graph.targets] == theirs["logits"].tolist()
    index, n_targets = {node[:4]: i for i, node in enumerate(graph.nodes)}, len(graph.targets)
    features = [index["feature", *place] for place in theirs["features"].tolist()]
    assert len(features) == len(graph.features) == graph.n_active_features
    order = [*features, *range(len(graph.weights), len(graph.nodes))]
    # It drops the first position's errors.
    is_dropped = torch.tensor([node.kind == "error" and not node.position for node in graph.nodes])
    weights = graph.weights * ~is_dropped
    got = weights[[*range(n_targets), *features]][:, order]
    torch.testing.assert_close(got, theirs["edges"], atol=1e-4, rtol=0)
    assert_adds_up(graph)

    like_theirs, target_weights = (
        replace(graph, weights=weights),
        torch.tensor([t.weight for t in graph.targets]),
    )
    n_errors = peer_cases.N_LAYERS * len(peer_cases.TOKENS)
    assert scores(weights, target_weights, n_errors) == pytest.approx(
        theirs["scores"].tolist(), abs=1e-4
    )
    kept = {node[:4] for node in like_theirs.prune().nodes}
    assert [graph.nodes[i][:4] in kept for i in order] == theirs["kept"].tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("name", tiny.MLPS)
def test_an_edge_is_the_effect_of_removing_its_source(
    name, kind, device, transcoders, model_folder, monkeypatch
):
    """With layer 2 linearised, and every long-prompt path in use: blocks, chunks and windows."""
    for module, constant, value in [
        (patterns, "MAX_STORED_WEIGHTS", 0),
        (attention, "QUERY_BLOCK", 25),
        (attention, "MAX_WEIGHTS_AT_ONCE", 2000),
        (attention, "MIN_QUERIES", 7),
        (delta_net, "CHUNK", 16),
        (edges, "_NUMBERS_AT_ONCE", 1),
    ]:
        monkeypatch.setattr(module, constant, value)
    model = slt.load_model(model_folder(name), device, model_class_name=kind)
    graph = slt.attribute(
        model, [t.to(device) for t in transcoders], TOKENS, slt.Margin(TOKEN, 9), max_nodes=60
    )
    assert_adds_up(graph)
    held = Held(name, TOKENS, replaced=WEIGHTS)
    clean = held.run()

    def values(seen):
        found = [seen["logits"][0, -1, TOKEN] - seen["logits"][0, -1, 9]]
        for node in graph.nodes[1 : len(graph.weights)]:
            own = WEIGHTS[node.layer]
            found.append(
                seen["x", node.layer][0, node.position] @ own["W_enc"][node.number]
                + own["b_enc"][node.number]
            )
        return torch.stack(found)

    close(
        values(clean), torch.tensor([node.activation for node in graph.nodes[: len(graph.weights)]])
    )
    lower = [node for node in graph.nodes[1:] if node.layer == 1]
    sources = [
        random.Random(0).sample([n for n in lower if n.kind == k], 2)
        for k in ("feature", "error", "input")
    ]
    for node in [*chain(*sources), *(n for n in lower if not n.position), graph.features[0]]:
        removal = {
            "at_input" if node.kind == "input" else "at_y": {node.layer: -written_by(node, clean)}
        }
        close(graph.weights[:, graph.index(node)], values(clean) - values(held.run(**removal)))

    whole = Held(name, TOKENS, replaced=())
    before = whole.run()
    for position in (0, 31, 59):
        embedding = before["input", 0][0] - (
            whole.model.transformer.wpe.weight[:60] if name == "gpt2" else 0
        )
        after = whole.run(at_input={0: -0.5 * embedding * (torch.arange(60) == position)[:, None]})
        effect = 2 * (before["logits"] - after["logits"])[0, -1]
        assert graph.token_attribution[position] == approx(effect[TOKEN] - effect[9], abs=3e-4)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    "name", ["gpt_neox", "phi", "phi3", "olmo2", "mixtral", "gpt_oss", "granite4_experts", "falcon"]
)
def test_other_architectures_add_up_to_their_real_values(name, kind, transcoders, model_folder):
    model = slt.load_model(model_folder(name), "cpu", model_class_name=kind)
    graph = slt.attribute(model, transcoders, SHORT, slt.Margin(TOKEN, 9), max_nodes=None)
    assert_adds_up(graph)
    logits = tiny.model(name)(SHORT).logits[0, -1]
    assert graph.nodes[0].activation == approx((logits[TOKEN] - logits[9]).item(), abs=1e-4)
    has_experts = name in ("mixtral", "gpt_oss", "granite4_experts")
    assert {node.layer for node in graph.nodes if node.kind == "error"} == (
        {1, 2, 3} if has_experts else {1, 3}
    )


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "granite", "gpt_neox"])
@pytest.mark.parametrize("hook", ["hook_resid_pre", "hook_resid_mid", "ln2.hook_normalized"])
def test_skip_transcoders_at_other_sites_add_up(hook, name, model_folder):
    model = slt.load_model(model_folder(name), "cpu")
    transcoders = [
        transcoder(own | {"W_skip": torch.randn(32, 32) / 8}, n, 4) for n, own in WEIGHTS.items()
    ]
    for layer, one in zip(WEIGHTS, transcoders, strict=True):
        one.cfg.metadata.hook_name, one.cfg.metadata.hook_name_out = (
            f"blocks.{layer}.{hook}",
            f"blocks.{layer}.hook_mlp_out",
        )
    graph = slt.attribute(model, transcoders, SHORT, max_nodes=None)
    assert_adds_up(graph)
    read = slt.read_features(model, transcoders, SHORT)
    expected = [read[n.layer].code.to_dense()[n.position, n.number] for n in graph.features]
    close(torch.tensor([node.activation for node in graph.features]), torch.stack(expected))


@pytest.mark.parametrize("name", ["gpt2", "granite", "qwen3_5_text"])
def test_low_rank_gradients_give_the_dense_ones_edges(name, model_folder, monkeypatch):
    model = slt.load_model(model_folder(name), "cpu")
    transcoders = [transcoder(random_weights(seed=n), n, k=2) for n in range(4)]
    monkeypatch.setattr(attention, "QUERY_BLOCK", 25)
    fast = slt.attribute(model, transcoders, TOKENS, TOKEN, max_nodes=None)
    monkeypatch.setattr(
        attention.SoftmaxAttention, "backward_from", delta_net.GatedDeltaNet.backward_from
    )
    plain = slt.attribute(model, transcoders, TOKENS, TOKEN, max_nodes=None)
    close(fast.weights, plain.weights)
    close(*(torch.tensor([node.bias for node in graph.nodes]) for graph in (fast, plain)))


def test_what_the_frozen_model_does_not_reproduce_is_refused(transcoders, model_folder):
    model = slt.load_model(model_folder(), "cpu", model_class_name=KINDS[0])
    projection = model.model.layers[2].self_attn.v_proj
    projection.forward = lambda x: torch.nn.functional.linear(x, projection.weight).tanh()
    with pytest.raises(ValueError, match="does not reproduce this llama model in layer 2"):
        slt.attribute(model, transcoders, SHORT)
    with pytest.raises(ValueError, match="not one that we can freeze"):
        slt.attribute(slt.load_model(model_folder("granite4_mamba"), "cpu"), transcoders, SHORT)


@torch.no_grad()
def test_each_kind_of_target_has_its_real_value(llama, transcoders):
    output = llama(SHORT, output_hidden_states=True)
    logits, x = output.logits[0, -1], mlp_pairs(llama, SHORT, layer=3)[0]
    (first, second), vector = logits.topk(2).indices.tolist(), slt.Vector(torch.randn(32), layer=3)
    for target, value in [
        (None, logits[first] - logits.mean()),
        ("a", logits[tiny.tokenizer().encode("a")[0]] - logits.mean()),
        (slt.Margin(first), logits[first] - logits[second]),
        (slt.Margin(second), logits[second] - logits[first]),
        (vector, output.hidden_states[3][0, -1] @ vector.direction),
        (slt.Preactivation(3, 5, -3), x[0, -3] @ WEIGHTS[3]["W_enc"][5] + WEIGHTS[3]["b_enc"][5]),
    ]:
        graph = slt.attribute(llama, transcoders, SHORT, target, max_nodes=20)
        assert graph.nodes[0].activation == approx(value.item(), abs=1e-4)
        assert len(graph.targets) == (10 if target is None else 1) and graph.features
        assert_adds_up(graph)
        assert_adds_up(graph.prune())


def test_a_smaller_graph_has_the_same_edges_and_the_strongest_features(llama, transcoders):
    whole, small = (
        slt.attribute(llama, transcoders, TOKENS, TOKEN, max_nodes=n) for n in (None, 40)
    )
    places = [whole.index(node) for node in small.nodes]
    close(small.weights, whole.weights[places[:41]][:, places])
    assert {node[:4] for node in whole.features[:10]} <= {node[:4] for node in small.features}
    assert whole.scores == pytest.approx(whole.scores_of_expanded)

    merged = whole.weights[places[:41]].clone()
    error_at = {(n.layer, n.position): i for i, n in enumerate(whole.nodes) if n.kind == "error"}
    for index, node in enumerate(whole.nodes):
        if node.kind == "feature" and index not in places:
            merged[:, error_at[node.layer, node.position]] += merged[:, index]
    shares = (sizes := merged[:, places].abs()) / sizes.sum(1, keepdim=True)
    square = torch.cat([shares, torch.zeros(len(places) - 41, len(places))])
    reach = torch.linalg.inv(torch.eye(len(places)) - square)[0]
    errors, inputs = (
        sum(r for r, n in zip(reach, small.nodes, strict=True) if n.kind == k)
        for k in ("error", "input")
    )
    assert small.scores.replacement == approx(inputs / (inputs + errors), abs=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("name", ["granite", "qwen3_5_text"])
def test_interventions_are_those_of_plain_hooks(name, kind, transcoders, model_folder):
    model, plain = (
        slt.load_model(model_folder(name), "cpu", model_class_name=kind),
        tiny.model(name),
    )
    graph = slt.attribute(model, transcoders, SHORT, slt.Margin(TOKEN, 9), max_nodes=None)
    clean = Held(name, SHORT, WEIGHTS).run()
    low, high = (next(n for n in graph.features if n.layer == layer) for layer in (1, 3))
    error, token = (next(n for n in graph.nodes if n[:3] == (k, 1, 7)) for k in ("error", "input"))
    groups = {"feature": low, "error": error, "input": token, "all": [low, high, error, token]}
    effects = slt.intervene(model, transcoders, graph.prune(1, 1), groups, factor=3)

    def margin(nodes):
        def edit(x, y, layer):
            for node in (n for n in nodes if n.layer == layer and n.kind != "input"):
                now = (
                    activations(WEIGHTS[layer], x, 4)[0, node.position, node.number]
                    / node.activation
                )
                y = y + (3 - (float(now) if node.kind == "feature" else 1)) * written_by(
                    node, clean
                )
            return y

        push = 2 * written_by(token, clean) * (token in nodes)
        with (
            plain.model.layers[1].register_forward_pre_hook(lambda _, args: args[0] + push),
            at_mlp(plain, name, 1, lambda x, y: edit(x, y, 1)),
            at_mlp(plain, name, 3, lambda x, y: edit(x, y, 3)),
        ):
            logits = plain(SHORT, use_cache=False).logits[0, -1]
        return float(logits[TOKEN] - logits[9])

    for key, group in groups.items():
        nodes = group if key == "all" else [group]
        assert effects[key].measured == approx(margin(nodes) - margin([]), abs=3e-4)
    assert slt.intervene(model, transcoders, graph, high).predicted == approx(
        -graph.weights[0, graph.index(high)]
    )

    # A small change keeps every feature active, and then goes along all paths.
    column = graph.weights[:, graph.index(low)]
    later = sum(
        column[graph.index(n)] / n.activation * graph.weights[0, graph.index(n)]
        for n in graph.features
        if n.layer == 3
    )
    assert slt.intervene(model, transcoders, graph, low, 1.001).predicted == approx(
        0.001 * (column[0] + later), rel=1e-2
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_a_heads_part_of_an_edge_is_what_it_reads_of_the_source(name, transcoders, model_folder):
    model = slt.load_model(model_folder(name), "cpu")
    graph = slt.attribute(model, transcoders, SHORT, slt.Margin(TOKEN, 9), max_nodes=None)
    for position in (6, 9):
        source = next(
            node for node in graph.features if (node.layer, node.position) == (1, position)
        )
        split = slt.split_edge(model, transcoders, graph, source, graph.nodes[0])
        total = sum(split.heads.values()) + split.residual + split.mlps
        assert total == approx(graph.weights[0, graph.index(source)], abs=1e-4)
        assert {layer for layer, _ in split.heads} == {2, 3} and (split.residual != 0) == (
            position == 9
        )

    # Let the source reach one head of layer 2 and nothing else.
    held, path = (
        Held(name, SHORT, WEIGHTS),
        "linear_attn.out_proj" if "qwen" in name else "self_attn.o_proj",
    )
    outputs, projection = [], held.blocks[2].get_submodule(path)
    with projection.register_forward_pre_hook(lambda _, args: outputs.append(args[0])):
        clean = held.run()
        held.run(at_y={1: -written_by(source, clean)})
    only_head_1 = torch.cat([outputs[0][..., :8], outputs[1][..., 8:16], outputs[0][..., 16:]], -1)
    with projection.register_forward_pre_hook(lambda _, args: only_head_1):
        effect = (clean["logits"] - held.run()["logits"])[0, -1]
    assert split.heads[2, 1] == approx(effect[TOKEN] - effect[9], abs=1e-4)


def test_a_saved_graph_is_neuronpedias_and_loads_back(llama, transcoders):
    for number, target in enumerate(
        [None, slt.Vector(torch.randn(32), 3), slt.Preactivation(3, 5)]
    ):
        graph = slt.attribute(llama, transcoders, SHORT, target, max_nodes=30).prune()
        saved = json.loads(graph.save(f"graph{number}").read_text())
        assert {"slug", "scan", "prompt_tokens", "prompt"} <= set(saved["metadata"])
        required = {"node_id", "feature", "layer", "ctx_idx", "feature_type", "jsNodeId", "clerp"}
        assert all(required <= set(node) for node in saved["nodes"])
        assert len({node["node_id"] for node in saved["nodes"]}) == len(graph.nodes)
        assert len(saved["links"]) == graph.weights.count_nonzero()
        loaded = slt.Graph.load(f"graph{number}")
        assert (loaded.nodes, loaded.targets, loaded.scores) == (
            graph.nodes,
            graph.targets,
            graph.scores,
        )
        assert torch.equal(loaded.weights, graph.weights)
        effects = [
            slt.intervene(llama, transcoders, one, one.features[:2]) for one in (graph, loaded)
        ]
        assert effects[0] == effects[1]
    node, layer, feature = saved["nodes"][1], graph.nodes[1].layer, graph.nodes[1].number
    assert node["node_id"] == f"{layer}_{feature}_{graph.nodes[1].position}"
    assert node["feature"] == sum(range(layer + feature + 1)) + feature
    with pytest.raises(FileExistsError, match="already holds a report"):
        graph.save("graph0")
    Path("graph0/graph.json").write_text(json.dumps(saved | {"links": [{"source": "none"}]}))
    with pytest.raises(ValueError, match="is damaged"):
        slt.Graph.load("graph0")


@pytest.mark.parametrize(
    ("prompt", "target", "complaint"),
    [
        ([5], None, "needs 2 to 512"),
        ([5, 9999], None, "ids are 0 to 263"),
        (TOKENS.repeat(2, 1), None, "one prompt"),
        (SHORT, "two", "not one token"),
        (SHORT, slt.Margin(3, 3), "two different"),
        (SHORT, slt.Preactivation(2, 0), "no transcoder for layer 2"),
        (SHORT, slt.Preactivation(3, 0, 10), "no position 10"),
        (SHORT, slt.Vector(torch.ones(32), 1), "must be read after layer 1"),
        (SHORT, torch.ones(32), "A target is a token"),
    ],
)
def test_refusals(prompt, target, complaint, llama, transcoders):
    with pytest.raises(ValueError, match=complaint):
        slt.attribute(llama, transcoders, prompt, target)


def test_a_graph_is_not_checked_with_other_transcoders_or_nodes(llama, transcoders):
    graph = slt.attribute(llama, transcoders, SHORT, max_nodes=0)
    negated = transcoder(WEIGHTS[3] | {"W_dec": -WEIGHTS[3]["W_dec"]}, 3, 4)
    extra = transcoder(random_weights(seed=7), 2, 4)
    for others in (transcoders[:1], [transcoders[0], negated], [*transcoders, extra]):
        with pytest.raises(ValueError, match="another model or other transcoders"):
            slt.intervene(llama, others, graph, graph.nodes[-1])
    with pytest.raises(ValueError, match="is not a node of this graph"):
        graph.edges_into(slt.attribute(llama, transcoders, SHORT, TOKEN, max_nodes=0).nodes[0])


@pytest.mark.parametrize("name", ["granite", "qwen3_5_text"])
def test_bf16_weights_add_up_in_float32(name, transcoders, model_folder):
    halves = [one.to(torch.bfloat16) for one in transcoders]
    wide = slt.load_model(model_folder(name), "cpu", "bfloat16", compute_in_float32=True)
    graph = slt.attribute(wide, halves, SHORT, TOKEN, max_nodes=30)
    assert_adds_up(graph)
    narrow = slt.load_model(model_folder(name), "cpu", "bfloat16", compute_in_float32=False)
    rough = slt.attribute(narrow, halves, SHORT, TOKEN, max_nodes=30)
    assert rough.token_attribution == pytest.approx(graph.token_attribution, abs=0.1)
    with pytest.warns(UserWarning, match="compute_in_float32"):
        slt.intervene(narrow, halves, rough, rough.features[0])


def test_the_command(model_folder, llama, transcoders, capsys):
    for layer, weights in WEIGHTS.items():
        save_release(f"set/transcoder_layer{layer}.pt", weights, layer, k=4)
    messages = [{"role": "user", "content": "Save [b]it"}]
    Path("chat.json").write_text(
        "\ufeff" + json.dumps({"messages": messages}, indent=1), newline="\r\n"
    )
    flags = ["graph", "--model", model_folder(), "--transcoders", "set", "--max_nodes", "50"]
    assert (
        main(
            [*flags, "--conversation", "chat.json", "--token", "a", "--check", "2", "--out", "out"]
        )
        == 0
    )
    expected = slt.attribute(llama, transcoders, messages, slt.Margin("a"), max_nodes=50).prune()
    close(slt.Graph.load("out").weights, expected.weights)
    effect = slt.intervene(llama, transcoders, expected, expected.features[0])
    assert f"{effect.measured:.3f}"[:-1] in capsys.readouterr().out
    assert main([*flags, "--prompt", "Hello", "--feature", "3:x", "--out", "other"]) == 1
    assert "LAYER:N" in capsys.readouterr().err
