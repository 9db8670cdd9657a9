"""Time one training step of ours, sparsify's and SAELens's, on the same random batches.

All hold float32 weights and Adam state. On a GPU their dense products are bf16, as sparsify's
always are there. The peers get fused Adam, their fastest optimizer.
"""

import argparse
import itertools
import json

import sae_lens
import torch
from sae_lens.config import SAETrainerConfig
from timing import choose_sparsify_decoder, free_memory, hardware, peak_gb, seconds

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
    trainer = calibrated_trainer(cfg, args)
    return lambda x, y: train_step([trainer], [x], [y])


def calibrated_trainer(cfg, args, n_later=0):
    autocast = args.device != "cpu"
    module = TrainingTranscoder(cfg, True, args.device, n_later=n_later, autocast=autocast)
    calibration = Calibration(module, cfg.calibration_tokens, seed=0, start=None)
    while not calibration.has_enough:
        calibration.add(*batch(args))
    calibration.finish(*batch(args))
    run = sae_lens.LanguageModelSAERunnerConfig(
        sae=cfg,
        training_tokens=10**9,
        train_batch_size_tokens=args.tokens,
        lr=1e-6,  # so that ReLU stays at the L0 being timed
    )
    return Trainer(module, RunSettings.from_sae_lens(run))


def sparsify(args):
    choose_sparsify_decoder(args.device)
    from sparsify import SparseCoder, SparseCoderConfig

    cfg = SparseCoderConfig(num_latents=args.d_sae, k=args.k, transcode=True)
    coder = SparseCoder(args.d_model, cfg, args.device)
    coder.W_dec.data.normal_(std=0.01)
    optimizer = torch.optim.Adam(coder.parameters(), lr=1e-6, fused=True)

    def step(x, y):
        coder(x, y).fvu.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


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
    """The one dense product that no exact step can do without."""
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    W = torch.randn(args.d_sae, args.d_model, device=args.device, dtype=dtype)
    chunk = tokens_per_chunk(args.d_sae, W.device)

    def product(x, y):
        for part in x.to(dtype).split(chunk):
            linear(part, W)

    return product


def measure(build, args):
    free_memory(args.device)
    before = peak_gb(args.device)
    step, batches = build(args), itertools.cycle([batch(args) for _ in range(3)])
    free_memory(args.device)
    taken = seconds(lambda: step(*next(batches)), args.device, args.repeats)
    return taken, peak_gb(args.device) - before


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    for name, default in {"d_model": 768, "d_sae": 24_576, "k": 64, "tokens": 4096}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--relu", action="store_true", help="ReLU at an L0 of k; sparsify has none")
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--repeats", type=int, default=5)
    flags.add_argument("--no_onednn", action="store_true", help="use MKL, as the peers do")
    flags.add_argument("--json", action="store_true")
    args = flags.parse_args()

    torch.backends.mkldnn.enabled = not args.no_onednn
    builders = {"ours": ours, "sparsify": sparsify, "sae_lens": stock, "encoder": encoder_product}
    if args.relu:
        del builders["sparsify"]
    times, peaks = {}, {}
    for name, build in builders.items():
        times[name], peaks[name] = measure(build, args)
        peak = f", peak {peaks[name]:.2f} GB"
        print(f"{name:9} {times[name]:.4f} s, {times[name] / times['ours']:.2f} x ours{peak}")
    state = 24 * args.d_sae * args.d_model / 1e9
    print(f"ours beyond weights and Adam's state: {peaks['ours'] - state:.2f} GB")
    if args.json:
        print(json.dumps({"seconds": times, "peak_gb": peaks, "hardware": hardware(args.device)}))


if __name__ == "__main__":
    main()
