"""What we save can be shared: it holds nothing private, overwrites nothing, and can be read."""

import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from sae_lens import SAE, LanguageModelSAETrainingRunner

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main

from support.stand_in_hub import repository
from support.truth import (
    assert_same_weights,
    python,
    random_weights,
    release_transcoder,
    save_release,
)

TOKENS = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))


def files_holding(text, *folders):
    found = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert found
    return [file for file in found if text.encode() in file.read_bytes()]


@pytest.mark.parametrize("spelling", [Path.absolute, str])
def test_no_secret_and_no_data_path_is_saved(spelling, settings_for, files, llama):
    for name in ("a", "b"):
        Path("hidden", name).mkdir(parents=True)
        shutil.copy(files["tools"], f"hidden/{name}/train.jsonl")
    prose, start = (spelling(Path("hidden", name)) for name in ("prose.jsonl", "start.pt"))
    shutil.copy(files["prose"], prose)
    save_release(start, random_weights(d_sae=128), k=8)
    sae = {
        "sources": [
            {"path": spelling(Path("hidden", n, "train.jsonl")), "weight": 0.25} for n in "ab"
        ],
        "eval_dataset_paths": [prose],
    }
    secrets = {
        "proxies": {"https": "http://me:hidden@proxy"},
        "adapter_kwargs": {"token": "hidden"},
    }
    places = {"dataset_path": prose, "from_pretrained_path": start, "output_path": "hidden/out"}
    cfg = settings_for(
        sae, model_from_pretrained_kwargs=secrets, checkpoint_path="hidden/c", **places
    )
    with pytest.warns(UserWarning, match="context_size"):
        transcoder = LanguageModelSAETrainingRunner(cfg, override_model=llama).run()
    shares = json.loads(Path("hidden/out/metrics.json").read_text())["share_by_source"]
    assert shares == {"general": 0.5, "train.jsonl": 0.25, "train.jsonl (2)": 0.25}
    assert transcoder.cfg.metadata.dataset_path == "prose.jsonl"

    pairs = [slt.Pair(str(i), [5, i, 7], [6, i, 7], i > 1) for i in range(4)]
    slt.explain(llama, pairs, 7, transcoder, layer=2, screen=False, data=prose).save("shared/why")
    slt.profile_features(llama, transcoder, [1], prose, max_tokens=64).save("shared/features")
    assert not files_holding(str(Path(llama.name_or_path).parent), "shared")
    transcoder.cfg.metadata.dataset_path = str(prose)  # as earlier versions saved it
    for to in ("sae_lens", "release", "sparsify"):
        slt.convert(transcoder, f"shared/{to}", to)
    assert not files_holding("hidden/", "hidden/out", "shared")
    assert not files_holding("hidden", "hidden/out")


def test_hub_names_stay_and_urls_lose_their_secrets():
    from sae_lens_transcoders.privacy import public_name

    for name in ("org/corpus", "wikitext", "org/repo@v2", "prose.jsonl", ""):
        assert public_name(name) == name
    for path in (
        r"C:\Users\me\a.txt",
        "~/a.txt",
        "clients/acme/a.txt",
        "../x/a.txt",
        "https://me:pw@host/x/a.txt?key=1",
    ):
        assert public_name(path) == "a.txt"
    assert public_name("https://me:pw@host") == "host"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_every_file_follows_the_umask(umask, mode, settings_for):
    before = os.umask(umask)
    try:
        cfg = settings_for(training_tokens=512, n_checkpoints=1)
        slt.convert(LanguageModelSAETrainingRunner(cfg).run(), "converted", "sparsify")
        release_transcoder()[0].save_model("saved")
        slt.Vector(torch.ones(3), 1).save("vector.safetensors")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(f.stat().st_mode) for f in Path().rglob("*") if f.is_file()} == {mode}


@pytest.fixture
def in_step(monkeypatch):
    """Runs two calls so that both have written all their files before either publishes them."""
    barrier, fsync, waited = threading.Barrier(2, timeout=60), os.fsync, set()

    def wait_once(descriptor):
        if threading.get_ident() not in waited and len(waited) < 2:
            waited.add(threading.get_ident())
            barrier.wait()
        fsync(descriptor)

    def run(*calls):
        monkeypatch.setattr(os, "fsync", wait_once)
        with ThreadPoolExecutor(2) as pool:
            return [pool.submit(call) for call in calls]

    return run


@pytest.mark.parametrize("layers", [[], [1]])
@pytest.mark.parametrize("exists", [False, True])
def test_two_runs_that_end_together_both_keep_their_weights(exists, layers, settings_for, in_step):
    if exists:
        Path("output").mkdir()
        Path("output/notes.txt").touch()
    cfgs = [settings_for({"k": k, "layers": layers}, training_tokens=512) for k in (3, 4)]
    ended = [
        run.result() for run in in_step(*(LanguageModelSAETrainingRunner(c).run for c in cfgs))
    ]
    saved = sorted(map(slt.load_transcoder, ("output", "output-1")), key=lambda one: one.cfg.k)
    for kept, trained in zip(saved, ended, strict=True):
        assert_same_weights(kept, trained["blocks.1.mlp"] if layers else trained)
    assert not list(Path().rglob(".partial*"))


@pytest.mark.parametrize("what", ["a.pt", "folder", "report"])
def test_of_two_writers_one_succeeds_and_the_other_is_told(what, in_step, llama):
    Path("folder").mkdir()
    both = [release_transcoder(seed=seed)[0] for seed in (0, 1)]
    if what == "report":
        pages = [slt.profile_features(llama, both[0], [n], TOKENS) for n in (0, 1)]
        calls = [lambda page=page: page.save("folder") for page in pages]
    else:
        to = "release" if what == "a.pt" else "sae_lens"
        calls = [lambda one=one: slt.convert(one, what, to) for one in both]
    errors = [call.exception() for call in in_step(*calls)]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], FileExistsError)
    if what == "report":
        assert (
            json.loads(Path("folder/results.json").read_text())["profiles"][0]["feature"] == winner
        )
    else:
        assert_same_weights(slt.load_transcoder(what), both[winner])


def test_a_command_keeps_its_report_if_another_appears_meanwhile(model_folder, files, in_step):
    file = str(save_release("a.pt", random_weights(), k=8))
    command = ["features", file, "--model", model_folder(), "--data", files["held_out"]]
    assert main([*command, "--features", "0", "--out", "first"]) == 0
    from sae_lens_transcoders.cli import features_command

    def profile_while_another_ends(*args, **options):
        Path("first").rename("out")
        return slt.profile_features(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(features_command, "profile_features", profile_while_another_ends)
        assert main([*command, "--features", "1", "--out", "out"]) == 0
    for feature, folder in enumerate(["out", "out-1"]):
        assert (
            json.loads(Path(folder, "results.json").read_text())["profiles"][0]["feature"]
            == feature
        )


OVERWRITE_THE_SOURCE = """
import pathlib, torch, sae_lens_transcoders as slt
loaded = [slt.load_transcoder(name) for name in ("a.pt", "sae_lens", "sparsify")]
vector = slt.Vector.load("vector.safetensors")
torch.save(loaded[0].state_dict(), "a.pt")
for file in pathlib.Path().rglob("*.safetensors"):
    file.write_bytes(b"")
torch.save(([one(torch.ones(32)) for one in loaded], vector.values.sum()), "outputs.pt")
"""


def test_writing_to_the_file_that_weights_came_from_harms_nothing():
    transcoder = slt.load_transcoder(save_release("a.pt", random_weights(), k=8))
    expected, weights = transcoder(torch.ones(32)), transcoder.W_dec.detach().clone()
    for to in ("sae_lens", "sparsify"):
        slt.convert("a.pt", to, to)
    slt.Vector(torch.ones(4096), 1).save("vector.safetensors")
    python("-c", OVERWRITE_THE_SOURCE)
    torch.testing.assert_close(torch.load("outputs.pt"), ([expected] * 3, torch.tensor(4096.0)))
    assert torch.equal(torch.load("a.pt")["W_dec"], weights)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_files_in_the_hubs_cache_are_mapped():
    def is_mapped(file):
        return str(Path(file).resolve()) in Path("/proc/self/maps").read_text()

    with repository("XijieGong/MI4ToolCalling") as remote:
        cached = save_release(remote / "qwen35-4b/transcoder_layer28.pt", random_weights(), 28)
        local = shutil.copy(cached, "transcoder_layer28.pt")
        released = SAE.from_pretrained("mi4toolcalling-qwen35-4b", "blocks.28.mlp")
        assert_same_weights(released, own := slt.load_transcoder(local))
        assert is_mapped(cached) and not is_mapped(local) and own.W_dec.any()


def test_the_command_line_does_not_reach_wandb(model_folder, files):
    flags = ["--model_name", model_folder(), "--layers", 1, "--dataset_path", files["prose"]]
    flags += ["--training_tokens", 4096, "--model_from_pretrained_kwargs", '{"token": "hf_hidden"}']
    python("-m", "sae_lens_transcoders", "train", *flags)
    (uploaded,) = (file.read_bytes() for file in Path("wandb").glob("offline-*/*.wandb"))
    assert b"prose.jsonl" in uploaded
    assert b"hf_hidden" not in uploaded and files["prose"].encode() not in uploaded
