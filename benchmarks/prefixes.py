"""Distinct tokens a second in a whole run, on conversations that share most of their length.

A token is distinct if no earlier conversation has the same tokens up to it. Each run makes one pass
over the conversations, and is timed from loading the model to saving the result.
The baseline gets the same conversations as token ids, which are run and counted whole.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import sae_lens
from timing import hardware
from transformers import AutoTokenizer

import sae_lens_transcoders as slt


def conversations(text, tokenizer, args):
    """One system prompt, and requests of as many tokens as make the share that is asked for."""
    words = " ".join(json.loads(line)["text"] for line in text.read_text().splitlines()[:200])
    ids, rng = tokenizer.encode(words), random.Random(0)

    def chat(system, request):
        texts = {"system": tokenizer.decode(system), "user": tokenizer.decode(request)}
        return [{"role": role, "content": text} for role, text in texts.items()]

    n_marks = len(
        tokenizer.apply_chat_template(chat([], [13]), add_generation_prompt=True).input_ids
    )
    n_own = round(args.length * (1 - args.share))
    starts = rng.sample(range(len(ids) - n_own), args.rows)
    system = ids[: args.length - n_own - n_marks + 5]
    return [{"messages": chat(system, ids[at : at + n_own - 5])} for at in starts]


def seconds_for(rows, n_tokens, args):
    with tempfile.TemporaryDirectory() as folder:
        cfg = sae_lens.LanguageModelSAERunnerConfig(
            sae=slt.TopKTrainingTranscoderConfig(d_sae=4096, k=32, calibration_tokens=4096),
            model_name=args.model,
            hook_name=f"blocks.{args.layer}.mlp",
            training_tokens=n_tokens,
            train_batch_size_tokens=512,
            context_size=args.context_size,
            n_sequences_in_buffer=max(1, 4096 // args.context_size),
            logger=sae_lens.LoggingConfig(log_to_wandb=False),
            output_path=folder,
        )
        start = time.perf_counter()
        sae_lens.LanguageModelSAETrainingRunner(cfg, rows).run()
        return time.perf_counter() - start


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("text", type=Path, help='JSON lines of {"text"}')
    flags.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    for name, default in {"layer": 6, "rows": 400, "length": 400, "share": 0.905}.items():
        flags.add_argument(f"--{name}", type=type(default), default=default)
    args = flags.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    rows = conversations(args.text, tokenizer, args)
    ids = [
        tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True).input_ids
        for row in rows
    ]
    n_all = sum(map(len, ids))
    n_distinct = len({hash(tuple(one[:end])) for one in ids for end in range(1, len(one) + 1)})
    print(f"{hardware('cpu')}: {n_all:,} tokens, {1 - n_distinct / n_all:.1%} of them repeats")
    args.context_size = 2 * args.length
    shared = seconds_for(rows, n_distinct, args)
    whole = seconds_for(ids, n_all, args)
    print(
        f"distinct tokens a second: {n_distinct / shared:,.0f}, against {n_distinct / whole:,.0f} "
        f"when run whole: {whole / shared:.1f} x"
    )


if __name__ == "__main__":
    main()
