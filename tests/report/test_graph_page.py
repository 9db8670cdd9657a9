"""The graph's page, in a browser, with markup in the prompt, the contexts and the user's names."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main

from support.browser import ATTACK
from support.corpus import conversation
from support.truth import release_transcoder

PROMPT = conversation(f"Save {ATTACK}")
PROMPT["messages"].pop()


@pytest.fixture
def transcoders():
    return [release_transcoder(layer, k=4, seed=layer)[0] for layer in (0, 1, 2)]


@pytest.fixture
def graph(llama, transcoders):
    index = slt.index_features(llama, transcoders, [PROMPT, ATTACK], "index")
    whole = slt.attribute(llama, transcoders, PROMPT, slt.Margin("<|call|>"), max_nodes=150)
    # The tiny tokenizer has one token a letter, and a real one may have a whole tag as one.
    tokens = [*whole.tokens[:-2], ATTACK, "<b>"]
    graph = replace(whole, tokens=tokens).prune().with_cards(index)
    card = next(iter(graph.cards.values()))
    card.contexts[0].tokens[0] = card.promotes[0] = ATTACK
    return graph


def opened(page, graph, folder="out"):
    page.goto(graph.save(folder).with_name("report.html").absolute().as_uri())


def dot(page, graph, node):
    return page.locator(f'[data-node="{graph.node_id(node)}"]')


def saved(page, button, name):
    with page.expect_download() as download:
        button() if callable(button) else page.click(button)
    download.value.save_as(name)
    return Path(name).absolute()


def test_it_opens_on_a_summary_and_a_click_shows_the_card_and_edges(page, graph):
    opened(page, graph)
    top, header = graph.features[0], page.inner_text("main").partition("Summary")[0]
    for fact in (graph.model, "<|call|>", ATTACK, f"{graph.scores.replacement:.2f}"):
        assert fact in header
    assert f"{100 * graph.targets[0].probability:.3g}%" in header
    assert 3 < page.locator(".box").count() == len(graph.groups) + len(graph.pinned) <= 15
    dot(page, graph, top).dispatch_event("click")
    assert page.input_value("#panel .name") == graph.cards[top.layer, top.number].label
    assert ATTACK in page.inner_text("#panel .card")
    for title, edges in (
        ("inputs", graph.edges_into(top, 6)),
        ("outputs", graph.edges_from(top, 6)),
    ):
        shown = page.locator(f"#panel .list:has-text('Strongest {title}') b").all_inner_texts()
        weights = [float(text.replace("\u2212", "-")) for text in shown]
        assert weights == pytest.approx([edge.weight for edge in edges], rel=0.05)


def test_the_slider_prunes_and_spans_unfold(page, graph):
    opened(page, graph)
    for n_nodes in (7, 0, 40):
        page.fill("#prune", str(n_nodes))
        best = [graph.nodes[i] for i in graph.influence.topk(n_nodes).indices]
        drawn = page.locator("#map .node").evaluate_all("all => all.map(one => one.dataset.node)")
        assert set(drawn) == set(map(graph.node_id, [*best, *graph.pinned]))
    n_tokens = page.locator("#map .token").count()
    page.locator(".fold:has-text('user turn 1')").click()
    assert page.locator("#map .token").count() < n_tokens
    assert page.locator(".fold:has-text('schema of look')").count() == 1


def test_groups_made_in_the_page_are_kept_and_load_in_python(page, graph, llama, transcoders):
    opened(page, graph)
    first, second, third = graph.features[0], graph.features[9], graph.features[4]
    dot(page, graph, first).dispatch_event("click")
    dot(page, graph, second).dispatch_event("click", {"shiftKey": True})
    page.click("#panel button:text-is('Group')")
    page.fill("#panel .name", ATTACK)
    dot(page, graph, third).dispatch_event("click")
    page.select_option("#panel select", "No group")
    page.fill("#panel .name", "mine")
    page.click("#panel button:text-is('Pin')")
    boxes = page.locator(".box b").all_inner_texts()
    assert {ATTACK, "mine"} <= set(boxes)

    annotated = graph.with_annotations(file := saved(page, "#save", "annotations.json"))
    assert annotated.groups[ATTACK] == [first, second] and third in annotated.pinned
    effects = slt.intervene(llama, transcoders, annotated, annotated.groups)
    assert effects[ATTACK].measured == pytest.approx(
        slt.intervene(llama, transcoders, graph, [[first, second]])[0].measured, abs=1e-5
    )
    again = slt.Graph.load(annotated.save("again"))
    assert again.groups == annotated.groups and again.label(third) == "mine"
    assert again.label(first) == graph.label(first) and not again.cards

    page.reload()
    assert page.locator(".box b").all_inner_texts() == boxes
    for_a_colleague = saved(page, "#save-page", "sent.html")
    page.click("#reset")
    assert ATTACK not in page.locator(".box b").all_inner_texts()
    Path("other.json").write_text(file.read_text().replace(graph.identity, "0"))
    page.set_input_files("#file", "other.json")
    page.wait_for_selector("#message:has-text('no annotations for this prompt')")
    page.set_input_files("#file", file)
    page.wait_for_selector(".box:has-text('mine')")
    page.evaluate("localStorage.clear()")
    page.goto(for_a_colleague.as_uri())
    assert page.locator(".box b").all_inner_texts() == boxes
    with pytest.raises(ValueError, match="another prompt"):
        graph.with_annotations("other.json")
    with pytest.raises(ValueError, match="pruned further"):
        graph.prune(0.05).with_annotations(file)


def test_it_works_in_a_notebooks_frame_and_on_a_phone(page, graph):
    page.set_viewport_size({"width": 390, "height": 800})
    page.set_content(graph._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator(".box.feature").first.click()
    frame.locator("#panel .name").fill("mine")
    assert frame.locator(".box:has-text('mine')").count() == 1
    assert frame.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
    assert saved(page, lambda: frame.locator("#save").dispatch_event("click"), "a.json").exists()


def test_a_graph_without_features_has_a_page(page, llama, transcoders):
    opened(page, slt.attribute(llama, transcoders, "ab", max_nodes=0))
    page.locator(".box.target").first.click()
    assert "Strongest inputs" in page.inner_text("#panel")


def test_proposed_groups_are_of_features_that_read_and_write_alike(graph):
    """Three families of two: one reads another position, and one has the opposite effect."""
    target, inputs = graph.nodes[0], [node for node in graph.nodes if node.kind == "input"]
    features = [graph.features[0]._replace(number=n, activation=1.0) for n in range(6)]
    weights = torch.zeros(7, 7 + len(inputs))
    weights[0, 1:7] = torch.tensor([6, 5, 4, 3, -2, -1])
    weights[[1, 2, 5, 6], 9] = weights[[3, 4], 12] = 1
    features[2:4] = [node._replace(position=5) for node in features[2:4]]
    made = replace(graph, nodes=[target, *features, *inputs], weights=weights)
    assert list(made.groups.values()) == [features[:2], features[2:4], features[4:]]
    assert made.effects[1:7].tolist() == [6, 5, 4, 3, -2, -1] and made.effects[12] == 7


def test_the_command_takes_cards_from_an_index(graph, transcoders, model_folder):
    slt.save_release(transcoders, "tcs")
    flags = ["--transcoders", "tcs", "--model", model_folder(), "--index", "index", "--out", "out"]
    assert main(["graph", *flags, "--prompt", "Save", "--max_nodes", "9"]) == 0
    node = slt.Graph.load("out").features[0]
    label = slt.FeatureIndex.load("index")[node.layer, node.number].label
    assert label in [
        one["clerp"] for one in json.loads(Path("out/graph.json").read_text())["nodes"]
    ]
    assert f'id="card-{node.layer}-{node.number}"' in Path("out/report.html").read_text()
