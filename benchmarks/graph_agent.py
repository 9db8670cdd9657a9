"""Graphs for tool conversations on granite-4.0-350m, with transcoders on layers 16 to 27.

`scale` gives time and memory by the prompt's length. `ranking` ablates features in the real model,
and asks how well the graph ranks their effects. The transcoders are trained on first use.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from sae_lens import LanguageModelSAERunnerConfig, LoggingConfig
from timing import anonymous_peak, free_memory, hardware
from transformers import AutoTokenizer

import sae_lens_transcoders as slt

MODEL, TARGET = "ibm-granite/granite-4.0-350m", slt.Margin("<tool_call>")


def train(args):
    sae = slt.TopKTrainingTranscoderConfig(
        d_sae=2048, k=32, layers=list(range(16, 28)), calibration_tokens=4096
    )
    sizes = {"training_tokens": 24_576, "train_batch_size_tokens": 256, "n_sequences_in_buffer": 64}
    paths = {
        "dataset_path": str(args.data / "tools-train.jsonl"),
        "output_path": str(args.transcoders),
    }
    quiet = LoggingConfig(log_to_wandb=False)
    cfg = LanguageModelSAERunnerConfig(sae=sae, model_name=MODEL, logger=quiet, **sizes, **paths)
    slt.TranscoderTrainingRunner(cfg).run()


def requests(args):
    """Each held-out conversation, up to the end of its first user turn."""
    for line in (args.data / "tools-heldout.jsonl").read_text().splitlines():
        row = json.loads(line)
        n_turns = 1 + next(i for i, turn in enumerate(row["messages"]) if turn["role"] == "user")
        yield {"messages": row["messages"][:n_turns], "tools": row["tools"]}


def length_of(model, prompt):
    options = {"tools": prompt["tools"], "add_generation_prompt": True}
    return len(model.tokenizer.apply_chat_template(prompt["messages"], **options)["input_ids"])


def with_more_tools(model, rows, n_tokens):
    """The shortest request, for an agent that has the others' tools too, up to that length."""
    first, *others = sorted(rows, key=lambda row: length_of(model, row))
    prompt, tools = dict(first), (tool for row in others for tool in row["tools"])
    while length_of(model, prompt) < n_tokens:
        prompt["tools"] = [next(tools), *prompt["tools"]]
    return prompt


def scale(model, transcoders, args):
    for n_tokens in args.tokens:
        prompt = with_more_tools(model, list(requests(args)), n_tokens)
        free_memory("cpu")
        start = time.perf_counter()
        with anonymous_peak() as peak:
            graph = slt.attribute(model, transcoders, prompt, TARGET, max_nodes=args.nodes)
            graph.prune()
        taken, n_tokens = time.perf_counter() - start, len(graph.tokens)
        print(
            f"{n_tokens} tokens: {taken:.0f} s, {peak[0] / 1e9:.2f} GB, {graph.scores}", flush=True
        )
        del graph


def spearman(a, b):
    ranks = torch.tensor([a, b]).argsort().argsort().double()
    return float(ranks.corrcoef()[0, 1])


def ranking(model, transcoders, args):
    rows, results = [row for row in requests(args) if length_of(model, row) <= 300], []
    for prompt in rows[: args.prompts]:
        graph = slt.attribute(model, transcoders, prompt, TARGET, max_nodes=120)
        nodes = graph.features[::10]  # from the most influential down
        effects = slt.intervene(model, transcoders, graph, nodes)
        predicted, measured = [e.predicted for e in effects], [e.measured for e in effects]
        sizes = [abs(value) for value in measured]
        results.append(
            {
                "predicted, signed": spearman(predicted, measured),
                "predicted, by size": spearman([abs(value) for value in predicted], sizes),
                "activation, by size": spearman([node.activation for node in nodes], sizes),
                "right sign": sum(p * m > 0 for p, m in zip(predicted, measured, strict=True))
                / len(nodes),
            }
        )
        print(len(graph.tokens), results[-1], flush=True)
    for name in results[0]:
        values = torch.tensor([result[name] for result in results])
        print(f"{name}: mean {values.mean():.2f}, from {values.min():.2f} to {values.max():.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["scale", "ranking"])
    parser.add_argument("data", type=Path, help="a folder with tools-{train,heldout}.jsonl")
    parser.add_argument("--transcoders", type=Path, default=Path("granite-transcoders"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[200, 2000, 8000])
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--prompts", type=int, default=20)
    if not (args := parser.parse_args()).transcoders.exists():
        train(args)
    model = slt.load_model(MODEL, "cpu", model_class_name="AutoModelForCausalLM")
    model.tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print(hardware("cpu"))
    (scale if args.job == "scale" else ranking)(
        model, list(slt.load_transcoders(args.transcoders)), args
    )


if __name__ == "__main__":
    main()
