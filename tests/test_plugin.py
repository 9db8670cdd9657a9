"""How the plugin attaches, and what each of its seams needs SAELens to keep."""

import inspect
import json
import pickle
import shutil
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
import sae_lens
import torch
from sae_lens import llm_sae_training_runner
from sae_lens.analysis.sae_wrapper import _SAEWrapper

import sae_lens_transcoders as slt

from support.truth import assert_same_weights, python, release_transcoder

OFF = {"SAE_LENS_TRANSCODERS_DISABLE": "1"}
IS_ATTACHED = """
from sae_lens.registry import SAE_TRAINING_CLASS_REGISTRY
print("topk_transcoder" in SAE_TRAINING_CLASS_REGISTRY)
"""


def test_start_up_imports_only_two_small_modules():
    program = (
        f"import sys, os; sys.path[:0] = {sys.path!r}; before = set(sys.modules)\n"
        "import sae_lens_transcoders; print(sorted(set(sys.modules) - before))"
    )
    imported = python("-S", "-c", program).stdout.strip()
    assert imported == "['sae_lens_transcoders', 'sae_lens_transcoders.autoload']"


@pytest.mark.parametrize(
    "imports",
    [
        "import sae_lens_transcoders, sae_lens",
        "import sae_lens, sae_lens_transcoders",
        "import sae_lens_transcoders.transcoders.classes",
    ],
)
def test_an_import_attaches_it_without_the_start_file(imports):
    done = python("-S", "-c", f"import sys; sys.path[:0] = {sys.path!r}; {imports}{IS_ATTACHED}")
    assert done.stdout.strip() == "True", done.stderr


def test_a_failure_to_attach_is_explained_and_breaks_nothing():
    program = "import sys; sys.modules['sae_lens_transcoders.plugin'] = None; import sae_lens"
    done = python("-c", program + IS_ATTACHED)
    assert done.stdout.strip() == "False"
    assert "could not attach to SAELens (ModuleNotFoundError" in done.stderr


def stock_command_line(*flags, **environment):
    quiet = ("--log_to_wandb", "False", "--train_batch_size_tokens", "256")
    return python("-m", "sae_lens.llm_sae_training_runner", *flags, *quiet, **environment)


def test_a_stock_sae_trains_bit_for_bit_the_same(model_folder, files):
    Path("corpus").mkdir()
    shutil.copy(files["prose"], "corpus/train.jsonl")
    for name, environment in {"on": {}, "off": OFF}.items():
        stock_command_line(
            *("--architecture", "topk", "--d_in", "32", "--d_sae", "128", "--k", "4"),
            *("--model_name", model_folder(), "--hook_name", "blocks.1.mlp.hook_out"),
            *("--dataset_path", "corpus", "--training_tokens", "4096", "--output_path", name),
            **environment,
        )
    for file, parse in {"sae_weights.safetensors": bytes, "cfg.json": json.loads}.items():
        assert parse(Path("on", file).read_bytes()) == parse(Path("off", file).read_bytes())


def test_the_stock_command_line_trains_what_loads_without_us(model_folder, files, settings_for):
    stock_command_line(
        *("--architecture", "topk_transcoder", "--d_sae", "128", "--k", "8"),
        *("--model_name", model_folder(), "--hook_name", "blocks.1.mlp", "--context_size", "32"),
        *("--dataset_path", files["prose"], "--n_sequences_in_buffer", "32"),
        *("--training_tokens", "5120"),
    )
    from_python = sae_lens.LanguageModelSAETrainingRunner(settings_for(output_path=None)).run()
    assert_same_weights(sae_lens.SAE.load_from_disk("output"), from_python)

    program = f"""
import json, torch, sae_lens
model = sae_lens.SAETransformerBridge.boot_transformers({model_folder()!r}, device="cpu")
logits = model.run_with_saes(torch.tensor([[1, 2]]), saes=[sae_lens.SAE.load_from_disk("output")])
print(json.dumps(logits.tolist()))
"""
    logits, attached = python("-c", program + IS_ATTACHED, **OFF).stdout.splitlines()[-2:]
    model = slt.load_model(model_folder(), "cpu")
    expected = model.run_with_hooks(
        torch.tensor([[1, 2]]), fwd_hooks=slt.splice(model, from_python)
    )
    assert attached == "False"
    torch.testing.assert_close(torch.tensor(json.loads(logits)), expected, atol=1e-4, rtol=0)


def test_the_public_names_are_those_of_the_api():
    names = [name for name in vars(import_module("sae_lens_transcoders.api")) if name[0] != "_"]
    assert sorted(names) == sorted(slt.__all__)
    assert all(getattr(slt, name).__doc__ for name in names)


def test_the_runner_seam(settings_for):
    stock, ours = sae_lens.LanguageModelSAETrainingRunner, slt.TranscoderTrainingRunner
    assert list(inspect.signature(stock).parameters) == list(inspect.signature(ours).parameters)
    # The command line must look the runner up by name, and only once it has its config.
    names = llm_sae_training_runner._run_cli.__code__.co_names
    assert names.index("_parse_cfg_args") < names.index("LanguageModelSAETrainingRunner")
    assert type(stock.__new__(stock, settings_for(sae_lens.TopKTrainingSAEConfig(32, 64)))) is stock
    with pytest.raises(TypeError, match=r"Subclass sae_lens_transcoders\.TranscoderTrainingRunner"):
        type("Mine", (stock,), {})(settings_for())
    with pytest.raises(TypeError, match="with LanguageModelSAETrainingRunner"):
        sae_lens.TrainingSAE.from_dict(settings_for().sae.to_dict())


def test_the_add_sae_seam_leaves_other_saes_alone(model_folder):
    model, (transcoder, _) = slt.load_model(model_folder(), "cpu"), release_transcoder()
    del transcoder.cfg.metadata.sae_lens_transcoders_format
    model.add_sae(transcoder)
    wrapper = model._acts_to_saes["blocks.1.mlp.hook_in"]
    assert type(wrapper) is _SAEWrapper and not wrapper._forward_hooks
    assert wrapper.input_capture_handle.hook.id in model.blocks[1].mlp.hook_in._forward_hooks


def test_a_config_survives_saelenss_round_trips(settings_for):
    cfg = settings_for({"sources": [{"path": "a", "weight": 0.1}], "layers": [1, 2]})
    again = sae_lens.LanguageModelSAERunnerConfig.from_dict(json.loads(json.dumps(cfg.to_dict())))
    assert again.sae.to_dict() == pickle.loads(pickle.dumps(cfg.sae)).to_dict() == cfg.sae.to_dict()


def test_the_wheel_holds_what_the_plugin_needs(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, Path(__file__).parents[1])
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    assert wheel.read("sae_lens_transcoders.start") == b"sae_lens_transcoders.autoload:arm\n"
    assert sum("sae_lens_transcoders/pretrained_yaml/" in name for name in wheel.namelist()) == 4
    assert sum("sae_lens_transcoders/recipes/" in name for name in wheel.namelist()) == 5
