"""The index against a brute-force pass: plain hooks, the formula in float64, and Python loops."""

import gzip
import json
import math
import random
import signal
import struct
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import pandas
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.features.index import building, passages, table
from sae_lens_transcoders.features.index.leaderboard import Leaderboard

from support import tiny
from support.common import DEVICES, close, logits_of
from support.corpus import conversations, prose, write_jsonl
from support.indices import word_detectors
from support.runs import torchrun
from support.truth import (
    activations,
    mlp_pairs,
    python,
    random_weights,
    release_transcoder,
    save_release,
)

TEXT = tiny.tokenizer().decode


@pytest.fixture
def llama(model_folder):
    """One for each test, since `word_detectors` changes it."""
    return slt.load_model(model_folder(), "cpu", model_class_name="AutoModelForCausalLM")


def token_rows(n_rows, seed=0):
    """Of unequal lengths and few letters, and some twice, so that there are repeats."""
    rng = random.Random(seed)
    rows = [rng.choices(range(64, 76), k=rng.randint(2, 40)) for _ in range(n_rows)]
    return rows + rows[:5]


def all_activations(rows, weights, layer, k, signed=False):
    plain, found = tiny.model("llama"), []
    for row in rows:
        x = mlp_pairs(plain, torch.tensor([row]), layer=layer)[0][0]
        found.append(activations(weights, x, k, signed).index_fill(0, torch.tensor(0), 0))
    return found


def assert_is_brute_force(card, rows, values):
    values = [own[:, card.feature].tolist() for own in values]
    firings = [
        (a, row, at) for row, own in zip(rows, values, strict=True) for at, a in enumerate(own) if a
    ]
    assert card.firing_rate == pytest.approx(len(firings) / sum(len(row) - 1 for row in rows))
    positive = [one for one in firings if one[0] > 0]
    bounds = zip(card.bin_edges, card.bin_edges[1:], strict=False)
    assert card.histogram == [sum(low <= a < high for a, *_ in positive) for low, high in bounds]
    assert sum(card.histogram) == len(positive)

    def window(row, own, at):
        part = slice(max(0, at - 20), at + 7)
        return [TEXT([token]) for token in row[part]], own[part]

    best, by_token = {}, defaultdict(float)
    for row, own in zip(rows, values, strict=True):
        at = own.index(peak := max(own))
        if peak > best.get(key := tuple(row[max(0, at - 9) : at + 1]), [0])[0]:
            best[key] = peak, *window(row, own, at)
    expected = sorted(best.values(), reverse=True)[:8]
    assert [one.tokens[: one.peak + 1] for one in card.contexts] == [
        tokens[: own.index(peak) + 1] for peak, tokens, own in expected
    ]
    for a, row, at in positive:
        by_token[TEXT([row[at]])] = max(a, by_token[TEXT([row[at]])])
    assert dict(card.peak_tokens) == pytest.approx(dict(Counter(by_token).most_common(6)), abs=1e-4)
    assert card.max_activation == pytest.approx(max(by_token.values(), default=0), abs=1e-4)

    windows = [
        window(row, own, at)
        for row, own in zip(rows, values, strict=True)
        for at, a in enumerate(own)
        if a
    ]
    for one in card.contexts + card.samples:
        own = pytest.approx(one.activations, rel=1e-3, abs=1e-4)
        assert any(tokens == one.tokens and truth == own for tokens, truth in windows)
    bins = [math.floor(3 * math.log2(one.activation)) for one in card.samples]
    assert bins == sorted(set(bins), reverse=True)
    assert all(one.activation < card.contexts[-1].activation for one in card.samples)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("k", "signed"), [(8, False), (0, False), (24, True)])
def test_the_index_equals_a_brute_force_pass(k, signed, device, model_folder, monkeypatch):
    monkeypatch.setattr(table, "ROWS_PER_GROUP", 20)
    monkeypatch.setattr(building, "_ROWS_AT_ONCE", 40)
    monkeypatch.setattr(passages, "TOKENS_PER_FILE", 700)
    weights, rows = {n: random_weights(seed=n) for n in (0, 2)}, token_rows(150)
    for layer, own in weights.items():
        save_release(f"tcs/transcoder_layer{layer}.pt", own, layer, k, signed)
    model = slt.load_model(model_folder(), device, "float32")
    slt.index_features(model, slt.load_transcoders("tcs", device), rows, "index")
    index, plain = slt.FeatureIndex.load("index"), tiny.model("llama")
    cards = list(index)
    assert [(c.layer, c.feature) for c in cards] == [(n, f) for n in (0, 2) for f in range(96)]
    assert index.cards([(2, 95), (0, 3), (2, 40)]) == [cards[191], cards[3], cards[136]]
    assert sum(len(card.samples) for card in cards) > 100
    for layer, own in weights.items():
        values = all_activations(rows, own, layer, k, signed)
        effects = (plain.model.norm.weight * own["W_dec"]) @ plain.lm_head.weight[:261].T
        for card in cards[layer * 48 :][:96:2]:
            assert_is_brute_force(card, rows, values)
            order = effects[card.feature].argsort(descending=True).tolist()
            assert card.promotes == [TEXT([token]) for token in order[:8]]
            assert card.suppresses == [TEXT([token]) for token in order[::-1][:8]]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=60), st.randoms())
def test_a_leaderboard_keeps_the_best_of_each_key_in_any_order(entries, rng):
    owners, keys = torch.tensor(entries, dtype=torch.long).view(-1, 2).T
    scores = torch.tensor(rng.sample(range(-99, 99), len(entries))).float()
    board = Leaderboard(4, 3, {"key": torch.tensor(0), "entry": torch.tensor(0)})
    for some in torch.arange(len(entries)).split(rng.randint(1, 9)):
        fields = lambda i, some=some: {"key": keys[some[i]], "entry": some[i]}  # noqa: E731
        board.offer(owners[some], scores[some], keys[some], fields)
    for owner in range(4):
        rising = [i for i in scores.argsort().tolist() if owners[i] == owner]
        best = sorted({int(keys[i]): i for i in rising}.values(), key=lambda i: -scores[i])[:3]
        assert board.fields["entry"][owner][board.scores[owner].isfinite()].tolist() == best


def assert_same_cards(one, other):
    def plain(card):
        shown = card.contexts + card.samples
        texts = [e.tokens[: e.peak + 1] for e in card.contexts], len(shown), card.promotes
        return (
            texts,
            card.histogram,
            card.firing_rate,
            pytest.approx([e.activation for e in shown], abs=1e-4),
        )

    assert [(*own[:3], own[3].expected) for own in map(plain, one)] == list(map(plain, other))


@pytest.fixture
def command(model_folder):
    save_release("tcs/transcoder_layer1.pt", random_weights(), k=8)
    write_jsonl(Path("a.jsonl"), [{"input_ids": row} for row in token_rows(300)])
    return ["index", "tcs", "--model", model_folder(), "--data", "a.jsonl", "--out"]


KILLED = """
import os, sys
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.features.index import building
building.SECONDS_BETWEEN_SAVES, write, n_saves = 0, building.write_table, []
building.time.monotonic = lambda: 0

def until_killed(parts):
    yield from parts
    n_saves.append(1)
    if len(n_saves) == 3:
        os.kill(os.getpid(), 9)

building.write_table = lambda file, manifest, parts: write(file, manifest, until_killed(parts))
main(sys.argv[1:])
"""


def test_a_run_that_is_killed_in_mid_save_resumes_to_the_same_index(command):
    assert main([*command, "whole"]) == 0
    assert python("-c", KILLED, *command, "broken", check=False).returncode == -signal.SIGKILL
    whole, broken = map(slt.FeatureIndex.load, ("whole", "broken"))
    assert 0 < broken.sources["a.jsonl"] < whole.sources["a.jsonl"] and not broken.is_complete
    assert main([*command, "broken"]) == 0
    resumed = slt.FeatureIndex.load("broken")
    assert list(resumed) == list(whole) and resumed.is_complete
    assert not list(Path("broken").glob(".partial*"))
    assert pandas.read_parquet("broken/passages")["passage"].is_unique
    assert broken[1, 0].feature == 0  # an open index outlives its file


def test_ranks_make_the_index_of_one_process_and_go_on_from_it(command):
    assert main([*command, "one"]) == 0
    assert main([*command, "two", "--max_tokens", "1000"]) == 0
    job = torchrun(2, "-m", "sae_lens_transcoders", *command, "two")
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == 0, errors[-3000:]
    assert_same_cards(*map(slt.FeatureIndex.load, ("two", "one")))


def test_more_text_is_added_and_none_is_counted_twice(llama):
    transcoder, first, second = release_transcoder()[0], token_rows(40), token_rows(30, seed=1)
    parts = [
        slt.index_features(llama, transcoder, rows, f"part{len(rows)}") for rows in (first, second)
    ]
    whole = slt.index_features(llama, transcoder, first + second, "whole")
    for rows in (first[:9], second, first, first, second):
        index = slt.index_features(llama, transcoder, rows, "index")
    assert_same_cards(index, whole)
    for card, *own in zip(index, *parts, strict=True):
        assert list(card.firing_rates.values()) == [one.firing_rate for one in own]
    for changed in (first[:5] + second + first, first[:5]):
        with pytest.raises(ValueError, match="goes on otherwise"):
            slt.index_features(llama, transcoder, changed, "index")
    assert list(slt.FeatureIndex.load("index")) == list(index)


def test_a_text_file_that_has_grown_or_moved_is_read_on_from_mid_context(llama):
    transcoder, rows = release_transcoder()[0], prose(30)
    for name, n_rows in (("a.jsonl", 11), ("moved.jsonl", 30)):
        index = slt.index_features(
            llama, transcoder, write_jsonl(Path(name), rows[:n_rows]), "index"
        )
    whole = slt.index_features(llama, transcoder, "moved.jsonl", "whole")
    assert index.sources == {"a.jsonl": whole.sources["moved.jsonl"]}
    assert [card.histogram for card in index] == [card.histogram for card in whole]
    for changed, options in ((rows[::-1], {}), (rows[:3] + rows[5:], {"max_tokens": 9})):
        with pytest.raises(ValueError, match=r"has changed|goes on otherwise"):
            slt.index_features(
                llama, transcoder, write_jsonl(Path("moved.jsonl"), changed), "index", **options
            )
    same_header = write_jsonl(Path("other.jsonl"), rows[:3] + prose(9, seed=5))
    assert len(slt.index_features(llama, transcoder, same_header, "index").sources) == 2


def test_files_of_the_users_in_the_folder_stay(llama):
    (own := Path("index/passages/part-00000.parquet")).parent.mkdir(parents=True)
    own.write_text("mine")
    assert slt.index_features(llama, release_transcoder()[0], prose(3), "index").search("river")
    assert own.read_text() == "mine"


def test_a_word_has_its_bounds_in_any_script(llama):
    index = slt.index_features(
        llama, release_transcoder()[0], ["über ARTICLE getTax 日本語"], "index"
    )
    best = {
        word: max((c.score for c in index.search(word)), default=0)
        for word in ("ber", "ÜBER", "art", "article", "tax", "本")
    }
    assert best["ber"] == 0 < best["art"] < best["article"] and all(
        best[word] for word in ("ÜBER", "tax", "本")
    )


def test_an_index_refuses_what_it_was_not_made_with(llama, model_folder):
    transcoder, other = (release_transcoder(seed=seed)[0] for seed in (0, 1))
    index = slt.index_features(llama, transcoder, rows := token_rows(5), "index")
    graph = slt.attribute(llama, other, rows[0], max_nodes=4)
    other_model = tiny.model("llama", seed=1)
    other_model.tokenizer = tiny.tokenizer()
    for cause, call in [
        ("another transcoder", lambda: slt.index_features(llama, other, rows, "index")),
        ("another transcoder", lambda: slt.steer(llama, other, {1: 1.0}, units=index)),
        ("another transcoder", lambda: index.neighbours(other, 1, 0)),
        ("another transcoder", lambda: graph.with_cards(index)),
        ("other weights", lambda: slt.index_features(other_model, transcoder, rows, "index")),
        (
            "n_contexts 8",
            lambda: slt.index_features(llama, transcoder, rows, "index", n_contexts=2),
        ),
        ("no layer 0", lambda: index[0, 1]),
        ("0 to 95", lambda: index[1, -1]),
        ("layer, number", lambda: index[1]),
        ("Search for a text", lambda: index.search(" ")),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    assert index.neighbours(transcoder.to(torch.bfloat16), 1, 0)
    with FileLock("index/.lock"), pytest.raises(FileExistsError, match="Another process"):
        slt.index_features(llama, transcoder, rows, "index")
    Path("index/features.parquet").write_bytes(Path("index/features.parquet").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"features\.parquet as an index"):
        slt.FeatureIndex.load("index")


def test_a_conversations_contexts_name_their_turn_or_schema(llama):
    index = slt.index_features(
        llama, word_detectors(llama, "L7=", "abc"), conversations(9), "index"
    )
    spans = [{one.span for one in index[0, feature].contexts} for feature in range(3)]
    assert spans == [{"schema of look"}, {"user turn 1"}, {"assistant turn 1"}]
    (context,) = index[0, 1].contexts
    assert "".join(context.tokens[: context.peak + 1]).endswith("<|turn|>user\nTask 7")


@pytest.fixture
def planted(llama):
    """Feature 0 fires on Q and promotes x, 1 on Z and i, and 2 on J and x. 3 never fires."""
    rng, transcoder = random.Random(0), word_detectors(llama, "QZJ#", "xixw")
    texts = [row["text"] for row in prose(40)]
    words = ["Quilt", "Quilts", "quilt or Zinc", "a Jar"]
    rows = [f"{text} {rng.randint(10, 99)} {words[i % 4]} {i}" for i, text in enumerate(texts)]
    return slt.index_features(llama, transcoder, rows, "index"), transcoder


def numbers(cards):
    assert [card.score for card in cards] == sorted((card.score for card in cards), reverse=True)
    return [card.feature for card in cards]


def test_each_search_finds_the_planted_feature(planted, llama):
    index, transcoder = planted
    assert numbers(index.search("QUILT")) == [0] and numbers(index.search("or  zinc", 1)) == [1]
    assert index.search("uilt") == index.search("(.*") == index.search("quilt", layers=[]) == []
    assert set(numbers(index.search_promoted(" X", 2))) == {0, 2}
    assert numbers(index.search_examples(llama, transcoder, ["Zoo Q", "a Z"], ["Q", "J"])) == [1]
    assert numbers(index.search_examples(llama, transcoder, ["Jam"])) == [2]
    assert numbers(index.neighbours(transcoder, 0, 0, n=1)) == [2]
    (best,) = index.search_direction(transcoder, slt.Vector(3 * transcoder.W_dec[1].detach(), 1), 1)
    assert (best.feature, best.score) == (1, pytest.approx(1))
    assert [index[0, f].label for f in (1, 3)] == ["Z → i", "never fired"]


def test_steering_in_units_of_the_largest_activation(planted, llama):
    (index, transcoder), tokens = planted, torch.tensor([[1, 2, 3]])
    for edit in (slt.steer, slt.set_features):
        with slt.hooked(llama, edit(llama, transcoder, {1: 2.0}, units=index)):
            in_units = logits_of(llama, tokens)
        with slt.hooked(llama, edit(llama, transcoder, {1: 2 * index[0, 1].max_activation})):
            close(in_units, logits_of(llama, tokens))
        assert not torch.allclose(in_units, logits_of(llama, tokens), atol=1e-3)
    with pytest.raises(ValueError, match="0:3 never fired"):
        slt.steer(llama, transcoder, {3: 1.0}, units=index)


def test_profiles_are_the_indexs_cards(llama):
    transcoder, rows = release_transcoder()[0], token_rows(80)
    index, page = (
        slt.index_features(llama, transcoder, rows, "index"),
        slt.profile_features(llama, transcoder, [40, 3], rows),
    )
    both = page.profiles, index.cards([(1, 40), (1, 3)])
    assert_same_cards(*([replace(card, samples=[]) for card in own] for own in both))
    assert page.to_dict()["profiles"][1] == asdict(page.profiles[1])


def test_pandas_opens_it(planted):
    features, stored = (
        pandas.read_parquet("index/features.parquet"),
        pandas.read_parquet("index/passages"),
    )
    context = features.set_index(["layer", "feature"]).loc[0, 1]["contexts"][0]
    passage = stored.set_index("passage").loc[context["passage"]]
    assert passage["tokens"][context["position"] - passage["start"]] == "Z"


def test_neuronpedias_files_hold_the_cards(planted):
    index, card = planted[0], planted[0][0, 2]
    index.export_neuronpedia("some", [(0, 2)]), index.export_neuronpedia("all")
    record = json.loads(Path("some/5.json").read_text())
    assert record["index"] == 5 and record["top_logits"] == card.promotes
    top = record["examples_quantiles"][0]["examples"][0]
    assert top["tokens"][top["train_token_ind"]] == "J"
    assert top["tokens_acts_list"] == pytest.approx(card.contexts[0].activations, rel=1e-3)
    assert sum(record["histogram"]) == pytest.approx(sum(card.histogram), abs=0.1)
    listed = json.loads(gzip.decompress(Path("all/index.json.gz").read_bytes()))["0"]
    packed = Path("all", listed["filename"]).read_bytes()[listed["offsets"][2] :]
    assert json.loads(gzip.decompress(packed[4:][: struct.unpack("<I", packed[:4])[0]])) == record
    with pytest.raises(FileExistsError):
        index.export_neuronpedia("all")


def test_the_command_searches_in_every_way(planted, llama, capsys):
    llama.save_pretrained("model"), tiny.tokenizer().save_pretrained("model")
    slt.save_release(planted[1], "tcs")
    slt.Vector(planted[1].W_dec[1].detach(), 1).save("v.safetensors")
    for number, (flags, feature) in enumerate(
        [
            (["--search", "jar"], 2),
            (["--promotes", "i"], 1),
            (["--features", "0:3"], 3),
            (["--near", "0:2"], 0),
            (["--direction", "v.safetensors"], 1),
            (["--like", "Q Z", "--unlike", "Z", "--model", "model"], 0),
        ]
    ):
        assert main(["features", "tcs", "--index", "index", *flags, "--out", f"out{number}"]) == 0
        saved = json.loads(Path(f"out{number}/results.json").read_text())
        assert saved["profiles"][0]["feature"] == feature
        assert f"0:{feature}" in capsys.readouterr().out
    assert main(["features", "--index", "index", "--near", "0:2"]) == 1
    assert "needs the index's transcoders" in capsys.readouterr().err
    assert main(["features", "--index", "index", "--neuronpedia", "--out", "files"]) == 0
    assert Path("files/layer_0.bin").exists()
