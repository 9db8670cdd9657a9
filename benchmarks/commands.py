"""Time what runs no model, small and large, through Python and through the command line."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from timing import anonymous_peak, hardware

import sae_lens_transcoders as slt
from sae_lens_transcoders.data.contexts import ContextStream, Layout
from sae_lens_transcoders.data.rows import Source
from sae_lens_transcoders.models.loading import load_tokenizer, usable_device

_numbers = itertools.count()


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def command(*words):
    line = [sys.executable, "-m", "sae_lens_transcoders", *map(str, words)]
    return timed(lambda: subprocess.run(line, check=True, capture_output=True))


def write_transcoder(folder, d, d_sae, layer, k):
    shapes = {"W_enc": (d_sae, d), "b_enc": (d_sae,), "W_dec": (d_sae, d), "b_dec": (d,)}
    weights = {name: torch.empty(shape).uniform_(-0.01, 0.01) for name, shape in shapes.items()}
    torch.save({"model": weights, "args": {"topk": k}, "layer": layer}, path := fresh(folder))
    return path


def fresh(folder):
    return Path(folder, str(next(_numbers)))


def converting(folder):
    for d, d_sae in [(576, 9216), (2560, 102_400)]:
        source = write_transcoder(folder, d, d_sae, 0, 32)
        print(f"inspect {d} x {d_sae}: command {command('inspect', source):.2f} s")
        for to in ("sae_lens", "sparsify", "release"):
            with tempfile.TemporaryDirectory() as out, anonymous_peak() as peak:
                python = timed(lambda: slt.convert(source, fresh(out), to))  # noqa: B023
                line = command("convert", source, fresh(out), "--to", to)
            print(
                f"convert {d} x {d_sae} to {to}: Python {python:.2f} s, command {line:.2f} s, "
                f"peak {peak[0] / (8 * d * d_sae):.2f} x the weights"
            )
        data = source.read_bytes()
        print(f"  writing as many bytes: {timed(lambda: write_out(fresh(folder), data)):.2f} s")  # noqa: B023


def write_out(path, data):
    with path.open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    path.unlink()


def reading(args):
    tokenizer = load_tokenizer(args.tokenizer)
    layout = Layout(tokenizer, 128, 8192, True, tokenizer.bos_token_id)
    for name in ("prose-train", "tools-train"):
        source, counts = Source(args.data / f"{name}.jsonl"), []
        contexts = ContextStream(source, layout)
        taken = timed(lambda: counts.extend(layout.counted(c, Counter()).sum() for c in contexts))  # noqa: B023
        print(f"reading and tokenising {name}: {int(sum(counts)) / taken:,.0f} tokens a second")
        for rows in ([], ["--rows", 2]):
            taken = command(
                "preview", args.data / f"{name}.jsonl", "--model", args.tokenizer, "--json", *rows
            )
            print(f"  preview {rows}: command {taken:.2f} s")


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of {prose,tools}-{train,heldout}.jsonl")
    flags.add_argument(
        "--tokenizer",
        default="ibm-granite/granite-4.0-350m",
        help="for reading; its template needs tools",
    )
    flags.add_argument("--only", choices=["convert", "read"])
    args = flags.parse_args()
    print(hardware(usable_device(None)))
    for words in (["--help"], ["list"], ["eval", "--help"], ["train", "--help"]):
        print(f"{' '.join(words)}: {command(*words):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "convert": partial(converting, folder),
            "read": partial(reading, args),
        }
        for name in [args.only] if args.only else parts:
            parts[name]()


if __name__ == "__main__":
    main()
