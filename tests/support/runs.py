"""Training runs and what they leave on disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from sae_lens import LanguageModelSAETrainingRunner

import sae_lens_transcoders as slt

ReLU, TopK, BatchTopK = (
    slt.ReLUTrainingTranscoderConfig,
    slt.TopKTrainingTranscoderConfig,
    slt.BatchTopKTrainingTranscoderConfig,
)

ARCHITECTURES = {
    "l1": (ReLU, {}, "{}transcoder"),
    "tanh": (ReLU, {"penalty": "tanh", "target_l0": 12}, "{}transcoder"),
    "topk": (TopK, {"k": 8}, "topk_{}transcoder"),
    "signed": (TopK, {"k": 8, "signed": True}, "signed_topk_{}transcoder"),
    "batchtopk": (BatchTopK, {"k": 8}, "jumprelu_{}transcoder"),
}

TOKENS = torch.randint(256, (8, 32), generator=torch.Generator().manual_seed(0))


def train(cfg, **overrides):
    return LanguageModelSAETrainingRunner(cfg, **overrides).run()


def metrics(folder="output"):
    return json.loads(Path(folder, "metrics.json").read_text())


def whole_checkpoints():
    found = Path("checkpoints").glob("*/[!.]*")
    return sorted(found, key=lambda path: int(path.name.removeprefix("final_").split("-")[0]))


def torchrun(n_ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(n_ranks)]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    return subprocess.Popen(
        [*launcher, *loopback, "--local-addr", "127.0.0.1", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        stderr=subprocess.PIPE,
        text=True,
    )
