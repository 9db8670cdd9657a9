"""Time a cross-layer TopK step beside Llamascopium's, on the same shapes and matrix library.

Llamascopium needs an environment of its own, whose Python is in LLAMASCOPIUM_PYTHON. Each side
runs in a fresh process. The peer gets fused Adam, no decoder norms and no gradient clipping, and is
timed with each of its decoders.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys

import torch
from timing import free_memory, hardware, peak_gb, seconds


def batch(args):
    xs = torch.randn(args.layers, args.tokens, args.d_model, device=args.device)
    return xs, xs.roll(1, 2).tanh()


def ours(args):
    from train_step import idle_trainer

    import sae_lens_transcoders as slt
    from sae_lens_transcoders.training.calibration import link_layers
    from sae_lens_transcoders.training.step import train_step

    sizes = {"d_in": args.d_model, "d_sae": args.d_sae, "k": args.k, "calibration_tokens": 2}
    cfg = slt.TopKTrainingTranscoderConfig(tied_decoders=args.side == "tied", **sizes)
    trainers = [idle_trainer(cfg, args, n_later) for n_later in reversed(range(args.layers))]
    link_layers([trainer.module for trainer in trainers], [None] * args.layers)
    return lambda xs, ys: train_step(trainers, xs, ys)


def llamascopium(args):
    from llamascopium.models.clt import CLTConfig, CrossLayerTranscoder

    names = [[f"{side}{layer}" for layer in range(args.layers)] for side in "xy"]
    cfg = CLTConfig(
        d_model=args.d_model,
        expansion_factor=(args.d_sae + 0.5) / args.d_model,
        act_fn="topk",
        top_k=args.k,
        hook_points_in=names[0],
        hook_points_out=names[1],
        sparsity_include_decoder_norm=False,
        decode_with_csr=args.side == "sparse",
        device=args.device,
        dtype=torch.float32,
    )
    clt = CrossLayerTranscoder(cfg)
    clt.init_parameters()
    optimizer = torch.optim.Adam(clt.parameters(), lr=1e-6, fused=True)

    def step(xs, ys):
        with torch.autocast("cuda", torch.bfloat16, enabled=args.device != "cpu"):
            tensors = dict(zip(names[0] + names[1], [*xs, *ys], strict=True))
            loss = clt.compute_loss(tensors | {"tokens": xs[0, :, 0]})["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


SIDES = {"ours": ours, "tied": ours, "sparse": llamascopium, "dense": llamascopium}


def child(args):
    torch.backends.mkldnn.enabled = False  # so that both take all products from MKL
    free_memory(args.device)
    before = peak_gb(args.device)
    step, batches = SIDES[args.side](args), itertools.cycle([batch(args) for _ in range(2)])
    free_memory(args.device)
    taken = seconds(lambda: step(*next(batches)), args.device, args.repeats, warm_ups=2)
    print(json.dumps([taken, peak_gb(args.device) - before]))


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    sizes = {"layers": 12, "d_model": 768, "d_sae": 2048, "k": 8, "tokens": 1024, "repeats": 5}
    for name, default in sizes.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    flags.add_argument("--side", help=argparse.SUPPRESS)
    if (args := flags.parse_args()).side:
        return child(args)
    print(hardware(args.device))
    times = []
    for side in args.sides:
        python = sys.executable if SIDES[side] is ours else os.environ["LLAMASCOPIUM_PYTHON"]
        line = [python, *sys.argv, "--side", side]
        printed = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
        taken, memory = json.loads(printed.splitlines()[-1])
        times.append(taken)
        name = side if SIDES[side] is ours else f"Llamascopium, {side}"
        print(f"{name:21} {taken:.4f} s, {taken / times[0]:.2f} x, {memory:.2f} GB", flush=True)
    return None


if __name__ == "__main__":
    main()
