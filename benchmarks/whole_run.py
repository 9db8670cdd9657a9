"""Tokens a second in a whole run on a real model, beside sparsify's trainer.

Each side is timed from loading the model to having saved its result. Ours also tokenises, shuffles
and calibrates in that time, while sparsify is handed its tokens ready. It runs with its default
optimizer and fused Adam, and each matrix library, in short trials, and the fastest counts. It gets
its best `micro_acc_steps`, and a model that is cut off after the last layer needed. Its own command
runs the whole model, which `--whole` times too.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import datasets
import sae_lens
import torch
from sparsify_side import LIBRARIES, fastest_settings, libraries_for
from timing import free_memory, hardware, with_range
from transformers import AutoConfig, AutoModel, AutoTokenizer

import sae_lens_transcoders as slt

CONTEXT = 128


def ours(args, layers, folder):
    cfg = sae_lens.LanguageModelSAERunnerConfig(
        sae=slt.TopKTrainingTranscoderConfig(d_sae=args.d_sae, k=args.k, layers=layers),
        model_name=args.model,
        dataset_path=str(args.text),
        training_tokens=args.tokens,
        train_batch_size_tokens=args.batch,
        context_size=CONTEXT,
        device=args.device,
        autocast=args.device != "cpu",
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        output_path=folder,
    )
    return lambda: sae_lens.LanguageModelSAETrainingRunner(cfg).run()


def sparsify(args, layers, folder, optimizer, library, is_cut=True):
    config = AutoConfig.from_pretrained(args.model)
    n_layers = max(layers) + 1 if is_cut else config.num_hidden_layers
    sizes = config.hidden_size, args.d_sae, args.k, args.batch
    micro_acc_steps = fastest_settings(*sizes, args.device)[1]
    from sparsify import SparseCoderConfig, TrainConfig, Trainer

    texts = datasets.Dataset.from_json(str(args.text))["text"]
    ids = [
        i for row in AutoTokenizer.from_pretrained(args.model)(list(texts)).input_ids for i in row
    ]
    rows = torch.tensor(ids[: args.tokens]).view(-1, CONTEXT)
    tokens = datasets.Dataset.from_dict({"input_ids": rows}).with_format("torch")
    cfg = TrainConfig(
        SparseCoderConfig(num_latents=args.d_sae, k=args.k, transcode=True),
        batch_size=args.batch // CONTEXT,
        hookpoints=[f"layers.{layer}.mlp" for layer in layers],
        optimizer=optimizer,
        micro_acc_steps=micro_acc_steps,
        log_to_wandb=False,
        save_dir=folder,
    )

    def run():
        # As its command line does: the model without its unembedding.
        dtype = "float32" if args.device == "cpu" else "auto"
        model = AutoModel.from_pretrained(args.model, dtype=dtype, num_hidden_layers=n_layers)
        trainer = Trainer(cfg, tokens, model.to(args.device))
        for group in trainer.optimizers[0].param_groups if optimizer == "adam" else ():
            group["fused"] = True
        # Like ours, it saves just the weights.
        trainer.save = lambda: [c.save_to_disk(Path(folder, n)) for n, c in trainer.saes.items()]
        with LIBRARIES[library]():
            trainer.fit()
        torch.set_float32_matmul_precision("highest")  # `fit` lowers it for the whole process

    return run


def tokens_a_second(build, args, layers, *more):
    free_memory(args.device)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = build(args, layers, folder, *more)
        start = time.perf_counter()
        run()
        return args.tokens / (time.perf_counter() - start)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("text", type=Path, help='JSON lines of {"text"}')
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--layers", type=int, nargs="+", default=[15])
    for name, default in {"d_sae": 9216, "k": 32, "batch": 1024, "tokens": 65_536}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--whole", action="store_true")
    args = flags.parse_args()

    print(f"{hardware(args.device)}, layers {args.layers}")
    trial = argparse.Namespace(**vars(args) | {"tokens": 6 * args.batch})
    tokens_a_second(ours, trial, args.layers)  # so that neither side pays for first use
    best = max(
        itertools.product(("signum", "adam"), libraries_for(args.device)),
        key=lambda settings: tokens_a_second(sparsify, trial, args.layers, *settings),
    )
    rounds = []
    for _ in range(args.rounds):
        mine = tokens_a_second(ours, args, args.layers)
        theirs = tokens_a_second(sparsify, args, args.layers, *best)
        rounds.append((mine, theirs, mine / theirs))
    mine, theirs, ratio = map(with_range, zip(*rounds, strict=True))
    print(f"Tokens a second: ours {mine}, sparsify with {best} {theirs}; {ratio} x")
    if args.whole:
        whole = tokens_a_second(sparsify, args, args.layers, *best, False)
        print(f"sparsify on the whole model, once: {whole:.4g}")


if __name__ == "__main__":
    main()
