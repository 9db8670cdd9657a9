"""Splicing, editing and reading a cross-layer transcoder, against plain torch hooks."""

import copy

import pytest
import torch

import sae_lens_transcoders as slt

from support import cross_layer, tiny
from support.common import DEVICES, KINDS, TOKENS, close, logits_of
from support.cross_layer import by_hand
from support.truth import release_transcoder


def run(model, hooks):
    with slt.hooked(model, hooks):
        return logits_of(model, TOKENS).cpu()


def plain(name="llama", **options):
    with by_hand(model := tiny.model(name), name, **options):
        return model(TOKENS, use_cache=False).logits


def without(features):
    def edit(layer, acts):
        return acts.index_fill(2, torch.tensor(features.get(layer, []), dtype=torch.long), 0)

    return edit


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "kind"), [("llama", KINDS[1]), ("granite", KINDS[0]), ("qwen3_5", KINDS[1])]
)
def test_splicing_and_edits_reach_every_later_layer(name, kind, device, model_folder):
    model = slt.load_model(model_folder(name), device, "float32", model_class_name=kind)
    clt, ablated = cross_layer.load(device), {0: list(range(40)), 2: list(range(50, 96))}
    for form in (clt, list(clt)[::-1], copy.deepcopy(clt)):
        close(run(model, slt.splice(model, form)), plain(name, spliced=lambda _: True))
    close(run(model, slt.ablate(model, clt, ablated)), plain(name, edit=without(ablated)))
    close(
        run(model, slt.splice(model, clt) + slt.ablate(model, clt, ablated)),
        plain(name, edit=without(ablated), spliced=lambda _: True),
    )

    def steered(layer, acts):
        acts[:, -1, 5] += 3 * (layer == 1)
        return acts

    close(run(model, slt.steer(model, clt, {1: {5: 3.0}}, "last")), plain(name, edit=steered))
    assert torch.equal(run(model, slt.splice(model, clt, True)), logits_of(model, TOKENS).cpu())


def test_hooks_and_gradients_on_a_layers_activations(llama):
    clt, kept, twins = cross_layer.load(), {}, {}

    def keep(store, layer, acts):
        if layer == 1:
            acts = store["acts"] = (0.5 * acts).detach().requires_grad_()
        return acts

    with clt.at(1).hooks(fwd_hooks=[("hook_sae_acts_post", lambda a, hook: keep(kept, 1, a))]):
        got = run(llama, slt.splice(llama, clt))
    wanted = plain(edit=lambda layer, acts: keep(twins, layer, acts), spliced=lambda _: True)
    close(got, wanted)
    gradients = [
        torch.autograd.grad(logits[..., 7].sum(), store["acts"])
        for logits, store in ((got, kept), (wanted, twins))
    ]
    close(*gradients)


def test_some_layers_can_be_read_but_cannot_write(llama, model_folder):
    clt = cross_layer.load()
    read = slt.read_features(llama, clt, TOKENS)
    assert torch.equal(
        slt.read_features(llama, clt.at(2), TOKENS).code.to_dense(), read[2].code.to_dense()
    )
    per_layer = release_transcoder(layer=3)[0]
    for some in (clt.at(0), clt[:3], clt[1:], [*clt[:3], per_layer]):
        with pytest.raises(ValueError, match=r"cross-layer transcoder of layers \[0, 1, 2, 3\]"):
            slt.splice(llama, some)
    with pytest.raises(ValueError, match="layer 0 is missing"):
        slt.steer(llama, clt.at(3), {5: 1.0})
    with pytest.raises(ValueError, match="needs the earlier layers"):
        clt.at(1)(torch.zeros(32))
    with pytest.raises(ValueError, match="Use `splice`"):
        slt.load_model(model_folder(), "cpu").add_sae(clt.at(1))
    with pytest.raises(ValueError, match=r"write to \[2, 3\], not to 1"):
        clt.decoder_rows(2, slice(3), 1)
