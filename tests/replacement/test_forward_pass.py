"""Hooks from several sources, threads, compiled code and generation, all on one model."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sae_lens_transcoders as slt

from support import tiny
from support.common import KINDS, TOKEN, TOKENS, close, logits_of, made_up_pairs
from support.truth import activations, at_mlp, formula, mlp_pairs, release_transcoder


@pytest.fixture(params=KINDS)
def model(request, model_folder):
    return slt.load_model(model_folder(), "cpu", model_class_name=request.param)


def by_hand(edit, tokens=TOKENS):
    plain = tiny.model("llama")
    with at_mlp(plain, "llama", 1, lambda x, y: edit(x, y).float()):
        return plain(tokens).logits


def pushing(push, positions):
    def edit(x, y):
        y[:, positions] += push
        return y

    return edit


def test_a_hook_on_the_transcoder_counts_once(model):
    transcoder, weights = release_transcoder()
    acts = activations(weights, mlp_pairs(tiny.model("llama"), TOKENS)[0], 8)
    feature = int(acts.sum((0, 1)).argmax())
    write = acts[..., [feature]] * weights["W_dec"][feature]

    def zero(acts, hook):
        acts[:, :, feature] = 0

    ablate, splice = slt.ablate(model, transcoder, [feature]), slt.splice(model, transcoder)
    with transcoder.hooks(fwd_hooks=[("hook_sae_acts_post", zero)]):
        code = slt.read_features(model, transcoder, TOKENS, slice(2, None)).code.to_dense()
        close(code, acts.index_fill(2, torch.tensor(feature), 0)[:, 2:].flatten(0, 1).float())
        for hooks, expected in [
            (splice + ablate, lambda x, y: formula(weights, x, 8) - write),
            (slt.splice(model, transcoder, error_term=True) + ablate, lambda x, y: y - write),
            (ablate, lambda x, y: y - write),
        ]:
            with slt.hooked(model, hooks):
                close(logits_of(model, TOKENS), by_hand(expected))
        with (
            pytest.raises(ValueError, match="Put `splice` first"),
            slt.hooked(model, ablate + splice),
        ):
            logits_of(model, TOKENS)


@pytest.mark.parametrize("order", [1, -1])
def test_an_amount_keeps_its_gradient_beside_an_error_term(order, model):
    transcoder, weights = release_transcoder()
    ours, theirs = (torch.tensor(2.0, requires_grad=True) for _ in range(2))
    lists = [slt.steer(model, transcoder, {3: ours}), slt.splice(model, transcoder, True)][::order]
    with slt.hooked(model, lists[0] + lists[1]):
        logits_of(model, TOKENS)[:, -1, TOKEN].sum().backward()
    by_hand(lambda x, y: y + theirs * weights["W_dec"][3])[:, -1, TOKEN].sum().backward()
    assert theirs.grad.abs() > 0.01
    close(ours.grad, theirs.grad)


@torch.no_grad()
@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_a_model_that_was_compiled_and_called(how, model):
    transcoder, weights = release_transcoder()
    torch.compiler.reset()
    if how == "wrapped":
        model = torch.compile(model, backend="eager")
    else:
        model.compile(backend="eager")

    def call():
        return getattr(output := model(TOKENS), "logits", output)

    clean = call()
    for hooks, edit in [
        (slt.steer(model, transcoder, {3: 5.0}, "last"), pushing(5 * weights["W_dec"][3], -1)),
        (slt.splice(model, transcoder), lambda x, y: formula(weights, x, 8)),
    ]:
        with slt.hooked(model, hooks):
            close(call(), by_hand(edit))
        if hasattr(model, "run_with_hooks"):
            close(model.run_with_hooks(TOKENS, fwd_hooks=hooks), by_hand(edit))
        close(call(), clean)


def test_threads_that_share_a_model_read_their_own_prompts(model):
    transcoder, weights = release_transcoder()
    prompts = list(torch.randint(256, (24, 1, 9)))

    def work(index):
        if index % 3 == 0:  # a plain call, which must be neither heard nor stopped
            return logits_of(model, prompts[index]).detach()
        return slt.read_features(model, transcoder, prompts[index]).code.to_dense()

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(24)))
    for index, (prompt, got) in enumerate(zip(prompts, results, strict=True)):
        x = mlp_pairs(tiny.model("llama"), prompt)[0][0]
        expected = (
            activations(weights, x, 8).float() if index % 3 else by_hand(lambda x, y: y, prompt)
        )
        close(got, expected)


def test_threads_inside_one_hooked_block_each_have_their_own_pass(model):
    transcoder, weights = release_transcoder()
    prompts, both_are_midway = [TOKENS[:1], TOKENS[1:, :6]], threading.Barrier(2, timeout=20)
    hooks = slt.splice(model, transcoder) + slt.steer(model, transcoder, {3: 5.0}, "last")
    meet = (hooks[1][0], lambda y, hook: (both_are_midway.wait() and None) or None)
    with slt.hooked(model, [meet, *hooks]), ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda prompt: logits_of(model, prompt), prompts))
        with pytest.raises(RuntimeError, match="Another thread is inside `hooked`"):
            pool.submit(slt.read_features, model, transcoder, TOKENS).result()
    push = pushing(5 * weights["W_dec"][3], -1)
    for prompt, got in zip(prompts, results, strict=True):
        close(got, by_hand(lambda x, y: push(x, formula(weights, x, 8)), prompt))


def test_an_amount_that_is_changed_in_place_takes_effect(llama):
    (transcoder, weights), amount = release_transcoder(), torch.tensor(1.0)
    with slt.hooked(llama, slt.steer(llama, transcoder, {3: amount})):
        amount += 3
        close(llama(TOKENS).logits, by_hand(lambda x, y: y + 4 * weights["W_dec"][3]))


def test_left_padding_needs_its_mask(model):
    transcoder, weights = release_transcoder()
    tokens = TOKENS.clone()
    tokens[1, :4] = tiny.PAD
    with pytest.raises(ValueError, match=r"starts with padding.*`attention_mask`"):
        slt.read_features(model, transcoder, tokens)
    code = slt.read_features(model, transcoder, tokens, attention_mask=tokens != tiny.PAD).code
    alone = activations(weights, mlp_pairs(tiny.model("llama"), tokens[1:, 4:])[0][0], 8)
    close(code.to_dense()[9:], alone.float())


@pytest.mark.parametrize("kind", KINDS[:2])
def test_explain_inside_hooks_that_count_positions(kind, model_folder):
    model, pairs = slt.load_model(model_folder(), "cpu", model_class_name=kind), made_up_pairs()
    transcoder, weights = release_transcoder()
    contrast = slt.Contrast(model, pairs, TOKEN)
    contrast.observe()  # so that it has a prefix from before the hooks
    with slt.hooked(model, slt.steer(model, transcoder, {3: 5.0}, [2, -1])):
        result = slt.explain(model, pairs, TOKEN, transcoder, layer=2, screen=False, n_examples=1)
        first_logit = contrast.observe().clean.scores.logit[0]

    def logit(prompt):
        edit = pushing(5 * weights["W_dec"][3], [2, -1])
        return by_hand(edit, torch.tensor([prompt]))[0, -1, TOKEN].item()

    gaps = [logit(pair.clean) - logit(pair.corrupt) for pair in pairs if pair.held_out]
    assert result.logit_gap.value == pytest.approx(sum(gaps) / len(gaps), abs=1e-4)
    assert first_logit == pytest.approx(logit(pairs[0].clean), abs=1e-4)


@pytest.mark.parametrize("layer", [1, 2])
def test_profiles_inside_a_hook_at_each_rows_last_token(layer, model):
    (steered, weights), (read, read_weights) = (
        release_transcoder(),
        release_transcoder(layer, 0, seed=1),
    )
    rows = [{"messages": [{"role": "user", "content": "ab" * n}]} for n in (9, 2)]
    rows[1]["messages"][0]["role"] = "system"
    plain, found = tiny.model("llama"), []
    for row, n_shared in zip(rows, (1, 1), strict=True):
        ids = tiny.tokenizer().apply_chat_template(row["messages"], add_generation_prompt=True)
        with at_mlp(plain, "llama", 1, pushing(2 * weights["W_dec"][3], -1)):
            x = mlp_pairs(plain, torch.tensor([ids["input_ids"]]), layer=layer)[0][0, n_shared:]
        found.append(activations(read_weights, x))
    with slt.hooked(model, slt.steer(model, steered, {3: 2.0}, "last")):
        profiles = slt.profile_features(model, read, range(96), rows).profiles
    close(torch.tensor([p.max_activation for p in profiles]), torch.cat(found).amax(0).float())


@pytest.mark.parametrize(
    "option",
    [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}, {"prefill_chunk_size": 11}],
)
@pytest.mark.parametrize(
    ("positions", "edited"),
    [
        ("prompt_end", [11]),
        ("last", slice(11, None)),
        ([-3, 9], [9]),
        (slice(-2, None), slice(10, None)),
    ],
)
def test_generation_that_feeds_the_prompt_in_other_ways(positions, edited, option, llama):
    transcoder, weights = release_transcoder()
    prompt = TOKENS[:1, :4].repeat(1, 3)  # in which the lookup finds guesses
    with slt.hooked(llama, slt.steer(llama, transcoder, {3: 9.0}, positions)):
        got = llama.generate(
            prompt,
            max_new_tokens=8,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
            **option,
        )
    expected = by_hand(pushing(9 * weights["W_dec"][3], edited), got.sequences[:, :-1])
    close(torch.stack(got.logits, dim=1), expected[:, 11:])


def test_gradient_checkpointing_runs_an_edit_again():
    model, (transcoder, weights) = tiny.model("llama").train(), release_transcoder()
    model.gradient_checkpointing_enable()
    ours, theirs = (torch.tensor(2.0, requires_grad=True) for _ in range(2))
    with slt.hooked(
        model,
        slt.scale_features(model, transcoder, {3: 0.5})
        + slt.steer(model, transcoder, {3: ours}, "last"),
    ):
        model(TOKENS).logits[:, -1, TOKEN].sum().backward()
    half = lambda x: 0.5 * activations(weights, x, 8)[..., [3]] * weights["W_dec"][3]  # noqa: E731
    push = pushing(theirs * weights["W_dec"][3], -1)
    by_hand(lambda x, y: push(x, y - half(x)))[:, -1, TOKEN].sum().backward()
    close(ours.grad, theirs.grad)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_copy_of_a_model_that_was_steered_can_be_steered(kind, model_folder):
    model = slt.load_model(model_folder(), "cpu", model_class_name=kind)
    transcoder, weights = release_transcoder()
    with slt.hooked(model, slt.steer(model, transcoder, {3: 1.0}, "last")):
        logits_of(model, TOKENS)
    twin = copy.deepcopy(model)
    with slt.hooked(twin, slt.steer(twin, transcoder, {3: 5.0}, "last")):
        close(logits_of(twin, TOKENS), by_hand(pushing(5 * weights["W_dec"][3], -1)))


def test_a_call_of_the_model_inside_generate_is_a_prompt_of_its_own(llama):
    (transcoder, weights), seen = release_transcoder(), []

    def processor(_, scores):
        seen.append(llama(TOKENS[1:, :5]).logits)
        return scores

    with slt.hooked(llama, slt.steer(llama, transcoder, {3: 6.0}, "last")):
        llama.generate(TOKENS[:1], max_new_tokens=1, logits_processor=[processor])
    close(seen[0], by_hand(pushing(6 * weights["W_dec"][3], -1), TOKENS[1:, :5]))


def test_index_zero_skips_left_padding_that_has_no_mask(llama):
    (transcoder, weights), tokens = release_transcoder(), TOKENS[:1].clone()
    tokens[0, :3] = tiny.PAD
    with slt.hooked(llama, slt.steer(llama, transcoder, {3: 6.0}, 0)):
        close(llama(tokens).logits, by_hand(pushing(6 * weights["W_dec"][3], 3), tokens))
    for call in (
        lambda: slt.trace_circuit(llama, transcoder, tokens, lambda z: z[0, -1, 0]),
        lambda: slt.read_features(llama, transcoder, [tokens[0], TOKENS[0, :4]]),
    ):
        with pytest.raises(ValueError, match="starts with padding"):
            call()


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.norm", "lm_head"])
def test_hooks_outside_the_blocks_see_whole_prompts(name, llama):
    pairs, (transcoder, _) = made_up_pairs(), release_transcoder()
    slt.Contrast(llama, pairs, TOKEN).observe()
    prompt = torch.tensor([pairs[0].clean])

    def scale(value, hook):
        return value * torch.linspace(1, 2, value.shape[1])[:, None]

    with slt.hooked(llama, [(name, scale)]):
        logits = llama(prompt).logits[0]
        observed = slt.Contrast(llama, pairs, TOKEN).observe().clean.scores.logit[0]
        traced = slt.trace_circuit(llama, transcoder, prompt, lambda z: z[0, -1, TOKEN]).metric
        loss = slt.evaluate(llama, transcoder, prompt).loss_clean
    assert [observed, traced] == pytest.approx([logits[-1, TOKEN].item()] * 2, abs=1e-4)
    expected = torch.nn.functional.cross_entropy(logits[1:-1], prompt[0, 2:])
    assert loss == pytest.approx(expected.item(), abs=1e-4)


def test_two_transcoders_that_read_one_layer_at_different_places(model):
    (spliced, _), (read, _) = release_transcoder(), release_transcoder(seed=1)
    spliced.cfg.metadata.hook_name = "blocks.1.hook_resid_pre"
    alone = slt.read_features(model, read, TOKENS).code.to_dense()
    with slt.hooked(model, slt.splice(model, spliced)):
        assert torch.equal(slt.read_features(model, read, TOKENS).code.to_dense(), alone)


def test_a_circuit_through_a_transcoder_with_a_hook(llama):
    transcoders = [release_transcoder(n, seed=n)[0] for n in (1, 2)]
    plain = slt.trace_circuit(llama, transcoders, TOKENS[0], lambda z: z[0, -1, TOKEN])
    with transcoders[1].hooks(fwd_hooks=[("hook_sae_acts_post", lambda acts, hook: None)]):
        got = slt.trace_circuit(llama, transcoders, TOKENS[0], lambda z: z[0, -1, TOKEN])
    assert [e.weight for e in got.edges] == pytest.approx([e.weight for e in plain.edges], abs=1e-4)


def test_run_with_saes_is_refused_where_it_would_lose_something(model_folder):
    transcoder = release_transcoder()[0]
    with pytest.raises(ValueError, match="does not hold its output alone"):
        slt.load_model(model_folder("bloom"), "cpu").run_with_saes(TOKENS, saes=[transcoder])
    bridge = slt.load_model(model_folder(), "cpu")
    steered = slt.hooked(bridge, slt.steer(bridge, transcoder, {3: 1.0}))
    with steered, pytest.raises(ValueError, match="would drop the hooks"):
        bridge.run_with_saes(TOKENS, saes=[transcoder])
