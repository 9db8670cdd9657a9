"""Time splicing and editing at the release's size, beside `run_with_saes` with the stock class.

The model is one thin block of the release's width, and its own time is subtracted. The stock side
uses an error term, without which it would not keep the model's output, and edits at
`hook_sae_acts_post`. Each pair of results is checked to agree.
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


def cases(model, ours, features):
    """Each is (our hooks, the stock way's edit of the dense activations)."""

    def zero(acts, hook):
        acts[..., features] = 0

    def add(acts, hook):
        acts[..., features] += 4

    steering = slt.steer(model, ours, dict.fromkeys(features, 4.0))
    return {"ablation": (slt.ablate(model, ours, features), zero), "steering": (steering, add)}


def compare(work, model, stock, tokens, hooks, edit, device):
    mine = partial(model.run_with_hooks, tokens, fwd_hooks=hooks)
    with model.saes([stock], use_error_term=True):
        edits = [(name, edit) for name in model.hook_dict if edit and name.endswith("acts_post")]
        theirs = partial(model.run_with_hooks, tokens, fwd_hooks=edits)
        expected, stock_s = theirs(), seconds(theirs, device)
    torch.testing.assert_close(mine(), expected, atol=0.05, rtol=0.05)
    alone = seconds(partial(model, tokens), device, 31)
    ours_s, noise = seconds(mine, device, 15) - alone, alone / 20
    ratio = f"{'over ' if ours_s < noise else ''}{(stock_s - alone) / max(ours_s, noise):.1f} x"
    print(
        f"{work}, {tokens.numel()} tokens: ours {1e3 * ours_s:.2f} ms, "
        f"stock {1e3 * (stock_s - alone):.1f} ms, {ratio}"
    )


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
                work = cases(model, ours, active)
                if k:  # With gradients off it would be free: the output is the model's own.
                    work["error term"] = slt.splice(model, ours, error_term=True), None
                for name, (hooks, edit) in work.items():
                    title = f"{'TopK' if k else 'ReLU'} {name}"
                    compare(title, model, stock, tokens, hooks, edit, args.device)
            del ours, stock, work, hooks
            free_memory(args.device)


if __name__ == "__main__":
    main()
