import argparse
import collections
import dataclasses
import enum
import json
import math
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import sae_lens
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

import sae_lens_transcoders as slt
from sae_lens_transcoders.formats.torch_archive import TorchArchive

from support.truth import activations, formula, python, random_weights, save_release

CARD = {
    "qwen35-4b": dict.fromkeys(range(28, 32), 250),
    "qwen35-9b": dict.fromkeys(range(25, 29), 0) | {29: 250, 30: 250},
    "granite-3.3-8b-instruct": dict.fromkeys(range(29, 36), 250),
    "mistral-small-3.2-24b": dict.fromkeys(range(22, 26), 150),
}
LAYOUTS = {
    "top": lambda weights: weights,
    "model": lambda weights: {"model": collections.OrderedDict(weights)},
    "transcoder": lambda w: {"transcoder": {k: torch.nn.Parameter(v) for k, v in w.items()}},
}
ACTIVATIONS = [(0, False), (20, False), (20, True)]
FILE = Path("transcoder_layer3.pt")
X = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(1))


class Schedule(enum.Enum):
    COSINE = 1


@dataclasses.dataclass(slots=True)
class SlottedArgs:
    topk: int


@dataclasses.dataclass(slots=True, frozen=True)
class FrozenArgs:
    topk: int


class Bomb:
    def __reduce__(self):
        return exec, ("open('exploded', 'w').close()",)


def assert_matches(transcoder, weights, k=0, signed=False, atol=1e-4):
    got = transcoder(X).double()
    torch.testing.assert_close(got, formula(weights, X, k, signed), atol=atol, rtol=0)


def test_all_21_ids_load_in_a_fresh_process(tmp_path):
    repo = tmp_path / "hub" / "models--XijieGong--MI4ToolCalling"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text("0" * 40)
    expected = {}
    for folder, layers in CARD.items():
        for layer, k in layers.items():
            weights = random_weights(d_sae=300, seed=len(expected))
            weights["b_enc"] += 4  # so that more than k are positive
            # As in a real cache: a link with the file's name, to a blob without it.
            blob = tmp_path / f"blob{len(expected)}"
            torch.save(list(LAYOUTS.values())[layer % 3](weights), blob)
            link = repo / "snapshots" / ("0" * 40) / folder / f"transcoder_layer{layer}.pt"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blob)
            expected[f"mi4toolcalling-{folder}", f"blocks.{layer}.mlp"] = formula(weights, X, k)
    torch.save((X, list(expected)), "in.pt")
    program = """
import torch
from sae_lens import SAE, Transcoder
x, ids = torch.load("in.pt")
loaded = {key: SAE.from_pretrained(*key) for key in ids}
assert all(isinstance(tc, Transcoder) for tc in loaded.values())
got = {key: (tc(x).double(), tc.cfg.metadata.to_dict()) for key, tc in loaded.items()}
torch.save(got, "out.pt")
"""
    python("-c", program, HF_HUB_CACHE=str(tmp_path / "hub"))
    got = torch.load("out.pt")
    assert len(got) == 21
    torch.testing.assert_close({k: v[0] for k, v in got.items()}, expected, atol=1e-3, rtol=0)
    metadata = got["mi4toolcalling-qwen35-9b", "blocks.26.mlp"][1]
    assert metadata["model_name"] == "Qwen/Qwen3.5-9B"
    assert metadata["hook_name"] == "blocks.26.mlp.hook_in"
    assert metadata["hook_name_out"] == "blocks.26.mlp.hook_out"


def test_the_directory_has_the_cards_figures_and_invents_none():
    release = get_pretrained_saes_directory()["mi4toolcalling-qwen35-9b"]
    assert release.expected_var_explained["blocks.26.mlp"] == 0.6852
    assert release.expected_l0["blocks.26.mlp"] == 137.5
    assert math.isnan(release.expected_var_explained["blocks.29.mlp"])
    assert math.isnan(release.expected_l0["blocks.29.mlp"])


@pytest.mark.parametrize(("k", "signed"), ACTIVATIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_gives_the_formula(layout, k, signed):
    weights = random_weights()
    weights |= {"W_enc": weights["W_enc"].bfloat16(), "W_dec": weights["W_dec"].half()}
    rule = "preactivation" if signed else None
    args = argparse.Namespace(topk=k or None, topk_input=rule, out=Path("/a"), s=Schedule.COSINE)
    extras = {
        "args": args,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(9)}}},
        "history": [np.ones(3), {1, 2}, collections.deque([1]), {Path("b"): Bomb()}],
    }
    torch.save(LAYOUTS[layout](weights) | extras, FILE)
    transcoder = slt.load_transcoder(FILE)

    assert_matches(transcoder, weights, k, signed)
    acts = activations(weights, X, k, signed)
    assert (acts < 0).any() == signed
    output, cache = transcoder.run_with_cache(X)
    for got in (transcoder.encode(X), cache["hook_sae_acts_post"]):
        torch.testing.assert_close(got.double(), acts, atol=1e-5, rtol=0)
    torch.testing.assert_close(transcoder.decode(acts.float()), output, atol=1e-4, rtol=0)
    assert not Path("exploded").exists()


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    "args", [{"topk": 5}, types.SimpleNamespace(topk=5), SlottedArgs(5), {"topk": np.int64(5)}]
)
def test_args_of_any_kind_outrank_the_table(args, protocol):
    path = Path("qwen35-9b/transcoder_layer26.pt")
    path.parent.mkdir()
    torch.save({"model": random_weights(), "args": args}, path, pickle_protocol=protocol)
    assert_matches(slt.load_transcoder(path), random_weights(), k=5)


def test_views_of_one_storage():
    weights = random_weights()
    both = torch.cat([weights["W_enc"].T, weights["W_dec"].T])
    views = weights | {"W_enc": both[:32].T, "W_dec": both[32:].T}
    assert_matches(slt.load_transcoder(save_release(FILE, views, 3)), weights)


def test_the_optimizer_state_is_never_touched_and_nothing_is_copied(monkeypatch):
    torch.save({"model": random_weights(), "args": {}, "optimizer": torch.ones(7)}, FILE)
    mapped, original = [], TorchArchive.map
    monkeypatch.setattr(TorchArchive, "map", lambda *a: mapped.append(original(*a)) or mapped[-1])
    transcoder = slt.load_transcoder(FILE, mmap=True)
    assert {t.data_ptr() for t in mapped} == {p.data_ptr() for p in transcoder.parameters()}
    transcoder.W_dec.data.zero_()
    assert_matches(slt.load_transcoder(FILE), random_weights())


@pytest.mark.parametrize(("k", "signed"), ACTIVATIONS)
def test_saving_and_casting(k, signed):
    weights = random_weights()
    transcoder = slt.load_transcoder(save_release(FILE, weights, 3, k, signed), dtype=torch.float64)
    assert (transcoder.dtype, transcoder.device.type) == (torch.float64, "cpu")
    transcoder.save_model("saved")
    again = sae_lens.SAE.load_from_disk("saved")
    assert type(again).__module__.startswith("sae_lens.") != signed
    assert again.cfg.metadata == transcoder.cfg.metadata
    assert_matches(again, weights, k, signed, atol=1e-12)
    assert_matches(transcoder.to(torch.float32), weights, k, signed)
    assert slt.load_transcoder(FILE, dtype="bfloat16")(X).dtype == torch.bfloat16


@pytest.mark.parametrize(("k", "signed"), ACTIVATIONS)
def test_sparse_forward_has_the_gradients_of_encode_and_decode(k, signed):
    weights = random_weights(d_sae=512)
    weights["b_enc"] -= 1.5
    transcoder = slt.load_transcoder(save_release(FILE, weights, 3, k, signed), dtype="float64")
    inputs = [X.double().requires_grad_(), *transcoder.parameters()]
    sparse, dense = transcoder(inputs[0]), transcoder.decode(transcoder.encode(inputs[0]))
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs) for y in (sparse, dense))
    )


@pytest.mark.parametrize(("k", "signed"), ACTIVATIONS)
def test_saving_in_the_releases_format(k, signed):
    weights = random_weights()
    path = slt.save_release(slt.load_transcoder(save_release(FILE, weights, 3, k, signed)), "again")
    torch.testing.assert_close(torch.load(path)["transcoder"], weights)
    assert_matches(slt.load_transcoder("again"), weights, k, signed)


def test_folders():
    for layer in (3, 4):
        save_release(f"release/transcoder_layer{layer}.pt", random_weights(seed=layer), layer)
    assert_matches(slt.load_transcoder("release", layer=4), random_weights(seed=4))
    with pytest.raises(ValueError, match=r"holds layers \[3, 4\]: pass `layer`"):
        slt.load_transcoder("release")
    Path("release/transcoder_layer4.pt").unlink()
    assert_matches(slt.load_transcoder("release"), random_weights(seed=3))


def test_an_unknown_activation_is_not_guessed():
    torch.save(random_weights(), FILE)
    with pytest.raises(ValueError, match="activation is unknown; pass `k`"):
        slt.load_transcoder(FILE)
    assert_matches(slt.load_transcoder(FILE, k=4), random_weights(), k=4)


def _truncated():
    FILE.write_bytes(save_release(FILE, random_weights(), 3).read_bytes()[:9000])


def _changed(layer=3, k=0, **changes):
    weights = {name: t for name, t in (random_weights() | changes).items() if t is not None}
    return lambda: save_release(FILE, weights, layer, k)


def _huge_pickle():
    with zipfile.ZipFile(FILE, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(33 * 2**20))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (_truncated, "truncated"),
        (
            lambda: FILE.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "Git LFS pointer",
        ),
        (FILE.touch, "empty"),
        (lambda: FILE.write_text("<html>"), "not in the zip format"),
        (_huge_pickle, "over the limit"),
        (lambda: torch.save([1], FILE), "holds a list"),
        (_changed(b_dec=None), "no tensor b_dec"),
        (_changed(W_enc=torch.ones(32, 96)), r"shapes are W_enc \(32, 96\)"),
        (_changed(b_enc=torch.ones(96, dtype=torch.int8)), "b_enc is a CharStorage"),
        (_changed(W_dec=torch.ones(1).expand(96, 32)), "smaller than its tensor"),
        (_changed(W_skip=torch.ones(32, 32)), "W_skip"),
        (_changed(layer=4), "content says layer 4, but its name says layer 3"),
        (_changed(k=97), "k is 97, but it has 96 features"),
        (_changed(k="many"), "args.topk is 'many'"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(write, cause):
    write()
    with pytest.raises(ValueError, match=f"{FILE}.*{cause}"):
        slt.load_transcoder(FILE)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.integers(0, 2600), st.integers(0, 255))
def test_a_damaged_byte_loads_or_is_refused(place, byte):
    path = Path(f"{place}-{byte}.pt")
    data = bytearray(save_release(path, random_weights(d=2, d_sae=4)).read_bytes())
    data[place % len(data)] = byte
    path.write_bytes(data)
    try:
        assert slt.load_transcoder(path).W_dec.shape == (4, 2)
    except ValueError as error:
        assert str(path) in str(error)


HOSTILE = {
    "deep key": b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
    "key that holds itself 2^60 times": b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",
    "the same in a set": b"\x80\x04\x8f()" + b"2\x86" * 60 + b"\x90.",
    "the same as the layer": b"\x80\x02}Vlayer\n)" + b"2\x86" * 60 + b"s.",
    "absurd length": b"\x80\x05\x96" + (2**36).to_bytes(8, "little") + b".",
    "many sets": b"\x80\x04" + b"\x8f" * 2**22 + b".",
    "many classes": b"\x80\x02" + b"".join(b"ca\nb%d\n" % i for i in range(50_000)) + b".",
    "reused arguments": b"ca\nb\nq\x00(" + b"N" * 10**5 + b"tq\x01" + b"h\x00h\x01R" * 10**5 + b".",
}


def test_hostile_pickles_are_refused_under_a_memory_cap():
    for name, data in HOSTILE.items():
        with zipfile.ZipFile(f"{name}.pt", "w") as archive:
            archive.writestr("a/data.pkl", data)
    program = """
import pathlib, resource, psutil, sae_lens_transcoders as slt
load = slt.load_transcoder
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for file in pathlib.Path().glob("*.pt"):
    try:
        load(file)
    except ValueError as error:
        print(error)
"""
    complaints = python("-c", program).stdout.splitlines()
    assert len(complaints) == len(HOSTILE) and not any("MemoryError" in c for c in complaints)


@pytest.mark.parametrize("args", [FrozenArgs(5), collections.UserDict(topk=5), {"top_k": 5}])
def test_args_that_hide_k_are_not_taken_for_relu(args):
    torch.save({"model": random_weights(), "args": args}, FILE)
    with pytest.raises(ValueError, match="activation is unknown"):
        slt.load_transcoder(FILE)
    assert_matches(slt.load_transcoder(FILE, k=5), random_weights(), k=5)


def test_mistyped_names_and_later_formats():
    with pytest.raises(FileNotFoundError, match=r"mean mi4toolcalling-qwen35-9b/blocks\.26\.mlp"):
        slt.load_transcoder("mi4toolcaling-qwen35-9b/blocks.26.mlp")
    with pytest.raises(ValueError, match=r"Its ids are blocks\.25\.mlp"):
        slt.load_transcoder("mi4toolcalling-qwen35-9b/blocks.2.mlp")
    _, config = slt.load_transcoder(save_release(FILE, random_weights(), 3)).save_model("saved")
    saved = json.loads(config.read_text())
    saved["metadata"]["sae_lens_transcoders_format"] = 2
    config.write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="format 2: upgrade"):
        slt.load_transcoder("saved")
