"""Peak memory of each analysis on one long conversation, beyond the model's own pass.

The model has random weights and a large vocabulary. Its own pass computes one token's logits.
Each job runs in a fresh process, and the peak is that process's resident memory.
"""

import argparse
import resource
import subprocess
import sys
import time

import sae_lens
import torch
from timing import hardware
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import sae_lens_transcoders as slt

JOBS = (
    "model",
    "splice",
    "read_features",
    "evaluate",
    "profile_features",
    "explain",
    "trace_circuit",
)


def build(args):
    torch.manual_seed(0)
    sizes = {"hidden_size": args.d_model, "intermediate_size": 4 * args.d_model}
    sizes |= {"num_hidden_layers": args.layers, "num_attention_heads": args.d_model // 64}
    config = LlamaConfig(
        vocab_size=args.vocabulary, max_position_embeddings=2 * args.tokens, **sizes
    )
    model = LlamaForCausalLM(config).eval()
    words = Tokenizer(models.WordLevel({str(i): i for i in range(args.vocabulary)}, "0"))
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    widths = {"d_in": args.d_model, "d_out": args.d_model, "d_sae": args.d_sae, "k": 64}
    config = {"architecture": "topk_transcoder", "apply_b_dec_to_input": False} | widths
    transcoders = [sae_lens.SAE.from_dict(config) for _ in range(2)]
    for layer, transcoder in enumerate(transcoders, 1):
        transcoder.cfg.metadata.hook_name = f"blocks.{layer}.mlp"
    return model, transcoders


def run(job, args):
    model, transcoders = build(args)
    tokens = torch.randint(10, args.vocabulary, (1, args.tokens))
    ids = tokens[0, 1:].tolist()
    conversation = [{"input_ids": tokens[0].tolist(), "messages": [{"role": "user"}]}]
    start = time.perf_counter()
    match job:
        case "model" | "splice":
            hooks = [h for one in transcoders for h in slt.splice(model, one) if job == "splice"]
            with torch.no_grad(), slt.hooked(model, hooks):
                model(tokens, logits_to_keep=1, use_cache=False)
        case "read_features":
            slt.read_features(model, transcoders[1], tokens)
        case "evaluate":
            slt.evaluate(model, transcoders[1], conversation)
        case "profile_features":
            slt.profile_features(model, transcoders[1], range(20), conversation)
        case "explain":  # whose prompts differ in their first token
            pairs = [slt.Pair(str(i), [1 + i, *ids], [5 + i, *ids], held_out=i > 0) for i in (0, 1)]
            pairs = [slt.Pair(p.id, [*p.clean[:-1], 3], p.corrupt, p.held_out) for p in pairs]
            slt.explain(model, pairs, 7, transcoders, layer=3, screen=False, n_examples=1)
        case "trace_circuit":
            slt.trace_circuit(
                model, transcoders, tokens, lambda logits: logits[0, -1, 7], n_nodes=5
            )
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"tokens": 16_000, "vocabulary": 150_000, "d_model": 512, "layers": 4, "d_sae": 16_384}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS[1:])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).child:
        return run(args.child, args)
    print(hardware("cpu"))
    own = None
    for job in ("model", *args.jobs):
        output = subprocess.check_output([sys.executable, *sys.argv, "--child", job], text=True)
        peak, seconds = map(float, output.split()[-2:])
        own = own or peak
        print(
            f"{job}: {peak / 1e9:.2f} GB, {(peak - own) / 1e9:+.2f} GB, {seconds:.0f} s", flush=True
        )
    return None


if __name__ == "__main__":
    main()
