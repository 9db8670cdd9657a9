"""Per-layer, skip, cross-layer and tied transcoders on all of GPT-2's layers, side by side.

All have as many features and the same L0, and take their steps on the same batches. The error is
the mean over layers of the fraction of variance unexplained. Graphs are of held-out sentences.
"""

import argparse
import json
import statistics
from pathlib import Path

import sae_lens
from tqdm import trange
from transformers import AutoTokenizer

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.precision import use_fast_products
from sae_lens_transcoders.training.step import train_step

MODEL, LAYERS, PROMPT_TOKENS = "openai-community/gpt2", list(range(12)), 16


def configs(args):
    top_k, shared = slt.TopKTrainingTranscoderConfig, {"d_sae": args.d_sae, "layers": LAYERS}
    shared["calibration_tokens"] = 4096
    return {
        "per-layer": top_k(k=args.k, **shared),
        "skip": top_k(k=args.k, skip_connection=True, **shared),
        "cross-layer": top_k(k=args.k, cross_layer=True, **shared),
        "tied": top_k(k=args.k, cross_layer=True, tied_decoders=True, **shared),
        "cross-layer JumpReLU": slt.JumpReLUTrainingTranscoderConfig(
            target_l0=args.k, cross_layer=True, **shared
        ),
    }


def train(model, args):
    runners = {}
    for name, sae in configs(args).items():
        cfg = sae_lens.LanguageModelSAERunnerConfig(
            sae=sae,
            model_name=MODEL,
            dataset_path=str(args.data / "prose-train.jsonl"),
            training_tokens=args.tokens,
            train_batch_size_tokens=512,
            n_sequences_in_buffer=128,
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
            output_path=None,
            checkpoint_path=None,
        )
        runners[name] = slt.TranscoderTrainingRunner(cfg, override_model=model)
        runners[name].calibrate()
    for _ in trange(runners["cross-layer"].plan.n_steps, desc="Training", mininterval=30):
        ((_, xs, ys),) = runners["cross-layer"].store.next_batch()
        for runner in runners.values():
            for layers in runner.plan.groups:
                train_step(*([own[n] for n in layers] for own in (runner.trainers, xs, ys)))
    for name, runner in runners.items():
        slt.convert([runner.export(layer) for layer in LAYERS], args.out / name, "sae_lens")


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of prose-{train,heldout}.jsonl")
    flags.add_argument("--out", type=Path, default=Path("gpt2-cross-layer"), help="reused if there")
    for name, default in {"d_sae": 1024, "k": 8, "tokens": 196_608, "graphs": 10}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    args = flags.parse_args()
    model = use_fast_products(slt.load_model(MODEL, "cpu", model_class_name="AutoModelForCausalLM"))
    if not args.out.exists():
        train(model, args)
    held_out, tokenizer = args.data / "prose-heldout.jsonl", AutoTokenizer.from_pretrained(MODEL)
    texts = [json.loads(line)["text"] for line in held_out.read_text().splitlines()]
    prompts = [
        [tokenizer.bos_token_id, *tokenizer(text[:500])["input_ids"]][:PROMPT_TOKENS]
        for text in texts[:: len(texts) // args.graphs]
    ]
    for name in configs(args):
        transcoders = slt.load_transcoders(args.out / name)
        options = {"max_tokens": 4096, "losses": "together", "graph_prompts": prompts}
        result = slt.evaluate(model, transcoders, held_out, **options)
        figures = {
            "weights": sum(w.numel() for layer in transcoders for w in layer.parameters()),
            "error": statistics.fmean(1 - own.variance_explained for own in result.values()),
            "l0": sum(own.l0 for own in result.values()),
            "silent": statistics.fmean(own.silent_features / args.d_sae for own in result.values()),
        }
        print(json.dumps({"run": name, **figures, **result.together.to_dict()}), flush=True)


if __name__ == "__main__":
    main()
