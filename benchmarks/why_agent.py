"""`why` on held-out tool conversations with granite-4.0-350m.

`time` runs it on longer and longer prompts. `words` removes the words that it ranks first, and as
many random words of the same spans, each time in a whole pass of the plain model.
"""

import argparse
import random
import time
from pathlib import Path

import torch
from graph_agent import MODEL, length_of, requests, with_more_tools
from timing import anonymous_peak, free_memory, hardware
from transformers import AutoTokenizer

import sae_lens_transcoders as slt
from sae_lens_transcoders.data.spans import find_spans
from sae_lens_transcoders.data.words import without, words_of
from sae_lens_transcoders.decisions import intervals
from sae_lens_transcoders.decisions.contrast import scores_of
from sae_lens_transcoders.models.loading import load_to_measure

N_WORDS, N_DRAWS = 3, 2


def timing(model, args):
    transcoders = list(slt.load_transcoders(args.transcoders)) if args.transcoders else []
    for n_tokens in args.tokens:
        prompt = with_more_tools(model, list(requests(args)), n_tokens)
        free_memory("cpu")
        start = time.perf_counter()
        with anonymous_peak() as peak:
            result = slt.why(model, prompt, transcoders=transcoders)
            result.to_html()
        print(
            f"{len(result.tokens)} tokens: {time.perf_counter() - start:.0f} s, "
            f"{peak[0] / 1e9:.1f} GB"
        )
        print(result, flush=True)


@torch.no_grad()
def words(model, args):
    rows = [row for row in requests(args) if length_of(model, row) <= 320][: args.prompts]
    rng, token, moves, n_flips = random.Random(0), model.tokenizer.vocab["<tool_call>"], [], 0
    for row in rows:
        result = slt.why(model, row, budget=args.budget)
        ids = model.tokenizer.apply_chat_template(
            row["messages"], tools=row["tools"], add_generation_prompt=True
        )["input_ids"]
        first, spans = result.words[:N_WORDS], find_spans(result.tokens)
        own = [next(s for s in spans if s.start <= word.positions[0] < s.end) for word in first]
        removals = [[word.positions for word in first]] + [
            [
                word
                for span in dict.fromkeys(own)
                for word in rng.sample(words_of(result.tokens, span), own.count(span))
            ]
            for _ in range(N_DRAWS)
        ]
        prompts = (without(ids, [at for word in some for at in word]) for some in removals)
        logits = torch.cat(
            [model(torch.tensor([one]), logits_to_keep=1).logits[0] for one in prompts]
        )
        moved = (scores_of(logits, token).margin - result.margin).abs()
        moves.append([moved[0], moved[1:].mean()])
        n_flips += bool(
            result.edit and result.edit.flips and result.edit.removed[0] in result.words
        )
        print(
            f"{result.margin:+.1f}",
            [word.text for word in first],
            moved.round(decimals=1),
            flush=True,
        )
    ranked, at_random = torch.tensor(moves).T
    print(f"{len(rows)} conversations: ranked {ranked.mean():.2f}, random {at_random.mean():.2f}")
    print(intervals.ratio(ranked, at_random), f"{n_flips} flipped by removing words")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["time", "words"])
    parser.add_argument("data", type=Path, help="a folder with tools-heldout.jsonl")
    parser.add_argument("--transcoders", help="such as those that graph_agent.py trains")
    parser.add_argument("--tokens", type=int, nargs="+", default=[500, 8000])
    parser.add_argument("--prompts", type=int, default=30)
    parser.add_argument("--budget", type=int)
    args = parser.parse_args()
    model = load_to_measure(MODEL, None, "cpu", None, "AutoModelForCausalLM", exact=True)
    model.tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print(hardware("cpu"))
    (timing if args.job == "time" else words)(model, args)


if __name__ == "__main__":
    main()
