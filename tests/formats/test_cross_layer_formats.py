"""Cross-layer transcoders in circuit-tracer's layout, Gemma Scope 2's and SAELens's folders."""

import copy
import json
import os
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import sae_lens
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main

from support import cross_layer, tiny
from support.common import TOKENS, close
from support.cross_layer import DECODERS, LAYERS, THRESHOLD, WEIGHTS, acts_of, write_of
from support.runs import BatchTopK, train
from support.stand_in_hub import repository
from support.truth import python

SKIP = 0.1 * torch.arange(32.0).outer(torch.ones(32)).sin()


def outputs(clt, xs):
    """(layers, tokens, d), from each layer's x."""
    codes = {n: clt.encode(n, xs[n]) for n in clt.layers}
    return torch.stack(
        [sum(clt.decode(n, codes[n], xs[n], into) for n in clt.sources_of(into)) for into in codes]
    )


def save_for_gemma_scope(folder, config=None):
    folder.mkdir(parents=True)
    for n, weights in enumerate(WEIGHTS):
        tensors = {
            "w_enc": weights["W_enc"].T.contiguous(),
            "w_dec": F.pad(DECODERS[n], (0, 0, n, 0)),
        }
        tensors |= {name: weights[name] for name in ("b_enc", "b_dec")}
        tensors |= {"threshold": THRESHOLD, "affine_skip_connection": SKIP}
        save_file(tensors, folder / f"params_layer_{n}.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_every_conversion_keeps_every_weight(capsys):
    source = cross_layer.save_for_circuit_tracer("theirs", dtype=torch.bfloat16)
    slt.convert(slt.convert(source, "ours", "sae_lens"), "back", "circuit_tracer")
    for file in source.glob("*.safetensors"):
        torch.testing.assert_close(load_file(f"back/{file.name}"), load_file(file), atol=0, rtol=0)
    xs = torch.randn(4, 10, 32)
    by_sae_lens = [sae_lens.SAE.load_from_disk(f"ours/blocks.{n}.mlp") for n in LAYERS]
    for n, layer in enumerate(by_sae_lens):
        layer.save_model(f"saved/blocks.{n}.mlp")
    for clt in (*map(slt.load_transcoders, ("ours", "saved")), slt.TranscoderSet.of(by_sae_lens)):
        assert torch.equal(outputs(clt, xs), outputs(slt.load_transcoders(source), xs))
    for to in ("release", "sparsify"):
        with pytest.raises(ValueError, match="it is cross-layer"):
            slt.convert(source, to, to)
    with pytest.raises(ValueError, match="all layers of one cross-layer"):
        slt.convert(slt.load_transcoders(source)[:2], "some", "circuit_tracer")
    assert main(["inspect", "theirs", "--layer", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["writes_to_layers"] == [1, 2, 3]


def test_sae_lens_alone_refuses_a_layer():
    slt.convert(cross_layer.load(), "ours", "sae_lens")
    program = "import sae_lens; sae_lens.SAE.load_from_disk('ours/blocks.3.mlp')"
    done = python("-c", program, check=False, SAE_LENS_TRANSCODERS_DISABLE="1")
    assert "cross_layer_jumprelu_transcoder" in done.stderr and done.returncode


@pytest.mark.parametrize("layout", ["circuit_tracer", "sae_lens"])
def test_later_decoders_stay_in_their_file(layout):
    source = cross_layer.save_for_circuit_tracer("theirs", dtype=torch.bfloat16)
    folder = slt.convert(source, "files", layout)
    clt = slt.load_transcoders(folder, dtype="float64")
    assert (clt.at(1).W_dec.dtype, clt.at(1).W_dec_later.dtype) == (torch.float64, torch.bfloat16)
    rows = clt.decoder_rows(1, torch.tensor([7, 2]), 3)
    assert torch.equal(rows, DECODERS[1][[7, 2], 2].bfloat16().double())
    own = slt.load_transcoder(folder, layer=1).to(torch.float32)
    file = (
        "W_dec_1.safetensors"
        if layout == "circuit_tracer"
        else "blocks.1.mlp/sae_weights.safetensors"
    )
    (folder / file).write_bytes(b"")
    for use in (
        lambda: clt.decoder_rows(1, [7], 3),
        lambda: slt.convert(clt.at(1), "mixed", "sae_lens"),
        lambda: clt.at(1).save_model("mixed"),
        lambda: clt.at(1).to(torch.float32),
        lambda: copy.deepcopy(clt.at(1)),
    ):
        with pytest.raises(ValueError, match="written over"):
            use()
    assert torch.equal(own.later_rows(torch.tensor([7, 2]), 1), rows.float())


def test_the_residual_stream_as_input_from_the_hub(model_folder):
    with repository("them/clt") as remote:
        cross_layer.save_for_circuit_tracer(remote, ("hook_resid_mid", "hook_mlp_out"))
        clt, plain, acts = slt.load_transcoders("them/clt"), tiny.model("granite"), {}
        model = slt.load_model(model_folder("granite"), "cpu")
        got = model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, clt))
    for n, block in enumerate(plain.model.layers):
        block.post_attention_layernorm.register_forward_pre_hook(
            lambda _, args, n=n: acts.update({n: acts_of(n, args[0])})
        )
        block.mlp.register_forward_hook(
            lambda *_, n=n: (write_of(acts, n) + WEIGHTS[n]["b_dec"]) / 0.22
        )
    close(got, plain(TOKENS).logits)


@pytest.mark.parametrize("has_config", [True, False])
def test_gemma_scope_2(has_config, model_folder):
    config = {"hf_hook_point_in": "model.layers.{all}.pre_feedforward_layernorm.output"}
    config |= {"model_name": "gemma-v3-270m-pt"}
    path, plain, acts, xs = "clt/width_262k_l0_medium_affine", tiny.model("gemma3_text"), {}, {}
    model = slt.load_model(model_folder("gemma3_text"), "cpu")
    with repository("google/gemma-scope-2-270m-pt") as remote:
        save_for_gemma_scope(remote / path, config if has_config else None)
        clt = slt.load_transcoders(f"google/gemma-scope-2-270m-pt/{path}")
        got = model.run_with_hooks(TOKENS, fwd_hooks=slt.splice(model, clt))
    assert clt.at(2).cfg.metadata.model_name == "google/gemma-3-270m"

    def output(n, *_):
        acts[n] = acts_of(n, xs[n])
        return write_of(acts, n) + WEIGHTS[n]["b_dec"] + xs[n] @ SKIP

    with ExitStack() as stack:
        for n, block in enumerate(plain.model.layers):
            hook = block.mlp.register_forward_pre_hook(lambda _, args, n=n: xs.update({n: args[0]}))
            stack.enter_context(hook)
            stack.enter_context(
                block.post_feedforward_layernorm.register_forward_hook(partial(output, n))
            )
        close(got, plain(TOKENS).logits)
    assert slt.attribute(model, clt, TOKENS[:1], max_nodes=20).features


def test_files_that_are_not_a_whole_cross_layer_transcoder():
    crosscoder = {"hf_hook_point_in": "model.layers.{7,13}.output"}
    for path, config in (("crosscoder/a", None), ("clt/b", crosscoder)):
        with pytest.raises(ValueError, match="not known to read an MLP's input"):
            slt.load_transcoders(save_for_gemma_scope(Path(path), config))
    folder = save_for_gemma_scope(Path("clt/c"))
    shutil.copy(folder / "params_layer_0.safetensors", folder / "params_layer_2.safetensors")
    with pytest.raises(ValueError, match="write to earlier layers"):
        slt.load_transcoders(folder)
    ours = slt.convert(folder := cross_layer.save_for_circuit_tracer("theirs"), "ours", "sae_lens")
    (folder / "W_dec_2.safetensors").unlink()
    with pytest.raises(ValueError, match=r"no W_dec_2\.safetensors beside it"):
        slt.load_transcoders(folder)
    config = json.loads((file := ours / "blocks.1.mlp/cfg.json").read_text())
    for linking, complaint in [
        ({"format_version": 2}, "upgrade"),
        ({"format_version": 1, "layers": [0, 1, 2]}, "no W_dec_later of shape"),
        ({"format_version": 1, "layers": [0, 2, 3]}, "its transcoder's layers are"),
    ]:
        file.write_text(
            json.dumps(config | {"metadata": config["metadata"] | {"cross_layer": linking}})
        )
        with pytest.raises(ValueError, match=complaint):
            slt.load_transcoders(ours)


@pytest.mark.parametrize("sae", [{"k": 8}, BatchTopK(d_sae=64, k=8, skip_connection=True)])
def test_what_circuit_tracers_layout_cannot_hold(sae, settings_for):
    cfg = settings_for(
        sae | {"layers": [0]} if isinstance(sae, dict) else sae,
        hook_name="blocks.1.mlp",
        training_tokens=256,
    )
    cfg.sae.layers, cfg.sae.cross_layer = [0, 1], True
    with pytest.raises(ValueError, match="neither TopK nor a skip"):
        slt.convert(train(cfg), "theirs", "circuit_tracer")
    assert not Path("theirs").exists()


def test_two_runs_stay_apart_in_circuit_tracers_layout(settings_for, llama):
    sae, sets = BatchTopK(d_sae=64, k=8, layers=[0, 1], cross_layer=True), []
    for seed in (0, 1):
        trained = train(settings_for(sae, seed=seed, training_tokens=256, output_path=None))
        sets.append(slt.load_transcoders(slt.convert(trained, f"run{seed}", "circuit_tracer")))
    with pytest.raises(ValueError, match="from another"):
        slt.splice(llama, mixed := [sets[0][0], sets[1][1]])
    with pytest.raises(ValueError, match="all layers of one cross-layer"):
        slt.convert(mixed, "mixed", "circuit_tracer")


IN_CIRCUIT_TRACER = """
import torch
from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
clt = load_clt("theirs", device=torch.device("cpu"), dtype=torch.float32)
torch.save(clt(torch.load("xs.pt")).detach(), "outputs.pt")
"""


@pytest.mark.skipif(
    "CIRCUIT_TRACER_PYTHON" not in os.environ, reason="it needs an environment of its own"
)
@pytest.mark.parametrize("tied", [False, True])
def test_circuit_tracer_gives_the_outputs_of_what_we_trained(tied, settings_for, monkeypatch):
    train(
        settings_for(
            BatchTopK(d_sae=64, k=8, layers=list(LAYERS), cross_layer=True, tied_decoders=tied)
        )
    )
    slt.convert("output", "theirs", "circuit_tracer")
    torch.save(xs := torch.randn(4, 10, 32), "xs.pt")
    monkeypatch.setattr(sys, "executable", os.environ["CIRCUIT_TRACER_PYTHON"])
    python("-c", IN_CIRCUIT_TRACER)
    close(torch.load("outputs.pt"), outputs(slt.load_transcoders("output"), xs))


@pytest.mark.parametrize("to", ["sae_lens", "circuit_tracer"])
def test_a_folder_that_lacks_a_layer_is_not_converted(to):
    folder = slt.convert(cross_layer.save_for_circuit_tracer("theirs"), "ours", "sae_lens")
    shutil.rmtree(folder / "blocks.1.mlp")
    with pytest.raises(ValueError, match=r"lacks its layers \[1\]"):
        slt.convert(folder, "copy", to)
    assert not Path("copy").exists()
