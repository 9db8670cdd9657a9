"""Time splicing and editing at the release's size, beside the two ways to do it without us.

One is a hook written by hand for the one edit, with the stock class's weights. The other is
`run_with_saes` with an error term, and an edit at `hook_sae_acts_post`. The model is one thin block
of the release's width, whose own time is part of every figure. All results are checked to agree.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from inference import load_stock, sizes_parser, write_file
from timing import free_memory, hardware, seconds
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import sae_lens_transcoders as slt


def thin_model(folder, args):
    sizes = {"hidden_size": args.d_model, "intermediate_size": 16, "head_dim": 16}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, num_attention_heads=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(16)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(folder)
    return slt.load_model(folder, args.device, args.dtype)


X, Y = "blocks.0.mlp.hook_in", "blocks.0.mlp.hook_out"


def by_hand(change):
    """Hooks that add `change(x)` to y."""
    seen = []
    return [(X, lambda x, hook: seen.append(x)), (Y, lambda y, hook: y + change(seen.pop()))]


def cases(model, ours, stock, features, is_top_k):
    """Each is (our hooks, hooks by hand, the edit of the dense activations)."""

    def zero(acts, hook):
        acts[..., features] = 0

    def add(acts, hook):
        acts[..., features] += 4

    def ablation(x):
        if is_top_k:  # which depends on all other features
            return -stock.encode(x)[..., features] @ stock.W_dec[features]
        return (
            -(x @ stock.W_enc[:, features] + stock.b_enc[features]).relu() @ stock.W_dec[features]
        )

    def error_term(x):
        return (output := stock(x)) - output.detach()

    push = 4 * stock.W_dec[features].sum(0)
    steering = slt.steer(model, ours, dict.fromkeys(features, 4.0))
    work = {"ablation": (slt.ablate(model, ours, features), by_hand(ablation), zero)}
    if is_top_k:
        work["steering"] = steering, [(Y, lambda y, hook: y + push)], add
        # With gradients off it would be free: the output is the model's own.
        work["error term"] = slt.splice(model, ours, error_term=True), by_hand(error_term), None
    return work


def compare(work, model, stock, tokens, ours, handwritten, edit, device):
    def milliseconds(hooks, repeats):
        run = partial(model.run_with_hooks, tokens, fwd_hooks=hooks)
        torch.testing.assert_close(run(), expected, atol=0.05, rtol=0.05)
        return f"{1e3 * seconds(run, device, repeats):.2f} ms"

    expected = model.run_with_hooks(tokens, fwd_hooks=handwritten)
    times = {"ours": milliseconds(ours, 15), "by hand": milliseconds(handwritten, 15)}
    with model.saes([stock], use_error_term=True):
        edits = [(name, edit) for name in model.hook_dict if edit and name.endswith("acts_post")]
        times["run_with_saes"] = milliseconds(edits, 3)
    print(f"{work}, {tokens.numel()} tokens:", ", ".join(f"{k} {v}" for k, v in times.items()))


def main():
    args = sizes_parser(__doc__).parse_args()
    print(hardware(args.device), args.dtype)
    with tempfile.TemporaryDirectory() as folder:
        model = thin_model(folder, args).requires_grad_(False)
        path = Path(folder, "transcoder_layer0.pt")
        write_file(path, args)
        for k in (args.k, 0):
            ours = slt.load_transcoder(path, args.device, args.dtype, k=k).requires_grad_(False)
            stock = load_stock(path, argparse.Namespace(**vars(args) | {"k": k}))
            stock.requires_grad_(False)
            for n_tokens in (16, 256):
                tokens = torch.randint(1, 16, (1, n_tokens), device=args.device)
                active = slt.read_features(model, ours, tokens).code.indices()[1, :5].tolist()
                for name, ways in cases(model, ours, stock, active, k > 0).items():
                    title = f"{'TopK' if k else 'ReLU'} {name}"
                    compare(title, model, stock, tokens, *ways, args.device)
            del ours, stock, ways
            free_memory(args.device)


if __name__ == "__main__":
    main()
