"""Peak memory in loading a file of the Mistral size, with optimizer state. Linux only.

Counts anonymous memory, which leaves out the mapped pages of the file.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from timing import anonymous_peak

import sae_lens_transcoders as slt


def write_file(path, d, d_sae):
    shapes = {"W_enc": (d_sae, d), "b_enc": (d_sae,), "W_dec": (d_sae, d), "b_dec": (d,)}
    weights = {n: torch.full(s, 0.01, dtype=torch.bfloat16) for n, s in shapes.items()}
    # Never written to, so that the FP32 moments take room in the file alone.
    state = {n: {m: torch.empty(s) for m in ("exp_avg", "exp_avg_sq")} for n, s in shapes.items()}
    args = argparse.Namespace(topk=150)
    torch.save({"transcoder": weights, "optimizer": {"state": state}, "args": args}, path)


def measure(path, dtype):
    start = time.perf_counter()
    with anonymous_peak() as peak:
        transcoder = slt.load_transcoder(path, dtype=dtype, mmap=True)
    taken = time.perf_counter() - start
    size = sum(weight.nbytes for weight in transcoder.parameters())
    print(f"{dtype}: weights {size / 1e9:.2f} GB, peak {peak[0] / size:.3f} x that, {taken:.2f} s")


def main():
    slt.load_transcoder  # noqa: B018 - the imports are not part of the measurement
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transcoder_layer22.pt")
        write_file(path, 5120, 204_800)
        print(f"file: {path.stat().st_size / 1e9:.1f} GB")
        for dtype in ("float32", "bfloat16"):
            measure(path, dtype)


if __name__ == "__main__":
    main()
