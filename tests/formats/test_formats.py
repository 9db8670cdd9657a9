"""Each format against its owner's loader, and against the formula in float64."""

import json
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest
import sae_lens
import torch
import yaml
from huggingface_hub.utils import filter_repo_objects
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sae_lens import SAE
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.training import upload_saes_to_huggingface as uploading
from safetensors.torch import load_file, save_file

import sae_lens_transcoders as slt
from sae_lens_transcoders.cli.main import main
from sae_lens_transcoders.formats import catalog, hub

from support.folders import X, save_folder
from support.stand_in_hub import repository
from support.truth import python, random_weights, save_release

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
HOLDERS = {
    "relu": {"sae_lens", "release", "circuit_tracer"},
    "topk": {"sae_lens", "release", "sparsify", "circuit_tracer"},
    "signed_topk": {"sae_lens", "release", "circuit_tracer"},
    "jumprelu": {"sae_lens", "circuit_tracer"},
    "relu_skip": {"sae_lens", "circuit_tracer"},
    "topk_skip": {"sae_lens", "sparsify", "circuit_tracer"},
    "signed_topk_skip": {"sae_lens", "circuit_tracer"},
    "jumprelu_skip": {"sae_lens", "circuit_tracer"},
}
pytestmark = pytest.mark.filterwarnings("ignore:circuit-tracer reads TopK")


def assert_gives(transcoder, expected):
    torch.testing.assert_close(transcoder(X).double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("to", ["sae_lens", "release", "sparsify", "circuit_tracer"])
@pytest.mark.parametrize("kind", HOLDERS)
def test_a_round_trip_keeps_every_weight_or_is_refused(kind, to):
    expected = [save_folder(f"in/blocks.{layer}.mlp", kind, layer) for layer in (0, 1)]
    if to not in HOLDERS[kind]:
        with pytest.raises(ValueError, match=f"Cannot write in as {to}: it"):
            slt.convert("in", "out", to)
        assert [path.name for path in Path().iterdir()] == ["in"]
        return
    slt.convert(slt.convert("in", "out", to), "back", "sae_lens")
    for layer, there in enumerate(slt.load_transcoders("out")):
        start, back = (SAE.load_from_disk(f"{name}/blocks.{layer}.mlp") for name in ("in", "back"))
        assert_gives(there, expected[layer])
        assert_gives(back, expected[layer])
        assert type(back) is type(start) and torch.equal(back.W_enc, start.W_enc)
        for key in ("hook_name", "hook_name_out", "model_name", "context_size"):
            assert back.cfg.metadata[key] == start.cfg.metadata[key]


@pytest.mark.parametrize("kind", ["topk", "topk_skip"])
def test_sparsify_loads_what_we_write(kind):
    from sparsify import SparseCoder

    expected = save_folder("in", kind, layer=3)
    assert main(["convert", "in", "out", "--to", "sparsify"]) == 0
    ((name, coder),) = SparseCoder.load_many("out", local=True).items()
    assert name == "layers.3.mlp"
    assert_gives(lambda x: coder(x).sae_out, expected)


@pytest.mark.parametrize(
    ("name", "hookpoint"),
    [("llama", "layers.1.mlp"), ("gpt2", "h.1.mlp"), ("granite4", "layers.1.shared_mlp")],
)
def test_what_sparsify_trained_splices_as_it_does_there(name, hookpoint, model_folder):
    import datasets
    from sparsify import SparseCoderConfig, TrainConfig, Trainer

    from support import tiny
    from support.truth import at_mlp

    tokens = torch.randint(256, (8, 16))
    sae = SparseCoderConfig(expansion_factor=2, k=5, transcode=True, skip_connection=True)
    cfg = TrainConfig(sae, batch_size=2, hookpoints=[hookpoint], log_to_wandb=False, run_name="run")
    rows, plain = datasets.Dataset.from_dict({"input_ids": tokens}), tiny.model(name)
    Trainer(cfg, rows.with_format("torch"), plain).fit()
    torch.set_float32_matmul_precision("highest")
    coder = sys.modules["sparsify"].SparseCoder.load_from_disk(f"checkpoints/run/{hookpoint}")
    with at_mlp(plain, name, 1, lambda x, y: coder(x.flatten(0, 1)).sae_out.view_as(y)):
        expected = plain(tokens, use_cache=False).logits

    transcoder, model = (
        slt.load_transcoder("checkpoints/run"),
        slt.load_model(model_folder(name), "cpu"),
    )
    got = model.run_with_hooks(tokens, fwd_hooks=slt.splice(model, transcoder))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    slt.convert(slt.convert(transcoder, "there", "sae_lens"), "back", "sparsify")
    slt.convert(
        slt.save_release(slt.load_transcoder(save_release("a.pt", random_weights(), k=5)), "pt"),
        "named",
        "sparsify",
        model=model_folder(name),
    )
    assert Path("back", hookpoint).is_dir() and Path("named", hookpoint).is_dir()


IN_CIRCUIT_TRACER = """
import sys, torch, yaml
from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
x, outputs = torch.load("x.pt"), {}
for name in sys.argv[1:]:
    config = yaml.safe_load(open(f"{name}/config.yaml"))
    hooks = config["feature_input_hook"], config["feature_output_hook"]
    files = {i: f"{name}/layer_{i}.safetensors" for i in range(2)}
    options = {"activation": config.get("activation"), "k": config.get("k")}
    loaded = load_transcoder_set(files, "scan", *hooks, torch.device("cpu"), **options)
    outputs[name] = [one(x).detach().double() for one in loaded]
    loaded.to_safetensors(f"{name}-theirs")
torch.save(outputs, "outputs.pt")
"""


@pytest.mark.skipif(
    "CIRCUIT_TRACER_PYTHON" not in os.environ, reason="it needs an environment of its own"
)
def test_circuit_tracer_loads_what_we_write_and_we_what_it_writes(monkeypatch):
    kinds = [kind for kind, formats in HOLDERS.items() if "circuit_tracer" in formats]
    expected = {k: [save_folder(f"in/{k}/blocks.{n}.mlp", k, n) for n in (0, 1)] for k in kinds}
    for kind in kinds:
        slt.convert(f"in/{kind}", kind, "circuit_tracer")
    torch.save(X, "x.pt")
    monkeypatch.setattr(sys, "executable", os.environ["CIRCUIT_TRACER_PYTHON"])
    python("-c", IN_CIRCUIT_TRACER, *kinds)
    torch.testing.assert_close(torch.load("outputs.pt"), expected, atol=1e-4, rtol=0)
    for kind in kinds:
        shutil.copy(f"{kind}/config.yaml", f"{kind}-theirs")
        assert_gives(slt.load_transcoder(f"{kind}-theirs", layer=1), expected[kind][1])


def test_converting_a_release_file_drops_its_optimizer_and_keeps_its_dtypes():
    weights = random_weights()
    weights["W_dec"] = weights["W_dec"].bfloat16()
    state = {"model": weights, "args": {"topk": 9}, "optimizer": torch.ones(10**6)}
    torch.save(state, "transcoder_layer3.pt")
    expected = slt.load_transcoder("transcoder_layer3.pt")(X).double()
    for to, destination in [("release", "slim.pt"), ("sae_lens", "folder"), ("sparsify", "run")]:
        assert_gives(
            slt.load_transcoder(slt.convert("transcoder_layer3.pt", destination, to)), expected
        )
    assert Path("slim.pt").stat().st_size < 30_000
    torch.testing.assert_close(torch.load("slim.pt")["transcoder"], weights, atol=0, rtol=0)
    assert load_file("folder/sae_weights.safetensors")["W_dec"].dtype == torch.bfloat16
    assert_gives(SAE.load_from_disk("folder"), expected)


def test_the_residual_write_is_the_mlps_output_only_in_some_models(model_folder):
    for name in ("llama", "granite", "gemma2"):
        metadata = {"hook_name_out": "blocks.0.hook_mlp_out", "model_name": model_folder(name)}
        save_folder(name, "relu", metadata=metadata)
        slt.convert(name, f"{name}-set", "circuit_tracer")
        assert slt.load_transcoder(f"{name}-set").cfg.metadata.hook_name_out.endswith(
            "hook_mlp_out"
        )
    assert slt.convert("llama", "a.pt", "release").exists()
    for name in ("granite", "gemma2"):
        with pytest.raises(ValueError, match="only an MLP's input to its raw output"):
            slt.convert(name, "b.pt", "release")


def test_what_a_format_cannot_express_is_refused_and_nothing_is_overwritten(capsys):
    save_folder("late", "relu", layer=2)
    save_folder("nameless", "relu", metadata={"model_name": None})
    save_folder("mixed/blocks.0.mlp", "relu"), save_folder("mixed/blocks.1.mlp", "relu_skip", 1)
    save_folder("rescaled", rescale_acts_by_decoder_norm=True)
    save_folder("twice/blocks.0.mlp"), save_folder("twice/blocks.1.mlp", layer=0)
    save_folder("across", "relu", metadata={"hook_name_out": "blocks.5.mlp.hook_out"})
    for source, destination, to, cause in [
        ("twice", "out", "sae_lens", r"layers \[0, 0\], not one each"),
        ("across", "out", "release", "only an MLP's input to its raw output"),
        ("across", "out", "circuit_tracer", "not hooks of one layer"),
        ("late", "out", "circuit_tracer", r"every layer from 0 up, and this has \[2\]"),
        ("nameless", "out", "circuit_tracer", "pass `model`"),
        ("mixed", "out", "circuit_tracer", "must share"),
        ("mixed", "out.pt", "release", "one layer"),
        ("late", "transcoder_layer5.pt", "release", "layer 2, but the name says layer 5"),
        ("rescaled", "out", "sparsify", "rescale_acts_by_decoder_norm"),
        ("late", "late", "sae_lens", "exists and is not empty"),
        ("late", "out", "onnx", "The formats are"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause):
            slt.convert(source, destination, to)
    assert len(list(Path().iterdir())) == 6
    assert slt.load_transcoder(
        slt.convert("rescaled", "out", "sae_lens")
    ).cfg.rescale_acts_by_decoder_norm
    assert main(["inspect", "rescaled"]) == 0 and "TopK-20" in capsys.readouterr().out


def converted(to):
    """One transcoder in a format, as its folder, its settings and its weights."""
    expected = save_folder("in", "relu" if to == "circuit_tracer" else "topk")
    slt.convert("in", "out", to)
    (settings_file,) = (f for f in Path("out").rglob("*") if f.name in ("cfg.json", "config.yaml"))
    return expected, settings_file, next(Path("out").rglob("*.safetensors"))


def edit(file, **changes):
    file.write_text(json.dumps(yaml.safe_load(file.read_text()) | changes))


def declare(file, shape, n_bytes):
    header = json.dumps({"W": {"dtype": "F32", "shape": shape, "data_offsets": [0, n_bytes]}})
    file.write_bytes(struct.pack("<Q", len(header)) + header.encode())


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
SAFETENSORS_FORMATS = ["sae_lens", "sparsify", "circuit_tracer"]
DAMAGE = {
    "cut short": (lambda c, w: w.write_bytes(w.read_bytes()[:-9]), "truncated or damaged"),
    "empty": (lambda c, w: w.write_bytes(b""), "truncated or damaged"),
    "pointer": (lambda c, w: w.write_text("version https://git-lfs.github.com/"), "Git LFS"),
    "absurd tensor": (lambda c, w: declare(w, [2**30, 2**20], 2**52), "truncated or damaged"),
    "absurd header": (lambda c, w: w.write_bytes(struct.pack("<Q", 2**60) * 2), "damaged"),
    "no bias": (
        lambda c, w: save_file({k: v.clone() for k, v in load_file(w).items() if k != "b_dec"}, w),
        "b_dec",
    ),
    "extra": (
        lambda c, w: save_file({k: v.clone() for k, v in load_file(w).items()} | {"b_pre": X}, w),
        "b_pre",
    ),
    "integers": (
        lambda c, w: save_file({k: v.int() for k, v in load_file(w).items()}, w),
        "floats",
    ),
    "a list": (lambda c, w: c.write_text("[]"), "must map names"),
    "nested": (lambda c, w: c.write_text("[" * 100_000), "not valid"),
    "aliases": (lambda c, w: c.write_text(BOMB), "not valid"),
    "tagged": (lambda c, w: c.write_text("a: !!bool x"), "not valid"),
    "huge": (lambda c, w: c.write_text(" " * 2**21), "over the limit"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("to", SAFETENSORS_FORMATS)
def test_a_broken_file_is_named_with_the_cause(to, damage):
    spoil, cause = DAMAGE[damage]
    spoil(*converted(to)[1:])
    with pytest.raises(ValueError, match=f"(?s)Cannot load out.*{cause}"):
        slt.load_transcoder("out")


@pytest.mark.parametrize(
    ("to", "changes", "cause"),
    [
        ("sae_lens", {"architecture": "topk"}, "not a transcoder"),
        ("sae_lens", {"d_sae": 10**12}, "does not fit"),
        ("sae_lens", {"k": 8.0}, "not a whole number"),
        ("circuit_tracer", {"activation": "jumprelu"}, "no threshold"),
        ("sae_lens", {"k": 97}, "k is 97"),
        ("sparsify", {"transcode": False}, "an autoencoder"),
        ("sparsify", {"activation": "groupmax"}, "groupmax"),
        ("sparsify", {"skip_connection": True}, "does not fit its tensors"),
        ("sparsify", {"k": "20"}, "k is '20'"),
        ("circuit_tracer", {"model_kind": "crosscoder"}, "not transcoder_set"),
        ("circuit_tracer", {"activation": "topk"}, "k is None"),
        ("circuit_tracer", {"activation": "gelu"}, "gelu"),
        ("circuit_tracer", {"feature_input_hook": None}, "no feature_input_hook"),
    ],
)
def test_settings_that_we_cannot_honour_are_refused(to, changes, cause):
    edit(converted(to)[1], **changes)
    with pytest.raises(ValueError, match=cause):
        slt.load_transcoder("out")


@pytest.mark.parametrize("to", SAFETENSORS_FORMATS)
def test_settings_as_windows_saves_them(to):
    expected, file, _ = converted(to)
    file.write_text(f"\ufeff\n{file.read_text()}\n\n", newline="\r\n")
    assert_gives(slt.load_transcoder("out"), expected)


@pytest.mark.parametrize("to", SAFETENSORS_FORMATS)
def test_a_damaged_byte_loads_or_is_refused(to):
    files = converted(to)[1:]
    originals = [file.read_bytes() for file in files]

    @settings(suppress_health_check=list(HealthCheck), max_examples=120)
    @given(st.integers(0, 1), st.integers(0, 500), st.integers(0, 255))
    def damage(which, place, byte):
        for number, (file, data) in enumerate(zip(files, map(bytearray, originals), strict=True)):
            if number == which:
                data[place % len(data)] = byte
            file.unlink()
            file.write_bytes(data)
        try:
            assert slt.load_transcoder("out")(X).shape == X.shape
        except ValueError as error:
            assert "out" in str(error)

    damage()


@pytest.mark.parametrize("to", ["release", *SAFETENSORS_FORMATS])
def test_only_the_wanted_layer_is_fetched_from_the_hub(to, monkeypatch):
    kind = "relu" if to == "circuit_tracer" else "topk"
    expected = [save_folder(f"in/blocks.{layer}.mlp", kind, layer) for layer in range(12)]
    slt.convert("in", "remote/set", to)
    Path("remote/set/layer_1_old").mkdir()
    for name in ("optimizer_0.pt", "layer_1_old/examples.safetensors"):
        Path("remote/set", name).touch()
    names = [str(f.relative_to("remote")) for f in Path("remote").rglob("*") if f.is_file()]

    def snapshot_download(repo_id, allow_patterns, revision, **_):
        assert (repo_id, revision) == ("org/repo", "v2")
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path("remote", name), Path("cache", name))
        return "cache"

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    assert_gives(slt.load_transcoder("org/repo/set@v2", layer=1), expected[1])
    assert sum(f.suffix in (".pt", ".safetensors") for f in Path("cache").rglob("*")) == 1
    with pytest.raises(ValueError, match="pass `layer`"):
        slt.load_transcoder("org/repo/set@v2")
    assert_gives(slt.load_transcoders("hf://org/repo/set@v2")[11], expected[11])
    assert sum(f.suffix in (".pt", ".safetensors") for f in Path("cache").rglob("*")) == 12


def test_a_slip_in_a_local_path_does_not_go_to_the_hub(monkeypatch):
    monkeypatch.setattr(hub.HubPath, "download", lambda *_: pytest.fail("it asked the hub"))
    Path("out").mkdir()
    for name in ("out/blocks.3.mlp", "files/transcoder_layer3.pt", "./a/b", "/a/b", "nothing"):
        with pytest.raises(FileNotFoundError, match="not a file"):
            slt.load_transcoder(name)


def test_what_we_train_can_be_published_and_loaded_without_us(settings_for, monkeypatch):
    trained = sae_lens.LanguageModelSAETrainingRunner(settings_for()).run()
    released = slt.load_transcoder(save_release("a.pt", random_weights(), k=8))
    with repository("me/mine") as remote:

        def upload_folder(_, folder_path, path_in_repo, allow_patterns, **__):
            (remote / path_in_repo).mkdir()
            for name in filter_repo_objects(os.listdir(folder_path), allow_patterns=allow_patterns):  # noqa: PTH208
                shutil.copy(Path(folder_path, name), remote / path_in_repo)

        monkeypatch.setattr(uploading, "_repo_exists", lambda *_: True)
        monkeypatch.setattr(uploading.HfApi, "upload_folder", upload_folder)
        saes = {"blocks.1.mlp": "output", "object": trained, "released": released}
        sae_lens.upload_saes_to_huggingface(saes, "me/mine", add_default_readme=False)
        assert_gives(slt.load_transcoder("me/mine", layer=1), trained(X).double())
        assert_gives(slt.load_transcoder("me/mine/released"), released(X).double())
        save_file({"sparsity": torch.zeros(1)}, remote / "object/sparsity.safetensors")
        torch.save(X, "x.pt")
        program = """
import sae_lens, torch
torch.save(sae_lens.SAE.from_pretrained("me/mine", "object")(torch.load("x.pt")), "y.pt")
"""
        python("-c", program, SAE_LENS_TRANSCODERS_DISABLE="1")
    torch.testing.assert_close(torch.load("y.pt"), trained(X))


MINE = """
mine:
  repo_id: me/sets
  model: org/model
  conversion_func: sae_lens_transcoders
  links: {model: "somewhere"}
  saes:
  - {id: blocks.0.mlp, path: run/layers.0.mlp, l0: 20}
  - {id: blocks.4.mlp, path: weights.pt, k: 7}
"""


def test_a_user_registers_a_release(monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    expected = save_folder("in")
    Path("mine.yaml").write_text(MINE)
    with repository("me/sets") as remote:
        slt.convert("in", remote / "run", "sparsify")
        torch.save(random_weights(), remote / "weights.pt")
        try:
            assert (
                slt.register_releases("mine.yaml") == slt.register_releases("mine.yaml") == ["mine"]
            )
            assert_gives(SAE.from_pretrained("mine", "blocks.0.mlp"), expected)
            assert [one.cfg.k for one in slt.load_transcoders("mine")] == [20, 7]
            Path("other.yaml").write_text(MINE.replace("mine", "other").replace("k: 7", "k: 9"))
            slt.register_releases("other.yaml")
            assert [SAE.from_pretrained(n, "blocks.4.mlp").cfg.k for n in ("mine", "other")] == [
                7,
                9,
            ]
            Path("other.yaml").write_text("{}")
            slt.register_releases("other.yaml")
            assert "other" not in get_pretrained_saes_directory()
        finally:
            del get_pretrained_saes_directory()["mine"]
        program = (
            "from sae_lens import SAE; print(SAE.from_pretrained('mine', 'blocks.4.mlp').cfg.k)"
        )
        files = os.pathsep.join(["missing.yaml", "mine.yaml"])
        done = python("-c", program, SAE_LENS_TRANSCODERS_RELEASES=files)
    assert done.stdout == "7\n" and "missing.yaml" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("mine:", "gpt2-small-res-jb:", "name is taken"),
        ("  repo_id: me/sets\n", "", "needs a repo_id"),
        ("path: weights", "pth: weights", "pth"),
        ("k: 7", "k: seven", "k cannot be 'seven'"),
        ("blocks.4.mlp", "blocks.0.mlp", "one id twice"),
    ],
)
def test_a_mistake_in_a_release_file(old, new, cause):
    Path("mine.yaml").write_text(MINE.replace(old, new))
    with pytest.raises(ValueError, match=cause):
        slt.register_releases("mine.yaml")
    assert "mine" not in get_pretrained_saes_directory()


@pytest.mark.parametrize("skip", [True, False])
def test_an_old_sparsify_transcoder_reads_x_less_its_output_bias(skip):
    """Its config has no `transcode`. Today's autoencoder class still has that formula."""
    from sparsify import SparseCoder, SparseCoderConfig

    coder = SparseCoder(32, SparseCoderConfig(num_latents=96, k=8, skip_connection=skip))
    for weight in coder.parameters():
        weight.data.normal_()
    coder.save_to_disk("old/layers.3.mlp")
    config = json.loads((file := Path("old/layers.3.mlp/cfg.json")).read_text())
    file.write_text(
        json.dumps({k: config[k] for k in ("num_latents", "k", "skip_connection", "d_in")})
    )
    if not skip:
        with pytest.raises(ValueError, match="an autoencoder"):
            slt.load_transcoder("old")
        Path("old/config.json").write_text('{"transcode": true}')
    for source in ("old", slt.convert("old", "new", "sparsify")):
        torch.testing.assert_close(
            slt.load_transcoder(source)(X), coder(X).sae_out, atol=1e-3, rtol=1e-4
        )
