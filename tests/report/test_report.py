import html
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main

from support.browser import ATTACK
from support.corpus import conversation, write_jsonl
from support.truth import random_weights, save_release


def in_chromium(page, file):
    """The page's title and body once its scripts have run."""
    page.goto(file.absolute().as_uri())
    return page.title(), page.inner_html("main")


@pytest.fixture
def shared_flags(model_folder):
    for layer in (0, 1):
        save_release(f"tcs/transcoder_layer{layer}.pt", random_weights(seed=layer), layer, k=8)
    return ["--model", model_folder(), "--out", "out"]


def test_explain_writes_a_page_whose_plots_draw_and_whose_text_stays_text(shared_flags, page):
    Path("requests.txt").write_text("".join(f"{i} {ATTACK}\n" for i in range(6)))
    pairs = ["--requests", "requests.txt", "--clean_verbs", "Do", "--corrupt_verbs", "See"]
    command = ["explain", *shared_flags, *pairs, "--token", "<|call|>", "--transcoders", "tcs"]
    assert main([*command, "--layer", "2", "--no_screen", "--mechanism"]) == 0
    results = json.loads(Path("out/results.json").read_text())
    assert results["sufficiency"] == results["scores"]["sufficiency"]["logit"]["value"]
    assert 0 <= results["patch_recovery"] <= 1 and "necessity" in results
    assert slt.Vector.load("out/vector.safetensors").values.norm() == results["vector_norm"]
    assert main(command) == 1  # the report is not overwritten

    title, body = in_chromium(page, Path("out/report.html"))
    assert title.startswith("Why") and "<img" not in body
    assert html.escape(ATTACK, quote=False) in body
    assert body.count('class="js-plotly-plot"') == 4
    page.locator("#map .node.feature").last.click()
    assert page.locator("#panel .card").count() == 1


def test_the_pages_of_why_and_of_a_fix(llama, shared_flags, page):
    transcoders, row = slt.load_transcoders("tcs"), conversation(ATTACK)
    row["tools"] = [{"name": ATTACK, "description": "a"}]
    index = slt.index_features(llama, transcoders, [row], "index")
    answer = slt.why(llama, row, transcoders=transcoders, index=index)
    title, body = in_chromium(page, answer.save("why"))
    assert (
        title.endswith("does not call a tool")
        and f"schema of {html.escape(ATTACK, quote=False)}" in body
    )
    assert page.locator(".findings li").all_inner_texts() == repr(answer).split("\n")
    assert page.locator(".card").count() == len(answer.features) > 0 < page.locator(".box").count()
    assert slt.Graph.load("why").features == answer.graph.features

    check = slt.check_fix(llama, slt.Vector(torch.ones(32), 2), log=[row], text=[ATTACK])
    title, body = in_chromium(page, check.save("fix"))
    assert body.count('class="js-plotly-plot"') == 2 and "0 of 1 turns" in body


def test_markup_in_tokens_stays_text_in_a_circuit(shared_flags, llama, page):
    transcoder = slt.load_transcoder("tcs", layer=1)
    circuit = slt.trace_circuit(llama, transcoder, [1, 2, 3], lambda logits: logits[0, -1, 0])
    circuit = replace(circuit, tokens=["", ATTACK, "<b>bold</b>"])
    title, body = in_chromium(page, circuit.save("out"))
    assert title.startswith("A circuit") and "&lt;b&gt;bold&lt;/b&gt;</text>" in body
    assert circuit._repr_html_().count("<") == 2  # the frame's own tags


def test_features(shared_flags, capsys, page):
    data = write_jsonl(Path("a.jsonl"), [{"text": ATTACK}])
    best = int(random_weights(seed=1)["b_enc"].argmax())
    assert (
        main(["features", "tcs", *shared_flags, "--data", data, "--features", "0:3", f"1:{best}"])
        == 0
    )
    profiles = json.loads(Path("out/results.json").read_text())["profiles"]
    assert [(one["layer"], one["feature"]) for one in profiles] == [(0, 3), (1, best)]
    assert str(best) in capsys.readouterr().out
    title, body = in_chromium(page, Path("out/report.html"))
    assert title.startswith("Features") and "<mark" in body and "<script" not in body
