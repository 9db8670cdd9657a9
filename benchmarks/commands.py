"""Time each other feature, small and large, through Python and through the command line."""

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
from sae_lens_transcoders.models.loading import load_to_measure, load_tokenizer, usable_device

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


def measuring(args, folder):
    model = load_to_measure(args.model, None, None, None, "AutoModelForCausalLM", exact=False)
    path = write_transcoder(folder, model.config.hidden_size, 9216, args.layer, 32)
    transcoder, data = slt.load_transcoder(path, model.device), args.data / "prose-heldout.jsonl"
    for n in (1024, 16_384):
        flags = [path, "--model", args.model, "--data", data, "--max_tokens", n]
        evaluate = partial(slt.evaluate, model, transcoder, data, max_tokens=n)
        profile = partial(slt.profile_features, model, transcoder, range(20), data, max_tokens=n)
        features = ["features", *flags, "--features", *range(20), "--out", fresh(folder)]
        for name, python, words in [
            ("eval", evaluate, ["eval", *flags]),
            ("eval --no_losses", partial(evaluate, losses=False), ["eval", *flags, "--no_losses"]),
            ("features", profile, features),
        ]:
            print(
                f"{name}, {n} tokens: Python {timed(python):.2f} s, command {command(*words):.2f} s"
            )


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of {prose,tools}-{train,heldout}.jsonl")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument(
        "--tokenizer",
        default="ibm-granite/granite-4.0-350m",
        help="for reading; its template needs tools",
    )
    flags.add_argument("--layer", type=int, default=15)
    flags.add_argument("--only", choices=["convert", "read", "measure"])
    args = flags.parse_args()
    print(hardware(usable_device(None)))
    for words in (["--help"], ["list"], ["eval", "--help"], ["train", "--help"]):
        print(f"{' '.join(words)}: {command(*words):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "convert": partial(converting, folder),
            "read": partial(reading, args),
            "measure": partial(measuring, args, folder),
        }
        for name in [args.only] if args.only else parts:
            parts[name]()


if __name__ == "__main__":
    main()
