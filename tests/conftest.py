import os
import tempfile

import torch

# Set before the other libraries are imported, and inherited by the processes that tests start.
os.environ |= {
    "HF_HOME": tempfile.mkdtemp(prefix="hf-home-"),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1",
    "WANDB_MODE": "offline",
}
torch.set_num_threads(1)

import functools

import pytest
from hypothesis import settings
from sae_lens import LanguageModelSAERunnerConfig, LoggingConfig

import sae_lens_transcoders as slt

from support import tiny
from support.corpus import conversations, prose, write_jsonl

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny model, by its name in `tiny.MLPS`."""
    root = tmp_path_factory.mktemp("models")
    # Spelled backwards, because TransformerLens 3 guesses the architecture from a path.
    return functools.cache(lambda name="llama": str(tiny.save_model(name, root / name[::-1])))


@pytest.fixture(scope="session")
def llama(model_folder):
    return slt.load_model(model_folder(), "cpu", model_class_name="AutoModelForCausalLM")


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    rows = {"prose": prose(300), "held_out": prose(20, seed=1), "tools": conversations(30)}
    return {name: write_jsonl(root / f"{name}.jsonl", some) for name, some in rows.items()}


@pytest.fixture
def settings_for(model_folder, files):
    """Gives the config of a small run. `sae` is a transcoder config, or a dict of TopK settings."""

    def build(sae=None, **changes):
        if not hasattr(sae, "architecture"):
            sae = slt.TopKTrainingTranscoderConfig(**{"d_sae": 128, "k": 8} | (sae or {}))
        usual = {
            "model_name": model_folder(),
            **({} if getattr(sae, "layers", None) else {"hook_name": "blocks.1.mlp"}),
            "dataset_path": files["prose"],
            "training_tokens": 5120,
            "train_batch_size_tokens": 256,
            "context_size": 32,
            "n_sequences_in_buffer": 32,
            "logger": LoggingConfig(log_to_wandb=False),
        }
        return LanguageModelSAERunnerConfig(sae=sae, **usual | changes)

    return build
