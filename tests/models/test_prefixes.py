"""A prefix that conversations share runs once and counts once, against whole plain passes."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sae_lens import LanguageModelSAETrainingRunner
from transformers import AutoTokenizer

import sae_lens_transcoders as slt
from sae_lens_transcoders.data import repeats
from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.training import feeds

from support import tiny
from support.corpus import sentence, write_jsonl
from support.truth import assert_same_weights, at_mlp, formula, mlp_pairs, release_transcoder

KINDS = ["AutoModelForCausalLM", "TransformerBridge"]


def n_shared(one, other):
    return next(
        (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b),
        min(len(one), len(other)),
    )


def agent_log(n_rows, seed=0):
    """Two system prompts that start alike, rows that continue earlier ones, and a duplicate."""
    rng, rows = random.Random(seed), []
    start = sentence(random.Random(0), 25)
    for i in range(n_rows):
        turns = [{"role": "system", "content": f"{start} {'xyz' * 9 if i % 2 else 'abc'}"}]
        turns = rows[-1]["messages"] if i % 5 == 4 else turns
        new = [{"role": role, "content": sentence(rng, 2)} for role in ("user", "assistant")]
        rows.append({"messages": [*turns, *new]})
    return [*rows, rows[0]]


def with_first_new(rows, folder):
    """Each conversation's tokens, and the first position that no earlier one has."""
    options = {"mode": "agnostic"} if Path(folder, "tekken.json").exists() else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    every = [tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in rows]
    return [
        (torch.tensor([ids]), max([1, *(n_shared(ids, e) for e in every[:i])]))
        for i, ids in enumerate(every)
    ]


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=30), st.integers(0, 30)
)
def test_the_trie_knows_the_longest_prefix_also_after_a_resume(rows, cut):
    seen = repeats.SeenPrefixes()
    for i, row in enumerate(rows):
        if i == cut:
            state, seen = seen.state_dict(), repeats.SeenPrefixes()
            seen.load_state_dict(state)
        assert seen.add(row) == max([0, *(n_shared(row, e) for e in rows[:i])])


def test_the_trie_is_bounded_and_keeps_a_prefix_that_is_in_use(monkeypatch):
    monkeypatch.setattr(repeats, "CAPACITY", 500)
    seen = repeats.SeenPrefixes()
    found = [seen.add([7] * 100 + [1000 + i] * 20) for i in range(500)]
    assert found == [0] + [100] * 499
    assert sum(map(len, seen.state_dict())) < 1100


@pytest.mark.parametrize("layer", [1, 3])
@pytest.mark.parametrize("name", [*tiny.MLPS, "granite4_mamba"])
def test_training_gets_each_distinct_tokens_own_input_once(name, layer, settings_for, model_folder):
    rows, plain = agent_log(12), tiny.model(name)
    expected = torch.cat(
        [
            mlp_pairs(plain, ids, name.removesuffix("_mamba"), layer)[0][0, first:]
            for ids, first in with_first_new(rows, model_folder(name))
        ]
    )
    sizes = {"train_batch_size_tokens": len(expected), "n_sequences_in_buffer": 1}
    sizes["activations_mixing_fraction"] = 0
    place = {"model_name": model_folder(name), "hook_name": f"blocks.{layer}.mlp"}
    cfg = settings_for({"outlier_factor": torch.inf}, **sizes, **place)
    ((_, (x,), _),) = LanguageModelSAETrainingRunner(cfg, override_dataset=rows).store.next_batch()
    distances = torch.cdist(x, expected, p=torch.inf)
    assert distances.amin(0).max() < 5e-4 and distances.amin(1).max() < 5e-4
    torch.testing.assert_close(x.mean(0), expected.mean(0), atol=1e-5, rtol=0)


def test_a_refill_holds_a_bounded_number_of_repeated_tokens(settings_for, monkeypatch):
    def first_batch():
        cfg = settings_for(activations_mixing_fraction=0, train_batch_size_tokens=600)
        store = LanguageModelSAETrainingRunner(cfg, override_dataset=agent_log(30)).store
        run, sizes = store.model_pass._run, []
        store.model_pass._run = lambda rows: sizes.append(len(rows)) or run(rows)
        store._pools["general"].take(600)
        return max(sizes), sum(sizes)

    most, total = first_batch()
    monkeypatch.setattr(feeds, "MAX_REPEATED_TOKENS", 500)
    bounded, same_total = first_batch()
    assert bounded <= 5 < most and same_total == total


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["gpt2", "granite4", "qwen3_5", "mistral3", "gemma2"])
def test_evaluation_counts_each_distinct_token_once(name, kind, device, model_folder):
    rows, plain, (transcoder, weights) = agent_log(12), tiny.model(name), release_transcoder()
    xs, ys, losses = [], [], []
    for ids, first in with_first_new(rows, model_folder(name)):
        x, y = mlp_pairs(plain, ids, name)
        xs.append(x[0, first:]), ys.append(y[0, first:])

        def splice(x, y, first=first):
            return torch.cat([y[:, :first], formula(weights, x[:, first:], 8).float()], dim=1)

        with at_mlp(plain, name, 1, splice):
            logits = plain(ids, use_cache=False).logits[0, first:-1]
        losses.append(F.cross_entropy(logits, ids[0, first + 1 :], reduction="none"))
    x, y = torch.cat(xs), torch.cat(ys)
    explained = 1 - (y - formula(weights, x, 8)).square().sum() / (y - y.mean(0)).square().sum()

    model, n_run = slt.load_model(model_folder(name), device, model_class_name=kind), []
    embedding = getattr(model, "original_model", model).get_input_embeddings()
    embed = embedding.forward  # not a hook, inside which conversations would run whole
    vars(embedding)["forward"] = lambda ids: n_run.append(ids.numel()) or embed(ids)
    result = slt.evaluate(model, transcoder, rows, outlier_factor=torch.inf, losses=False)
    assert device != "cpu" or sum(n_run) < 0.55 * (len(x) + result.tokens_left_out["repeated"])
    result = slt.evaluate(model, transcoder, rows, outlier_factor=torch.inf)
    assert (result.n_tokens, result.n_turn_starts) == (len(x), pytest.approx(12, abs=1))
    assert result.variance_explained == pytest.approx(explained.item(), rel=1e-4)
    assert result.loss_spliced == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


@torch.no_grad()
def test_variance_explained_where_the_assistant_starts(llama, model_folder):
    rows = [{"messages": [{"role": "user", "content": f"{i} go"}]} for i in range(9)]
    transcoder, weights = release_transcoder()
    tokenizer = tiny.tokenizer()
    prompts = [
        tokenizer.apply_chat_template(r["messages"], add_generation_prompt=True) for r in rows
    ]
    x, y = (t[:, -1] for t in mlp_pairs(llama, torch.tensor([p["input_ids"] for p in prompts])))
    explained = 1 - (y - formula(weights, x, 8)).square().sum() / (y - y.mean(0)).square().sum()
    for row in rows[:4]:
        row["messages"].append({"role": "assistant", "content": "gone"})
    result = slt.evaluate(llama, transcoder, rows, losses=False)
    assert result.n_turn_starts == 9
    assert result.variance_explained_turn_starts == pytest.approx(explained.item(), rel=1e-3)
    assert slt.evaluate(llama, transcoder, ["plain text"]).variance_explained_turn_starts is None


@pytest.mark.parametrize(
    ("kind", "point"),
    list(zip(KINDS, ["model.layers.0.mlp", "blocks.0.mlp.hook_out"], strict=True)),
)
def test_a_hook_that_counts_positions_sees_whole_conversations(kind, point, model_folder):
    llama = slt.load_model(model_folder(), "cpu", model_class_name=kind)
    transcoder, rows = release_transcoder(layer=2)[0], agent_log(6)

    def push(y, hook):
        lengths.append(y.shape[1])

    with slt.hooked(llama, [(point, push)]):
        lengths = []
        hooked = slt.evaluate(llama, transcoder, rows, losses=False)
    assert min(lengths) > 150
    free = slt.evaluate(llama, transcoder, rows, losses=False)
    assert hooked.variance_explained == pytest.approx(free.variance_explained, rel=1e-4)


def test_a_features_context_reaches_back_into_the_prefix(llama):
    transcoder, weights = release_transcoder()
    feature, rows = int(weights["b_enc"].argmax()), agent_log(8)
    (fast,) = slt.profile_features(llama, transcoder, [feature], rows).profiles
    with slt.hooked(llama, [("model.layers.0.mlp", lambda y, hook: None)]):
        (whole,) = slt.profile_features(llama, transcoder, [feature], rows).profiles
    assert [c.tokens for c in fast.contexts] == [c.tokens for c in whole.contexts] != []
    assert fast.firing_rate == whole.firing_rate


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_resume_is_exact_whatever_states_were_kept(name, settings_for, model_folder, monkeypatch):
    def train(**changes):
        sae = {"domain_dataset_path": path, "domain_fraction": 0.3, "calibration_tokens": 256}
        cfg = settings_for(sae, model_name=model_folder(name), output_path=None, **changes)
        return LanguageModelSAETrainingRunner(cfg).run()

    path = write_jsonl(Path("log.jsonl"), agent_log(30))
    unbroken = train(n_checkpoints=1)
    monkeypatch.setattr(prefix, "MAX_BYTES", 0)
    assert_same_weights(train(resume_from_checkpoint="checkpoints"), unbroken)


def test_the_states_that_are_kept_are_bounded(llama, monkeypatch):
    monkeypatch.setattr(prefix, "MAX_BYTES", 400_000)
    cache = prefix.PrefixCache(adapt(llama))
    for first in range(40):
        cache.forward((first, *range(200)), None, None)
    held = sum(
        2 * layer.keys.nbytes for state, _ in cache._states.values() for layer in state.layers
    )
    assert 200_000 < held <= 400_000
