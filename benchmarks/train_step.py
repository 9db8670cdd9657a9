"""Time one training step of ours, sparsify's and SAELens's, on the same random batches.

All hold float32 weights and Adam state. On a GPU their dense products are bf16, as sparsify's
always are there. The peers get fused Adam, their fastest optimizer, and sparsify its fastest matrix
library and number of micro-batches. Each round times all sides in turn.
"""

import argparse
import itertools
import json
from statistics import mean

import sae_lens
import torch
from sae_lens.config import SAETrainerConfig
from sparsify_side import fastest_settings, stepper
from timing import free_memory, hardware, peak_gb, seconds, with_range

import sae_lens_transcoders as slt
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.ops.select import tokens_per_chunk
from sae_lens_transcoders.training.calibration import Calibration
from sae_lens_transcoders.training.module import TrainingTranscoder
from sae_lens_transcoders.training.settings import RunSettings
from sae_lens_transcoders.training.step import train_step
from sae_lens_transcoders.training.trainer import Trainer


def trainer_config(args):
    return SAETrainerConfig(
        10**9, args.tokens, lr_end=3e-5, device=args.device, autocast=args.device != "cpu"
    )


def batch(args):
    x = torch.randn(args.tokens, args.d_model, device=args.device)
    return x, x.roll(1, 1).tanh()


def ours(args):
    sizes = {"d_in": args.d_model, "d_sae": args.d_sae, "revive_dead_features": True}
    if args.relu:
        cfg = slt.ReLUTrainingTranscoderConfig(target_l0=args.k, **sizes)
    else:
        cfg = slt.TopKTrainingTranscoderConfig(k=args.k, **sizes)
    trainer = idle_trainer(cfg, args)
    return lambda x, y: train_step([trainer], [x], [y])


def idle_trainer(cfg, args, n_later=0):
    """Its rate is so low that ReLU stays at the L0 being timed."""
    batches = (batch(args) for _ in itertools.count())
    return calibrated_trainer(cfg, batches, args.device, args.tokens, 10**5, 1e-6, 0, n_later)


def calibrated_trainer(cfg, batches, device, batch_size, n_steps, rate, seed, n_later=0):
    whiten, autocast = cfg.init == "data", device != "cpu"
    module = TrainingTranscoder(cfg, whiten, device, n_later=n_later, autocast=autocast)
    calibration = Calibration(module, cfg.calibration_tokens, seed, start=None)
    while not calibration.has_enough:
        calibration.add(*next(batches))
    calibration.finish(*next(batches))
    run = sae_lens.LanguageModelSAERunnerConfig(
        sae=cfg, training_tokens=n_steps * batch_size, train_batch_size_tokens=batch_size, lr=rate
    )
    trainer = Trainer(module, RunSettings.from_sae_lens(run))
    trainer.constrain()
    return trainer


def sparsify(args):
    sizes = args.d_model, args.d_sae, args.k
    settings = fastest_settings(*sizes, args.tokens, args.device)
    step = stepper(*sizes, args.device)
    return lambda x, y: step(x, y, *settings)


def stock(args):
    """SAELens trains no transcoder, so this is its autoencoder of the same size."""
    sizes = {"d_in": args.d_model, "d_sae": args.d_sae, "device": args.device}
    if args.relu:
        sae = sae_lens.StandardTrainingSAE(sae_lens.StandardTrainingSAEConfig(**sizes))
    else:
        cfg = sae_lens.TopKTrainingSAEConfig(k=args.k, rescale_acts_by_decoder_norm=False, **sizes)
        sae = sae_lens.TopKTrainingSAE(cfg)
    trainer = sae_lens.SAETrainer(trainer_config(args), sae, iter(()))
    trainer.optimizer.param_groups[0]["fused"] = True
    return lambda x, y: trainer.step(x)


def encoder_product(args):
    """The one dense product that a step without screening must take."""
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    W = torch.randn(args.d_sae, args.d_model, device=args.device, dtype=dtype)
    chunk = tokens_per_chunk(args.d_sae, W.device)

    def product(x, y):
        for part in x.to(dtype).split(chunk):
            linear(part, W)

    return product


SIDES = {"ours": ours, "sparsify": sparsify, "sae_lens": stock, "encoder": encoder_product}


def measure(build, args):
    free_memory(args.device)
    before = peak_gb(args.device)
    step, batches = build(args), itertools.cycle([batch(args) for _ in range(3)])
    free_memory(args.device)
    taken = seconds(lambda: step(*next(batches)), args.device, args.repeats, average=mean)
    return taken, peak_gb(args.device) - before


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    for name, default in {"d_model": 768, "d_sae": 24_576, "k": 64, "tokens": 4096}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--relu", action="store_true", help="ReLU at an L0 of k; sparsify has none")
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--repeats", type=int, default=8, help="steps; every eighth rescales")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    flags.add_argument("--json", action="store_true")
    args = flags.parse_args()

    print(hardware(args.device))
    sides = [name for name in args.sides if not (args.relu and name == "sparsify")]
    if "sparsify" in sides:  # before any peak is measured
        fastest_settings(args.d_model, args.d_sae, args.k, args.tokens, args.device)
    times, peaks = {name: [] for name in sides}, {}
    for _, name in itertools.product(range(args.rounds), sides):
        taken, peaks[name] = measure(SIDES[name], args)
        times[name].append(taken)
    for name in sides:
        ratios = [one / first for one, first in zip(times[name], times[sides[0]], strict=True)]
        ratio = f"{with_range(ratios)} x {sides[0]}"
        print(f"{name:9} {with_range(times[name])} s, {ratio}, peak {peaks[name]:.2f} GB")
    if args.json:
        print(json.dumps({"seconds": times, "peak_gb": peaks, "hardware": hardware(args.device)}))


if __name__ == "__main__":
    main()
