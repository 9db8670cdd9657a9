"""An attribution graph at the release's size: Granite-3.3-8B, with TopK-250 on its seven layers.

The transcoders are stand-ins with random weights. So is the model, unless `--pairs` gives a real
prompt, which downloads it.
"""

import argparse
import json
import time

import torch
from timing import anonymous_peak, free_memory, hardware, peak_gb
from tokenizers import Tokenizer, models
from transformers import GraniteConfig, GraniteForCausalLM, PreTrainedTokenizerFast

import sae_lens_transcoders as slt
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble

MODEL, LAYERS, D_MODEL = "ibm-granite/granite-3.3-8b-instruct", range(29, 36), 4096


def random_model(device):
    sizes = {"hidden_size": D_MODEL, "intermediate_size": 12_800, "num_hidden_layers": 40}
    config = GraniteConfig(
        vocab_size=49_159, num_key_value_heads=8, residual_multiplier=0.22, **sizes
    )
    with torch.device(device):
        model = GraniteForCausalLM._from_config(config, dtype=torch.bfloat16).eval()
    words = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    return model


def stand_in(layer, args):
    shapes = {"W_enc": (args.d_sae, D_MODEL), "W_dec": (args.d_sae, D_MODEL)}
    shapes |= {"b_enc": (args.d_sae,), "b_dec": (D_MODEL,)}
    like = {"dtype": torch.bfloat16, "device": args.device}
    weights = {
        name: torch.empty(shape, **like).uniform_(-0.02, 0.02) for name, shape in shapes.items()
    }
    stored = StoredTranscoder(weights, site_metadata(layer), k=250)
    return assemble(*stored.for_loading(args.device, "bfloat16", copy=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", help="a .jsonl file whose first row's `clean` is the prompt")
    parser.add_argument("--d_sae", type=int, default=24_576)
    parser.add_argument("--nodes", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.pairs:
        model = slt.load_model(MODEL, args.device, "bfloat16", "AutoModelForCausalLM")
        with open(args.pairs) as file:  # noqa: PTH123
            prompt, target = json.loads(next(file))["clean"], slt.Margin("<|tool_call|>")
    else:
        model, prompt, target = (
            random_model(args.device),
            torch.randint(49_159, (340,)),
            slt.Margin(7),
        )
    transcoders = [stand_in(layer, args) for layer in LAYERS]
    free_memory(args.device)
    before, start = peak_gb(args.device), time.perf_counter()
    with anonymous_peak() as peak:
        graph = slt.attribute(
            model, transcoders, prompt, target, max_nodes=args.nodes, progress=True
        )
    memory = peak[0] / 1e9 if args.device == "cpu" else peak_gb(args.device) - before
    print(
        hardware(args.device),
        graph,
        f"{len(graph.tokens)} tokens, target {graph.nodes[0].activation:.3f}",
    )
    print(f"{time.perf_counter() - start:.0f} s, {memory:.1f} GB beyond the model and transcoders")
    strongest = torch.tensor(graph.token_attribution).abs().topk(8).indices.tolist()
    print([(graph.tokens[at], round(graph.token_attribution[at], 2)) for at in strongest])


if __name__ == "__main__":
    main()
