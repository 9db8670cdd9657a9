"""Attribution graphs on GPT-2, beside circuit-tracer: time, memory, and whether the edges agree.

circuit-tracer needs an environment of its own, whose Python is in CIRCUIT_TRACER_PYTHON. Each side
runs in a fresh process with the same transcoders, prompt, number of nodes and matrix library. The
time covers the model's pass, choosing the nodes and pruning. The memory is the rise of the peak
over the loaded model. The transcoders are trained on first use.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from timing import free_memory, hardware, peak_gb, seconds
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, N_LAYERS, K = "openai-community/gpt2", 12, 16
KINDS = ("topk", "relu", "jumprelu", "skip")


def train(args):
    from sae_lens import LanguageModelSAERunnerConfig, LoggingConfig

    import sae_lens_transcoders as slt

    sae = slt.TopKTrainingTranscoderConfig(
        d_sae=2048, k=K, layers=list(range(N_LAYERS)), calibration_tokens=4096
    )
    sizes = {"training_tokens": 32_768, "train_batch_size_tokens": 512, "n_sequences_in_buffer": 64}
    paths = {
        "dataset_path": str(args.data / "prose-train.jsonl"),
        "output_path": str(args.transcoders),
    }
    quiet = LoggingConfig(log_to_wandb=False)
    cfg = LanguageModelSAERunnerConfig(sae=sae, model_name=MODEL, logger=quiet, **sizes, **paths)
    slt.TranscoderTrainingRunner(cfg).run()


def weights_of(args):
    """The trained TopK weights, or other kinds made from them for the comparison."""
    for layer in range(N_LAYERS):
        weights = load_file(args.transcoders / f"blocks.{layer}.mlp/sae_weights.safetensors")
        weights["W_enc"] = weights["W_enc"].T.contiguous()
        if args.kind != "topk":
            weights = {
                name: t if name == "b_dec" else t[:256].clone() for name, t in weights.items()
            }
        if args.kind == "jumprelu":
            weights["threshold"] = torch.linspace(0, 0.2, 256)
        if args.kind == "skip":
            weights["W_skip"] = (
                torch.randn(768, 768, generator=torch.Generator().manual_seed(layer)) / 100
            )
        yield weights


def ours(args, tokens):
    import sae_lens_transcoders as slt
    from sae_lens_transcoders.formats.metadata import site_metadata
    from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble

    model, k = (
        slt.load_model(MODEL, "cpu", model_class_name=args.model_class),
        K * (args.kind == "topk"),
    )
    stored = (
        StoredTranscoder(w, site_metadata(n), k, bool(k)) for n, w in enumerate(weights_of(args))
    )
    if args.cross_layer:
        transcoders = list(slt.load_transcoders(args.cross_layer))
    else:
        transcoders = [assemble(*one.for_loading("cpu", None, copy=True)) for one in stored]

    model(torch.tensor([tokens[:2]]))  # which reads the weights from their mapped file

    def run():
        graph = slt.attribute(model, transcoders, tokens, max_nodes=args.nodes)
        return graph, graph.prune()

    def edges(graph):
        first, n_rows = len(graph.targets), len(graph.weights)
        places = torch.tensor([node[1:4] for node in graph.nodes[first:n_rows]])
        is_kept = torch.tensor([node.kind != "error" or node.position > 0 for node in graph.nodes])
        return places, (graph.weights * is_kept)[:, first:]

    return run, edges


def theirs(args, tokens):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from circuit_tracer import attribute
    from circuit_tracer.graph import prune_graph
    from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
    from graphs.record_circuit_tracer import TransformerLensReplacementModel, transcoder_set

    if args.cross_layer:
        options = {"dtype": torch.float32, "lazy_decoder": False}
        transcoders = load_clt(args.cross_layer, "mlp.hook_in", "mlp.hook_out", **options)
    else:
        transcoders = transcoder_set(weights_of(args), K * (args.kind == "topk"))
    plain, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL),
    )
    model = TransformerLensReplacementModel.from_pretrained_and_transcoders(
        "gpt2", transcoders, hf_model=plain, tokenizer=tokenizer, device="cpu"
    )

    def run():
        graph = attribute(tokens, model, batch_size=args.batch_size, max_feature_nodes=args.nodes)
        return graph, prune_graph(graph)

    def edges(graph):
        n_logits, matrix = len(graph.logit_targets), graph.adjacency_matrix
        rows = torch.cat([matrix[-n_logits:], matrix[: len(graph.selected_features)]])
        return graph.active_features[graph.selected_features], rows[:, :-n_logits]

    return run, edges


def child(args):
    torch.backends.mkldnn.enabled = False  # so that both take all products from MKL
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with (args.data / "prose-heldout.jsonl").open() as file:
        text = " ".join(json.loads(next(file))["text"] for _ in range(3))
    tokens = [tokenizer.bos_token_id, *tokenizer(text, verbose=False)["input_ids"]][
        : args.tokens[0]
    ]
    run, edges = (ours if args.child == "ours" else theirs)(args, tokens)
    free_memory("cpu")
    before, results = peak_gb("cpu"), []
    times = [seconds(lambda: results.append(run()[0]), repeats=1, warm_ups=0)]
    memory = peak_gb("cpu") - before  # of one graph, since repeats fragment the heap
    times += [seconds(run, repeats=1, warm_ups=0) for _ in range(args.repeats - 1)]
    taken, (places, weights) = statistics.median(times), edges(results[0])
    save_file({"places": places.contiguous(), "weights": weights.contiguous()}, args.result)
    print(json.dumps([taken, memory]))


def measure(side, *flags):
    python = sys.executable if side == "ours" else os.environ["CIRCUIT_TRACER_PYTHON"]
    with tempfile.NamedTemporaryFile() as file:
        line = [python, *sys.argv, "--child", side, "--result", file.name, *map(str, flags)]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        graph = {name: tensor.clone() for name, tensor in load_file(file.name).items()}
        return *json.loads(done.stdout.splitlines()[-1]), graph


def difference(one, other):
    """The largest, over the edges among the nodes that both chose, relative to the largest edge."""
    indices = [
        {tuple(place): i for i, place in enumerate(g["places"].tolist())} for g in (one, other)
    ]
    common, parts = [place for place in indices[0] if place in indices[1]], []
    for graph, index in zip((one, other), indices, strict=True):
        own, n_targets = [index[place] for place in common], len(graph["weights"]) - len(index)
        rows = graph["weights"][[*range(n_targets), *(n_targets + i for i in own)]]
        parts.append(torch.cat([rows[:, own], rows[:, len(index) :]], dim=1))
    return f"{(parts[0] - parts[1]).abs().max() / parts[1].abs().max():.0e} on {len(common)} nodes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with prose-{train,heldout}.jsonl")
    parser.add_argument("--transcoders", type=Path, default=Path("gpt2-transcoders"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--nodes", type=int, default=1024)
    parser.add_argument("--kind", choices=KINDS, default="topk")
    parser.add_argument("--cross_layer", help="one that we trained, in circuit-tracer's layout")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[2, 4, 8], help="the peer's")
    parser.add_argument("--model_class", default="TransformerBridge")
    for name, kind in {"child": str, "result": str, "batch_size": int, "repeats": int}.items():
        parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).child:
        return child(args)
    if not (args.cross_layer or args.transcoders.exists()):
        train(args)
    print(hardware("cpu"))
    for n_tokens in args.tokens:
        run = partial(measure, "theirs", "--tokens", n_tokens, "--repeats", 1, "--batch_size")
        time, memory, graph = measure("ours", "--tokens", n_tokens, "--repeats", 3)
        print(f"{n_tokens} tokens: ours {time:.2f} s, {memory:.2f} GB", flush=True)
        for size in args.batch_sizes:
            its_time, its_memory, its_graph = run(size)
            print(
                f"  circuit-tracer, batches of {size}: {its_time:.1f} s ({its_time / time:.1f} x), "
                f"{its_memory:.2f} GB ({its_memory / memory:.1f} x), edges differ by "
                f"{difference(graph, its_graph)}",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
