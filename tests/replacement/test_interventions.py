import gc

import pytest
import torch

import sae_lens_transcoders as slt

from support import tiny
from support.common import KINDS, TOKENS, close, logits_of
from support.truth import activations, at_mlp, formula, mlp_pairs, release_transcoder


@pytest.fixture(params=KINDS)
def model(request, model_folder):
    return slt.load_model(model_folder(), "cpu", model_class_name=request.param)


def run(model, hooks, tokens=TOKENS, mask=None):
    with slt.hooked(model, hooks):
        return logits_of(model, tokens, mask)


def by_hand(edit, tokens=TOKENS, layer=1):
    plain = tiny.model("llama")
    with at_mlp(plain, "llama", layer, lambda x, y: edit(x, y).float()):
        return plain(tokens).logits


def active(weights, k):
    """Two features that fire at the last token."""
    x = mlp_pairs(tiny.model("llama"), TOKENS)[0]
    return activations(weights, x, k)[:, -1].sum(0).topk(2).indices.tolist()


@pytest.mark.parametrize("k", [0, 8])
def test_each_edit_changes_the_real_output_by_its_formula(model, k):
    transcoder, weights = release_transcoder(k=k)
    f, g = features = active(weights, k)
    rows = weights["W_dec"][features].double()
    per_row = torch.tensor([[[1.0, 3.0]], [[-2.0, 3.0]]])
    for hooks, new in [
        (slt.steer(model, transcoder, {f: -4.0, g: 1}), lambda a: a + torch.tensor([-4, 1])),
        (slt.steer(model, transcoder, {f: torch.tensor([1, -2]), g: 3}), lambda a: a + per_row),
        (slt.ablate(model, transcoder, features), lambda a: 0 * a),
        (slt.set_features(model, transcoder, {f: 2, g: 0}), lambda a: 0 * a + torch.tensor([2, 0])),
        (slt.scale_features(model, transcoder, {f: 3, g: -1}), lambda a: a * torch.tensor([3, -1])),
    ]:

        def edit(x, y, new=new):
            old = activations(weights, x, k)[..., features]
            return y + (new(old) - old) @ rows

        close(run(model, hooks), by_hand(edit))


def test_an_empty_edit_changes_nothing_bit_for_bit(model):
    transcoder, _ = release_transcoder()
    model.to(torch.bfloat16)
    for hooks in (
        slt.ablate(model, transcoder, []),
        slt.steer(model, transcoder, {3: 0.0}),
        slt.scale_features(model, transcoder, {3: 1.0}),
        slt.steer(model, transcoder, {3: 9.0}, positions=[]),
    ):
        assert torch.equal(run(model, hooks), logits_of(model, TOKENS))


@pytest.mark.parametrize("positions", ["last", 0, [1, -2], slice(2, None)])
@pytest.mark.parametrize("padding", ["left", "right", "right, without a mask"])
def test_positions_count_real_tokens_whatever_the_padding(model, padding, positions):
    transcoder, weights = release_transcoder()
    tokens, mask = TOKENS.clone(), torch.ones_like(TOKENS)
    real, pads = (slice(4, None), slice(4)) if padding == "left" else (slice(5), slice(5, None))
    tokens[1, pads], mask[1, pads] = tiny.PAD, 0
    hooks = slt.steer(model, transcoder, {3: 5.0}, positions)
    with slt.hooked(model, hooks):
        output = model(tokens) if "without" in padding else logits_of(model, tokens, mask)
    logits = getattr(output, "logits", output)

    def edit(x, y):
        y[:, -1 if positions == "last" else positions] += 5 * weights["W_dec"][3]
        return y

    close(logits[:1], by_hand(edit, tokens[:1]))
    close(logits[1:, real], by_hand(edit, tokens[1:, real]))


@pytest.mark.parametrize(
    ("positions", "edited"),
    [(8, slice(8, 9)), ("prompt_end", slice(8, 9)), ("last", slice(8, None))],
)
def test_generation_with_a_cache(model, positions, edited):
    transcoder, weights = release_transcoder()

    def edit(x, y):
        y[:, edited] += 9 * weights["W_dec"][3]
        return y

    expected = TOKENS
    for _ in range(5):
        expected = torch.cat([expected, by_hand(edit, expected)[:, -1:].argmax(-1)], dim=1)
    options = (
        {}
        if hasattr(model, "generation_config") and not hasattr(model, "cfg")
        else {"verbose": False}
    )
    with slt.hooked(model, slt.steer(model, transcoder, {3: 9.0}, positions)):
        got = model.generate(TOKENS, max_new_tokens=5, do_sample=False, **options)
    assert torch.equal(got, expected)


def test_reading_and_swapping_between_prompts_of_different_length(model):
    transcoder, weights = release_transcoder()
    features, other = active(weights, 8), TOKENS.flip(0)[:, 3:]
    acts = activations(weights, mlp_pairs(tiny.model("llama"), TOKENS)[0], 8)
    close(slt.read_features(model, transcoder, TOKENS).code.to_dense(), acts.flatten(0, 1).float())

    def edit(x, y):
        change = (acts[:, -1] - activations(weights, x[:, -1], 8))[:, features]
        y[:, -1] += change.float() @ weights["W_dec"][features]
        return y

    source = slt.read_features(model, transcoder, TOKENS, "last")
    close(
        run(model, slt.swap_features(model, transcoder, features, source), other),
        by_hand(edit, other),
    )


def test_several_layers_and_a_saved_vector(model):
    transcoder, weights = release_transcoder(layer=0)
    slt.Vector(torch.arange(32.0), layer=2).save("vectors/v.safetensors")
    vector, plain = slt.Vector.load("vectors/v.safetensors"), tiny.model("llama")
    push = -0.5 * torch.arange(32.0) * (torch.arange(9) == 8)[:, None]
    plain.model.layers[2].register_forward_pre_hook(lambda _, args: args[0] + push)
    with at_mlp(plain, "llama", 0, lambda x, y: y + weights["W_dec"][1]):
        expected = plain(TOKENS).logits
    hooks = slt.steer(model, transcoder, {1: 1.0}) + slt.add_vector(model, vector, -0.5)
    close(run(model, hooks), expected)


def test_a_later_edit_starts_from_what_earlier_ones_left(model):
    transcoder, weights = release_transcoder()
    f, g = active(weights, 8)
    hooks = (
        slt.steer(model, transcoder, {f: 2.0, g: 1.0}, [0, -1])
        + slt.scale_features(model, transcoder, {g: 3.0, f: -1.0}, slice(5, None))
        + slt.ablate(model, transcoder, torch.tensor(g), 6)
    )

    def change(x):
        new = (old := activations(weights, x, 8)).clone()
        new[:, [0, -1], f] += 2
        new[:, [0, -1], g] += 1
        new[:, 5:, [g, f]] *= torch.tensor([3, -1])
        new[:, 6, g] = 0
        return new, (new - old) @ weights["W_dec"].double()

    close(run(model, hooks), by_hand(lambda x, y: y + change(x)[1]))
    splice, expected = (
        slt.splice(model, transcoder),
        lambda x, y: formula(weights, x, 8) + change(x)[1],
    )
    close(run(model, hooks + splice), by_hand(expected))
    close(run(model, splice + hooks), by_hand(expected))
    with slt.hooked(model, hooks):
        code = slt.read_features(model, transcoder, TOKENS).code
    new = change(mlp_pairs(tiny.model("llama"), TOKENS)[0])[0].flatten(0, 1).float()
    close(code.to_dense(), new)
    assert code.values().numel() == new.count_nonzero()


def test_dropped_hooks_leave_nothing_on_the_model():
    model = tiny.model("llama")
    run(model, slt.ablate(model, release_transcoder()[0], [1], "last"))
    gc.collect()
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("amounts", "positions", "complaint"),
    [
        ({96: 1.0}, "all", "features are 0 to 95"),
        ({-1: 1.0}, "all", "features are 0 to 95"),
        ([1], "all", "a number for each feature"),
        ({1: 1.0}, "first", "positions must be"),
        ({1: 1.0}, 9, "has 9 tokens"),
        ({1: torch.ones(3)}, "all", "amounts for 3 rows"),
    ],
)
def test_refusals(amounts, positions, complaint, llama):
    with pytest.raises(ValueError, match=complaint):
        run(llama, slt.steer(llama, release_transcoder()[0], amounts, positions))
