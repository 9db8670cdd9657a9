"""Variance explained at the end of short and long runs: ours, and sparsify with a tuned Adam.

The model runs once. Every run then draws the same batches from that pool of activations, going
over it again if need be. sparsify's rate is doubled or halved until neither does better.
"""

import argparse
import functools
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import sae_lens
import torch
from sparsify_side import Sparsify
from train_step import calibrated_trainer

import sae_lens_transcoders as slt
from sae_lens_transcoders.training.export import export
from sae_lens_transcoders.training.step import train_step

DEFAULT_RATE = sae_lens.LanguageModelSAERunnerConfig.lr
HELD_OUT_TOKENS = 32_768
POOLS = "pools.pt"


def activations(args, file, n_tokens, **transcoder_settings):
    """x and y as training gets them."""
    cfg = sae_lens.LanguageModelSAERunnerConfig(
        sae=slt.TopKTrainingTranscoderConfig(d_sae=args.d_sae, k=args.k, **transcoder_settings),
        model_name=args.model,
        hook_name=f"blocks.{args.layer}.mlp",
        dataset_path=str(args.data / file),
        model_from_pretrained_kwargs={"dtype": "float32" if args.device == "cpu" else "bfloat16"},
        device=args.device,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        output_path=None,
        checkpoint_path=None,
    )
    store = sae_lens.LanguageModelSAETrainingRunner(cfg).store
    n_batches = n_tokens // cfg.train_batch_size_tokens
    batches = [(*one.xs, *one.ys) for _ in range(n_batches) for one in store.next_batch()]
    return [torch.cat(side) for side in zip(*batches, strict=True)]


def save_pools(args, path):
    held_out = functools.partial(activations, args, "prose-heldout.jsonl", HELD_OUT_TOKENS)
    pools = {"BOS": held_out(no_bos_fraction=0), "no BOS": held_out(no_bos_fraction=1)}
    torch.save(pools | {"train": activations(args, "prose-train.jsonl", args.pool)}, path)


@functools.cache
def load_pools(path, device):
    torch.set_num_threads(1)
    return torch.load(path, device, mmap=True)


def batches(x, y, size, seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        for rows in torch.randperm(len(x), generator=generator).to(x.device).split(size)[:-1]:
            yield x[rows], y[rows]


def ours(args, stream, d_model, n_steps, rate, seed):
    cfg = slt.TopKTrainingTranscoderConfig(
        d_in=d_model, d_sae=args.d_sae, k=args.k, revive_dead_features=True
    )
    trainer = calibrated_trainer(cfg, stream(), args.device, args.batch, n_steps, rate, seed)
    for _, (x, y) in zip(range(n_steps), stream(), strict=False):
        train_step([trainer], [x], [y])
    return export(trainer.module, {})


def sparsify(args, stream, d_model, n_steps, rate, seed):
    peer = Sparsify(d_model, args.d_sae, args.k, n_steps, rate, args.device, seed)
    for _, batch in zip(range(n_steps), stream(), strict=False):
        peer.step(*batch)
    return peer.transcoder({})


@torch.no_grad()
def scores(transcoder, pools):
    """By SAELens's own dense methods."""
    found = {}
    for name in ("no BOS", "BOS"):
        x, y = (side.float() for side in pools[name])
        code = transcoder.to(x.device).encode(x)
        found[name] = 1 - float((transcoder.decode(code) - y).square().mean() / y.var(0).mean())
    return found | {"silent": 1 - float(code.any(0).float().mean())}


def run(args, folder, side, n_steps, rate, seed):
    if not (file := folder / f"{side.__name__}-{n_steps}-{rate}-{seed}.json").exists():
        pools = load_pools(folder / POOLS, args.device)
        stream = functools.partial(batches, *pools["train"], args.batch, seed)
        trained = side(args, stream, pools["train"][0].shape[1], n_steps, rate, seed)
        file.write_text(json.dumps(scores(trained, pools)))
    print(file.stem, file.read_text(), flush=True)
    return json.loads(file.read_text())


def compare(start, n_steps, n_seeds):
    """One row of the table. `start` begins a run, or gives the one that it began before."""

    def best_rate(side, rate):
        runs = {near: start(side, n_steps, near, 0) for near in (rate, rate / 2, rate * 2)}
        best = max(runs, key=lambda near: runs[near].result()["BOS"])
        return rate if best == rate else best_rate(side, best)

    def repeated(side, steps, rate):
        return [start(side, steps, rate, seed) for seed in range(n_seeds)]

    row = {"ours": repeated(ours, n_steps, DEFAULT_RATE)}
    row |= {f"{f} x rate": [start(ours, n_steps, f * DEFAULT_RATE, 0)] for f in (0.25, 0.5, 2, 4)}
    row["half the tokens"] = [start(ours, n_steps // 2, DEFAULT_RATE, 0)]
    rate = best_rate(sparsify, 0.006 / 2 ** round((n_steps / 5000) ** 0.5))
    row[f"sparsify at {rate}"] = repeated(sparsify, n_steps, rate)
    return {name: summary([one.result() for one in runs]) for name, runs in row.items()}


def summary(runs):
    columns = {name: [one[name] for one in runs] for name in runs[0]}
    return ", ".join(
        f"{name} {statistics.mean(values):.4f} ± {(max(values) - min(values)) / 2:.4f}"
        for name, values in columns.items()
    )


def parser():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of prose-{train,heldout}.jsonl")
    flags.add_argument("--model", default="openai-community/gpt2")
    sizes = {"layer": 1, "d_sae": 1024, "k": 16, "batch": 128, "pool": 655_360}
    for name, default in (sizes | {"seeds": 2, "workers": 2}).items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--steps", type=int, nargs="+", default=[20_000, 5000, 500])
    flags.add_argument("--keep", type=Path, help="a folder from which to go on after a stop")
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return flags


def main():
    args, context = parser().parse_args(), multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.workers, context) as workers,
        ThreadPoolExecutor(len(args.steps)) as rows,
    ):
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        sizes = (args.model, args.layer, args.d_sae, args.k, args.batch, args.pool, args.device)
        (folder := folder / "-".join(map(str, sizes)).replace("/", "-")).mkdir(exist_ok=True)
        if not (folder / POOLS).exists():
            save_pools(args, folder / POOLS)
        start = functools.cache(functools.partial(workers.submit, run, args, folder))
        table = list(rows.map(lambda n_steps: compare(start, n_steps, args.seeds), args.steps))
    for n_steps, row in zip(args.steps, table, strict=True):
        print(f"{n_steps:,} steps", *(f"  {name}: {cell}" for name, cell in row.items()), sep="\n")


if __name__ == "__main__":
    main()
