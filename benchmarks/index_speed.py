"""The index: its cost beside `evaluate`, its memory, and how fast a large one opens and answers.

`cost` reads a corpus with a real model. `large` uses a tiny random model with the release's number
of features. `dashboard` compares with SAEDashboard, which needs an environment of its own, whose
Python is in SAE_DASHBOARD_PYTHON. `page` opens a graph's page with cards.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from sae_lens import LanguageModelSAERunnerConfig, LoggingConfig
from timing import anonymous_peak, free_memory, hardware, seconds
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import sae_lens_transcoders as slt
from sae_lens_transcoders.formats.metadata import site_metadata
from sae_lens_transcoders.formats.stored import StoredTranscoder, assemble
from sae_lens_transcoders.models.loading import load_to_measure

GPT2 = "openai-community/gpt2"


def timed(function):
    free_memory("cpu")
    start = time.perf_counter()
    with anonymous_peak() as peak:
        result = function()
    return result, time.perf_counter() - start, peak[0] / 1e9


def cost(args):
    transcoders = list(slt.load_transcoders(args.transcoders, layers=args.layers))
    name = transcoders[0].cfg.metadata.model_name
    model = load_to_measure(name, None, "cpu", None, "AutoModelForCausalLM", exact=False)
    slt.evaluate(model, transcoders, args.data, max_tokens=256, losses=False)
    for n_tokens in args.tokens:
        inputs = model, transcoders, args.data
        _, plain, _ = timed(partial(slt.evaluate, *inputs, max_tokens=n_tokens, losses=False))
        with tempfile.TemporaryDirectory() as folder:
            index, taken, gb = timed(
                partial(slt.index_features, *inputs, folder, max_tokens=n_tokens)
            )
        print(
            f"{index}: {taken:.1f} s, {taken / plain:.2f} x evaluate's {plain:.1f} s; {gb:.2f} GB",
            flush=True,
        )


def stand_in(layer, d_model, d_sae, k):
    weights = {"W_enc": torch.randn(d_sae, d_model), "W_dec": torch.randn(d_sae, d_model)}
    weights |= {"b_enc": torch.zeros(d_sae), "b_dec": torch.zeros(d_model)}
    return assemble(
        *StoredTranscoder(weights, site_metadata(layer), k).for_loading("cpu", None, False)
    )


def large(args):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50_257, num_hidden_layers=7, **sizes)).eval()
    model.tokenizer = AutoTokenizer.from_pretrained(GPT2)
    transcoders = [stand_in(layer, 32, args.d_sae, args.k) for layer in range(7)]
    with tempfile.TemporaryDirectory() as temporary:
        for n_tokens in args.tokens:
            folder = args.out or Path(temporary, str(n_tokens))
            index, taken, gb = timed(
                partial(
                    slt.index_features, model, transcoders, args.data, folder, max_tokens=n_tokens
                )
            )
            size = sum(file.stat().st_size for file in Path(folder).rglob("*.parquet")) / 1e9
            print(
                f"{index}: {taken:.0f} s, {gb:.2f} GB of memory, {size:.2f} GB on disk", flush=True
            )
        for name, call in {
            "open": partial(slt.FeatureIndex.load, folder),
            "one card": lambda: index[3, 17],
            "search for a rare word": partial(index.search, "tariff"),
            "search for 'the'": partial(index.search, "the"),
            "search by promoted token": partial(index.search_promoted, "tariff"),
            "search by examples": partial(
                index.search_examples, model, transcoders, ["a tariff"], ["a"]
            ),
            "search by direction": partial(index.search_direction, transcoders, torch.randn(32)),
            "neighbours": partial(index.neighbours, transcoders, 3, 17),
        }.items():
            print(f"{name}: {seconds(call, repeats=3, warm_ups=0):.2f} s", flush=True)


def dashboard(args):
    """Both get the same rows of tokens and the same ReLU transcoder, trained on first use."""
    if not Path(args.transcoders).exists():
        sae = slt.ReLUTrainingTranscoderConfig(d_sae=args.d_sae, target_l0=32, layers=[6])
        sizes = {
            "training_tokens": 65_536,
            "train_batch_size_tokens": 512,
            "n_sequences_in_buffer": 64,
        }
        paths = {"dataset_path": args.data, "output_path": args.transcoders}
        cfg = LanguageModelSAERunnerConfig(
            sae=sae, model_name=GPT2, logger=LoggingConfig(log_to_wandb=False), **sizes, **paths
        )
        slt.TranscoderTrainingRunner(cfg).run()
    transcoder, tokenizer = (
        slt.load_transcoder(args.transcoders),
        AutoTokenizer.from_pretrained(GPT2),
    )
    text = " ".join(
        json.loads(line)["text"] for line in Path(args.data).read_text().splitlines()[:400]
    )
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])[: args.tokens[0] // 128 * 127]
    rows = torch.nn.functional.pad(ids.view(-1, 127), (1, 0), value=tokenizer.bos_token_id)
    torch.backends.mkldnn.enabled = False  # so that both take all products from MKL
    model = slt.load_model(GPT2, "cpu", model_class_name="AutoModelForCausalLM")
    with tempfile.TemporaryDirectory() as folder:
        index, ours, _ = timed(partial(slt.index_features, model, transcoder, rows, folder))
        weights = {
            name: getattr(transcoder, name).detach()
            for name in ("W_enc", "b_enc", "W_dec", "b_dec")
        }
        torch.save({"weights": weights, "rows": rows}, file := Path(folder, "inputs.pt"))
        line = [
            os.environ["SAE_DASHBOARD_PYTHON"],
            Path(__file__).with_name("sae_dashboard_side.py"),
            file,
        ]
        print(f"{index}: {ours:.1f} s", flush=True)
        for size in args.feature_batches:
            output = subprocess.run(
                [*line, str(size)], stdout=subprocess.PIPE, text=True, check=True
            )
            theirs, largest = json.loads(output.stdout.splitlines()[-1])
            own = [card.max_activation for card in index]
            miss = (torch.tensor(largest) - torch.tensor(own)).abs().median()
            print(
                f"SAEDashboard, {size} features at a time: {theirs:.0f} s ({theirs / ours:.1f} x); "
                f"the largest activations differ by {miss:.0e} in the median",
                flush=True,
            )


def page(args):
    """From navigation until a graph's page has been drawn, in Chromium."""
    transcoders, model = slt.load_transcoders(args.transcoders), slt.load_model(GPT2, "cpu")
    prompt = model.to_tokens(json.loads(Path(args.data).read_text().splitlines()[0])["text"])[
        :, :32
    ]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        index = slt.index_features(model, transcoders, args.data, folder, max_tokens=args.tokens[0])
        graph = slt.attribute(model, transcoders, prompt, max_nodes=500).with_cards(index)
        file = graph.save(Path(folder, "graph")).with_name("report.html")
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        taken = timed(lambda: (tab.goto(file.as_uri()), tab.wait_for_selector(".node")))[1]
        print(f"{graph}: {file.stat().st_size / 1e6:.1f} MB, {taken:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["cost", "large", "dashboard", "page"])
    parser.add_argument("data", help="a corpus")
    parser.add_argument("--transcoders", help="for all but large")
    parser.add_argument("--feature_batches", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--layers", type=int, nargs="+")
    parser.add_argument("--tokens", type=int, nargs="+", default=[50_000])
    parser.add_argument("--d_sae", type=int, default=163_840)
    parser.add_argument("--k", type=int, default=250)
    parser.add_argument("--out", help="keep the large index here")
    args = parser.parse_args()
    print(hardware("cpu"))
    globals()[args.job](args)


if __name__ == "__main__":
    main()
