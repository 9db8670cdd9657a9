"""Effects, swaps, writes, the lens, patches and ablations, against plain torch hooks."""

from contextlib import ExitStack

import pytest
import torch
from transformers import AutoTokenizer

import sae_lens_transcoders as slt

from support import tiny
from support.common import LAYER, TOKEN, made_up_pairs
from support.plain import Plain, setting, sides
from support.truth import activations, at_mlp, release_transcoder


def gap_of(plain, clean, corrupt):
    return sum(map(plain.margin, clean)) - sum(map(plain.margin, corrupt))


@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
@pytest.mark.parametrize("name", ["granite", "qwen3_5"])
def test_features_are_ranked_by_effect_and_swapped_in_all_layers(name, kind, model_folder):
    model, plain = slt.load_model(model_folder(name), "cpu", model_class_name=kind), Plain(name)
    pairs, made = made_up_pairs(), {n: release_transcoder(n, seed=n) for n in (1, 3)}
    result = slt.explain(
        model,
        pairs,
        TOKEN,
        [one for one, _ in made.values()],
        layer=LAYER,
        screen=False,
        n_examples=0,
    )

    def codes(prompts, layer):
        return activations(made[layer][1], plain.mlp(prompts, layer)[0], 8).float()

    clean, corrupt = sides(pairs, held_out=False)
    effects, gap = {}, gap_of(plain, clean, corrupt)
    for layer, (_, weights) in made.items():
        gradient = (plain.gradients(clean, layer) + plain.gradients(corrupt, layer)) / 2
        own = ((codes(clean, layer) - codes(corrupt, layer)) * (gradient @ weights["W_dec"].T)).sum(
            0
        )
        effects |= {(layer, number): value / gap for number, value in enumerate(own.tolist())}
    ranked = [unit for unit in sorted(effects, key=effects.get, reverse=True) if effects[unit] > 0]
    assert [(one.layer, one.feature) for one in result.features] == ranked[:20]
    assert [one.effect for one in result.features] == pytest.approx(
        [effects[u] for u in ranked[:20]], rel=0.01, abs=1e-3
    )

    clean, corrupt = sides(pairs, held_out=True)
    gap, low = gap_of(plain, clean, corrupt), sum(map(plain.margin, corrupt))
    for swap in result.swaps:
        assert all(layer < LAYER for layer, _ in swap.units) or swap.scope == "any_layer"
        total = 0
        for source, prompt in zip(clean, corrupt, strict=True):
            values = {
                n: plain.neurons(source, n) if swap.kind == "neurons" else codes([source], n)[0]
                for n in made
            }
            with ExitStack() as stack:
                for layer, (_, weights) in made.items():
                    chosen = [number for own, number in swap.units if own == layer]

                    def edit(x, y, weights=weights, chosen=chosen, new=values[layer]):
                        change = (new - activations(weights, x[0, -1], 8).float())[chosen]
                        y[0, -1] += change @ weights["W_dec"][chosen]
                        return y

                    neurons = setting(plain.down_projection(layer), chosen, values[layer])
                    stack.enter_context(
                        neurons
                        if swap.kind == "neurons"
                        else at_mlp(plain.model, name, layer, edit)
                    )
                total += plain.margin(prompt)
        assert swap.effect.margin.value * gap == pytest.approx(total - low, abs=3e-3)
    by_name = {(one.scope, one.kind, one.count): one for one in result.swaps}
    five, controls = (by_name["any_layer", kind, 5] for kind in ("features", "controls"))
    assert five.units == ranked[:5] and not set(five.units) & set(controls.units)
    assert result.to_dict()["gap_closed"]["any_layer"]["5"] == five.effect.margin.value

    for one in result.features:

        def steer(_, y, one=one):
            y[0, -1] += one.delta * made[one.layer][1]["W_dec"][one.feature]
            return y

        with at_mlp(plain.model, name, one.layer, steer):
            change = sum(map(plain.margin, corrupt)) - low
        assert one.steered * gap == pytest.approx(change, abs=3e-3)
        assert change > 0 or one.role not in ("driver", "suppressor")


def test_a_driver_that_steering_does_not_bear_out_is_not_called_one(llama):
    roles = set()
    for seed in range(4):
        result = slt.explain(
            llama,
            made_up_pairs(),
            TOKEN + seed,
            release_transcoder()[0],
            layer=LAYER,
            screen=False,
            n_examples=0,
        )
        roles |= {one.role for one in result.features}
        assert all(
            one.steered * result.margin_gap.value > 0
            for one in result.features
            if one.role == "driver"
        )
    assert {"driver", "unconfirmed"} <= roles


def chat_pairs():
    tools, requests = [{"name": "look"}], [f"{'ab'[i % 2] * (1 + i)} hill" for i in range(6)]
    return slt.build_pairs(tiny.tokenizer(), requests, ["Do"], ["See"], tools, "Be good.")


@torch.no_grad()
@pytest.mark.parametrize("kind", ["AutoModelForCausalLM", "TransformerBridge"])
@pytest.mark.parametrize("name", ["granite", "granite4", "qwen3_5", "gpt2"])
def test_a_dissection(name, kind, model_folder):
    model, plain = slt.load_model(model_folder(name), "cpu", model_class_name=kind), Plain(name)
    model.tokenizer, pairs = AutoTokenizer.from_pretrained(model_folder()), chat_pairs()
    contrast = slt.Contrast(model, pairs, TOKEN)
    vector = contrast.fit_vector(seen := contrast.observe(sweep=False), LAYER)
    found, (clean, corrupt) = slt.dissect(seen, vector, screen=False), sides(pairs, held_out=True)
    gap, n = gap_of(plain, clean, corrupt), len(clean)

    for layer, total in enumerate(slt.formation(seen, vector, contrast.residual_scale).attention):
        assert sum(h.along_vector for h in found.heads if h.layer == layer) == pytest.approx(
            total, abs=1e-3
        )
    for one in found.layers[1:]:
        high, low = (
            torch.stack([plain.run(p, one.layer)[1] for p in own]) for own in (clean, corrupt)
        )
        assert one.lens_gap == pytest.approx(
            float((plain.lens(high) - plain.lens(low)).mean()), abs=1e-3
        )
        training = [
            torch.stack([plain.run(p, one.layer)[1] for p in own]) for own in sides(pairs, False)
        ]
        probe = (training[0] - training[1]).mean(0)
        auc = sum(a @ probe > b @ probe for a in high for b in low) / n**2
        assert one.probe_auc == auc or probe.norm() < 1e-4  # where the model has forgotten the verb
    if name != "gpt2":  # whose embedding of the position, and biases, write too
        embedded = (
            sum(
                plain.direct(p, plain.run(p, 0)[1]) * sign
                for own, sign in ((clean, 1), (corrupt, -1))
                for p in own
            )
            / n
        )
        logit_gap = float((plain.mean(clean) - plain.mean(corrupt))[0])
        assert embedded + sum(one.direct_write for one in found.layers) == pytest.approx(
            logit_gap, abs=1e-3
        )
        for one in found.layers:
            heads = sum(h.clean - h.corrupt for h in found.heads if h.layer == one.layer)
            assert heads + one.mlp_direct_write == pytest.approx(one.direct_write, abs=1e-3)

    head = next(h for h in found.heads if (h.layer, h.head) == (3, 1))
    own, projection = plain.head_slice(3, 1), plain.output_projection(3)

    def direct_write(prompt):
        heads, only = plain.heads(prompt, 3), torch.zeros_like(plain.heads(prompt, 3))
        only[own] = heads[own]
        return plain.direct(
            prompt, contrast.residual_scale * (projection(only) - projection(0 * only))
        )

    def pushed(_, args):
        return torch.cat([args[0][:, :-1], args[0][:, -1:] + vector.values], 1), *args[1:]

    assert head.clean == pytest.approx(sum(map(direct_write, clean)) / n, abs=1e-3)
    with plain.blocks[LAYER].register_forward_pre_hook(pushed):
        assert head.corrupt_with_vector == pytest.approx(
            sum(map(direct_write, corrupt)) / n, abs=1e-3
        )
    end = clean[0].index(tiny.tokenizer().eos_token_id) + 2  # of the turn with the tools
    high, low = (
        sum(float(plain.pattern(p, 3)[1, :end].sum()) for p in own) / n for own in (clean, corrupt)
    )
    assert head.attention_shift["tool schemas"] == pytest.approx(high - low, abs=1e-4)

    patch = next(one for one in found.patches if (one.layer, one.head) == (3, 1))
    for effect, prompts, sources, sign in (
        (patch.into_corrupt, corrupt, clean, 1),
        (patch.into_clean, clean, corrupt, -1),
    ):
        change = -sum(map(plain.margin, prompts))
        for prompt, source in zip(prompts, sources, strict=True):
            with setting(projection, own, plain.heads(source, 3)):
                change += plain.margin(prompt)
        assert effect.margin.value * gap == pytest.approx(sign * change, abs=2e-3)

    u, lost = vector.direction, dict.fromkeys(found.mediation, 0.0)
    for prompt, source in zip(clean, corrupt, strict=True):
        (_, state), before = plain.run(prompt), plain.margin(prompt)
        outputs = [plain.mlp([source], layer)[1] for layer in range(LAYER)]
        with ExitStack() as stack:
            for layer, y in enumerate(outputs):
                stack.enter_context(
                    at_mlp(
                        plain.model,
                        name,
                        layer,
                        lambda _, old, y=y: torch.cat([old[:, :-1], y[None]], 1),
                    )
                )
            for restored, edit in {
                "nothing": lambda h: h,
                "along the vector": lambda h, state=state: h + (state - h) @ u * u,
                "the rest": lambda h, state=state: state - (state - h) @ u * u,
                "all": lambda _, state=state: state,
            }.items():
                lost[restored] += before - plain.margin(prompt, edit=edit)
    assert {k: v.margin.value * gap for k, v in found.mediation.items()} == pytest.approx(
        lost, abs=3e-3
    )


@torch.no_grad()
def test_ablations_of_the_scaffold_and_of_a_direction(llama):
    plain, pairs, tokenizer = Plain("llama"), chat_pairs(), tiny.tokenizer()
    contrast, (clean, corrupt) = slt.Contrast(llama, pairs, TOKEN), sides(pairs, held_out=True)
    found = {one.name: one for one in slt.ablate_scaffold(contrast)}
    assert len(found) == 5 and not any("format" in name for name in found)
    for name, filler in (("deleted", ""), ("as filler", "." * 8)):
        prompts = [
            tokenizer.encode(
                tokenizer.decode(p).replace("Be good.", filler), add_special_tokens=False
            )
            for p in corrupt
        ]
        assert found[f"system text, {name}"].corrupt_margin.value == pytest.approx(
            float(plain.mean(prompts)[1]), abs=1e-3
        )

    vector = slt.Vector(torch.randn(32), LAYER)
    own, control = slt.ablate_direction(contrast, vector)
    for module in (*plain.blocks, plain.model.model.norm):
        module.register_forward_pre_hook(
            lambda _, args: (
                args[0] - (args[0] @ vector.direction)[..., None] * vector.direction,
                *args[1:],
            )
        )
    assert (
        control.clean_margin.value
        != own.clean_margin.value
        == pytest.approx(float(plain.mean(clean)[1]), abs=1e-3)
    )


def test_a_vector_is_scored_on_another_domain_that_is_all_held_out(llama):
    pairs, plain = (
        [slt.Pair(p.id, p.clean, p.corrupt, True) for p in made_up_pairs()],
        Plain("llama"),
    )
    contrast, vector = slt.Contrast(llama, pairs, TOKEN), slt.Vector(torch.randn(32), LAYER)
    own = torch.stack([plain.run(p.clean)[1] - plain.run(p.corrupt)[1] for p in pairs]).mean(0)
    wanted = slt.score_vector(
        contrast, slt.Vector(own.norm() * vector.direction, LAYER), screen=False
    )
    found = slt.score_vector(contrast, vector, screen=False, rescale=True)
    assert found.sufficiency.margin.value == pytest.approx(
        wanted.sufficiency.margin.value, abs=1e-3
    )
    with pytest.raises(ValueError, match="0 training"):
        contrast.observe()
