"""Training runs and what they leave on disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from sae_lens import LanguageModelSAETrainingRunner

import sae_lens_transcoders as slt

ReLU, TopK, BatchTopK, JumpReLU = (
    slt.ReLUTrainingTranscoderConfig,
    slt.TopKTrainingTranscoderConfig,
    slt.BatchTopKTrainingTranscoderConfig,
    slt.JumpReLUTrainingTranscoderConfig,
)

ARCHITECTURES = {
    "l1": (ReLU, {}, "{}transcoder"),
    "tanh": (ReLU, {"penalty": "tanh", "target_l0": 12}, "{}transcoder"),
    "topk": (TopK, {"k": 8}, "topk_{}transcoder"),
    "signed": (TopK, {"k": 8, "signed": True}, "signed_topk_{}transcoder"),
    "batchtopk": (BatchTopK, {"k": 8}, "jumprelu_{}transcoder"),
    "jumprelu": (JumpReLU, {"target_l0": 8}, "jumprelu_{}transcoder"),
}

TOKENS = torch.randint(256, (8, 32), generator=torch.Generator().manual_seed(0))


def train(cfg, **overrides):
    return LanguageModelSAETrainingRunner(cfg, **overrides).run()


def watch_updates(trainer):
    """A list that gets, for each update, every weight's name with its dense gradient before it."""
    names, seen = {weight: name for name, weight in trainer.module.named_parameters()}, []

    def dense(weight, gradient):
        if isinstance(gradient, torch.Tensor):
            return gradient
        return torch.cat([block for _, block in gradient.blocks(weight)])

    @torch.no_grad()
    def record(_, args, kwargs):
        seen.append({names[w]: dense(w, gradient).double() for w, gradient in args[1].items()})

    trainer.optimizer.register_step_pre_hook(record)
    return seen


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
