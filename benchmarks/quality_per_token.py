"""Held-out variance explained with our defaults, beside sparsify on the very same batches.

sparsify's trainer neither shuffles activations nor leaves out attention sinks, which would count
against it. So its coder is fed from our store, and started and stepped as its trainer does.
"""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import sae_lens
import torch
from sparsify_side import Sparsify

import sae_lens_transcoders as slt

BATCH = 1024
HAS_8_BITS = "sae_lens_transcoders.ops.screening.has_8_bit_products"


def our_runner(args, n_tokens, **settings):
    cfg = sae_lens.LanguageModelSAERunnerConfig(
        sae=slt.TopKTrainingTranscoderConfig(d_sae=args.d_sae, k=args.k, **settings),
        model_name=args.model,
        hook_name=f"blocks.{args.layer}.mlp",
        dataset_path=str(args.data / "prose-train.jsonl"),
        training_tokens=n_tokens,
        train_batch_size_tokens=BATCH,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        output_path=None,
        checkpoint_path=None,
    )
    return sae_lens.LanguageModelSAETrainingRunner(cfg)


@torch.no_grad()
def print_screening(module, x):
    """The share of the true top k that training picks, with the trained weights."""
    operands = module.standardise(x), module.W_enc, module.b_enc
    picked = (rule := module.sparsity.activation()).largest(*operands, rule.k)[1]
    true = torch.nn.functional.linear(*(one.double() for one in operands)).topk(rule.k).indices
    found = (true[:, :, None] == picked[:, None]).any(2)
    print(f"Screening picks {int(found.sum()):,} of the {found.numel():,} true top k", flush=True)


def ablate(args):
    """Short runs without the 8-bit product, and with BOS before all text."""
    for name, is_screened, settings in [
        ("default", True, {}),
        ("not screened", False, {}),
        ("always BOS", True, {"no_bos_fraction": 0}),
    ]:
        runner = our_runner(args, args.tokens // 4, **settings)
        with nullcontext() if is_screened else patch(HAS_8_BITS, return_value=False):
            transcoder, figures = runner.run(), {}
        for has_bos in (True, False):
            transcoder.cfg.metadata.prepend_bos = has_bos
            result = held_out(args, runner.model, transcoder)
            figures["VE" if has_bos else "VE without BOS"] = result.variance_explained
        print(json.dumps({"run": name, **figures}), flush=True)
        if name == "default":
            x = next(runner.store.next_batch()).xs[0]
            print_screening(runner.trainers[args.layer].module, x)


def held_out(args, model, transcoder):
    file = args.data / "prose-heldout.jsonl"
    return slt.evaluate(model, transcoder, file, max_tokens=16_384, losses=False)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of prose-{train,heldout}.jsonl")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"layer": 8, "d_sae": 9216, "k": 32, "tokens": 524_288}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--adam_rates", type=float, nargs="*", default=[1.5e-2])
    flags.add_argument("--ablate", action="store_true", help=ablate.__doc__)
    if (args := flags.parse_args()).ablate:
        ablate(args)
        return

    def score(name, n_tokens, transcoder):
        result = held_out(args, runner.model, transcoder)
        figures = {"VE": result.variance_explained, "silent": result.silent_features / args.d_sae}
        print(json.dumps({"run": name, "tokens": n_tokens, **figures}), flush=True)

    runner = our_runner(args, args.tokens // 4)
    score("ours", args.tokens // 4, runner.run())
    runner = our_runner(args, args.tokens)
    trainer = runner.trainers[args.layer]
    sizes = trainer.module.cfg.d_in, args.d_sae, args.k, args.tokens // BATCH
    peers = {rate: Sparsify(*sizes, rate) for rate in (None, *args.adam_rates)}
    next_batch = runner.store.next_batch

    def shared_batch():
        for batch in next_batch():
            for peer in peers.values():
                peer.step(*batch.xs, *batch.ys)
            yield batch

    runner.store.next_batch = shared_batch
    score("ours", args.tokens, ours := runner.run())
    for rate, peer in peers.items():
        name = f"sparsify, Adam at {rate}" if rate else "sparsify, default"
        score(name, args.tokens, peer.transcoder(ours.cfg.metadata.to_dict()))


if __name__ == "__main__":
    main()
