"""Held-out variance explained with our defaults, beside sparsify on the very same batches.

sparsify's trainer neither shuffles activations nor leaves out attention sinks, which would count
against it. So its coder is fed from our store, and started and stepped as its trainer does.
"""

import argparse
import json
from pathlib import Path

import sae_lens
import torch
from timing import choose_sparsify_decoder

import sae_lens_transcoders as slt
from sae_lens_transcoders.formats.metadata import config_dict
from sae_lens_transcoders.formats.stored import assemble

BATCH = 1024


class Sparsify:
    """With its default optimizer, or given a rate, with Adam and a linear decay."""

    def __init__(self, args, d_model, adam_rate):
        choose_sparsify_decoder("cpu")
        from schedulefree import ScheduleFreeWrapper
        from sparsify import SparseCoder, SparseCoderConfig
        from sparsify.sign_sgd import SignSGD

        torch.manual_seed(0)
        cfg = SparseCoderConfig(num_latents=args.d_sae, k=args.k, transcode=True)
        self.coder, self.adam_rate = SparseCoder(d_model, cfg), adam_rate
        self.done, self.total = 0, args.tokens // BATCH
        if adam_rate:
            self.optimizer = torch.optim.Adam(self.coder.parameters(), fused=True)
        else:
            signum = SignSGD(self.coder.parameters(), lr=5e-3 / (args.d_sae / 2**14) ** 0.5)
            self.optimizer = ScheduleFreeWrapper(signum, momentum=0.95)
            self.optimizer.train()

    def step(self, x, y):
        coder = self.coder
        if not self.done:
            coder.encoder.bias.data, coder.b_dec.data = -coder.encoder(x).mean(0).data, y.mean(0)
        if self.adam_rate:
            share = min((self.done + 1) / 20, 1 - self.done / self.total)
            self.optimizer.param_groups[0]["lr"] = self.adam_rate * share
        coder(x, y).fvu.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1

    def transcoder(self, metadata):
        if not self.adam_rate:
            self.optimizer.eval()
        coder = self.coder
        weights = {"W_enc": coder.encoder.weight.T, "b_enc": coder.encoder.bias}
        weights |= {"W_dec": coder.W_dec, "b_dec": coder.b_dec}
        sizes = coder.d_in, coder.num_latents
        config = config_dict(
            "topk_transcoder", *sizes, k=coder.cfg.k, device="cpu", metadata=metadata
        )
        return assemble(config, weights)


def our_runner(args, n_tokens):
    cfg = sae_lens.LanguageModelSAERunnerConfig(
        sae=slt.TopKTrainingTranscoderConfig(d_sae=args.d_sae, k=args.k),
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


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of prose-{train,heldout}.jsonl")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"layer": 8, "d_sae": 9216, "k": 32, "tokens": 524_288}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--adam_rates", type=float, nargs="*", default=[1.5e-2])
    args = flags.parse_args()

    def score(name, n_tokens, transcoder):
        file = args.data / "prose-heldout.jsonl"
        result = slt.evaluate(runner.model, transcoder, file, max_tokens=16_384, losses=False)
        figures = {"VE": result.variance_explained, "silent": result.silent_features / args.d_sae}
        print(json.dumps({"run": name, "tokens": n_tokens, **figures}), flush=True)

    runner = our_runner(args, args.tokens // 4)
    score("ours", args.tokens // 4, runner.run())
    runner = our_runner(args, args.tokens)
    trainer = runner.trainers[args.layer]
    peers = {r: Sparsify(args, trainer.module.cfg.d_in, r) for r in (None, *args.adam_rates)}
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
