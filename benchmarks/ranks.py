"""Each rank's peak memory and traffic in a real job, beside the dry run's estimate. Linux only.

Takes the flags of `train`, and starts itself under torchrun on the CPU, once for each size of job.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter

import torch.distributed as dist
from timing import resident_bytes

from sae_lens_transcoders.plugin import parse_training_flags
from sae_lens_transcoders.training.runner import TranscoderTrainingRunner

FLAGS = """--architecture topk_transcoder --model_name HuggingFaceTB/SmolLM2-135M-Instruct
--layers 2 3 --d_sae 65536 --k 32 --train_batch_size_tokens 1024 --training_tokens 8192
--log_to_wandb False --checkpoint_every_minutes 0"""


def count_traffic(sent):
    """What a rank sends under ring algorithms, given the size of the whole tensor."""

    def counting(collective, times):
        def call(first, *args, **kwargs):
            whole = sum(t.nbytes for t in first) if isinstance(first, list) else first.nbytes
            sent["bytes"] += times * whole * (1 - 1 / dist.get_world_size())
            return collective(first, *args, **kwargs)

        return call

    for name, times in {"all_gather": 1, "all_reduce": 2, "all_to_all_single": 1}.items():
        setattr(dist, name, counting(getattr(dist, name), times))


def one_rank(flags):
    sent, runner = Counter(), TranscoderTrainingRunner(parse_training_flags(flags))
    calibrate, export, figures = runner.calibrate, runner.export, {}

    def calibrate_then_count():
        calibrate()
        count_traffic(sent)

    def note_then_export(layer):
        figures.setdefault("training peak", resident_bytes("VmHWM"))
        return export(layer)

    runner.calibrate, runner.export = calibrate_then_count, note_then_export
    runner.run()
    trainers = runner.trainers.values()
    held = [
        t
        for trainer in trainers
        for w, state in trainer.optimizer.state.items()
        for t in (w, *state.values())
    ]
    figures |= {"peak": resident_bytes("VmHWM"), "weights and Adam": sum(t.nbytes for t in held)}
    figures["sent a step and layer"] = sent["bytes"] / runner.n_steps / len(trainers)
    print(json.dumps({"rank": runner.ranks.rank} | figures) + "\n", end="", flush=True)


def output_of(*words):
    return subprocess.run([sys.executable, *words], check=True, stdout=subprocess.PIPE).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sizes", nargs="+", default=["1", "2", "4"])
    args, flags = parser.parse_known_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        one_rank(flags)
        return
    flags = [*FLAGS.split(), *flags]
    for size in args.sizes:
        dry_run = ["-m", "sae_lens_transcoders", "train", "--dry_run", "--json", "--ranks", size]
        estimates = [need["bytes"] for need in json.loads(output_of(*dry_run, *flags))]
        with tempfile.TemporaryDirectory() as out:
            launch = ["-m", "torch.distributed.run", "--nproc-per-node", size, __file__]
            lines = output_of(*launch, *flags, "--output_path", out).splitlines()
        for figures in sorted(map(json.loads, lines), key=lambda one: one["rank"]):
            estimate = estimates[min(1, rank := figures.pop("rank"))]
            shown = ", ".join(f"{name} {value / 1e6:,.1f} MB" for name, value in figures.items())
            miss = estimate / figures["peak"] - 1
            print(
                f"rank {rank} of {size}: {shown}, estimate {estimate / 1e6:,.0f} MB ({miss:+.0%})"
            )


if __name__ == "__main__":
    main()
