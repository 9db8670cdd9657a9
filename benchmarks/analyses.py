"""Time each analysis, small and large, through Python and through the command line.

The model is granite-4.0-350m, with graph_agent.py's transcoders. Python gets the default model
class, already loaded. A command's time includes its imports and loading. Both save their reports.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from commands import command, fresh, timed
from graph_agent import MODEL, TARGET, length_of, requests, train, with_more_tools
from timing import hardware, with_range

import sae_lens_transcoders as slt
from sae_lens_transcoders.data import samples

TOKEN, FEATURES = "<tool_call>", [f"20:{number}" for number in range(20)]


class Jobs:
    """Each method takes a size. It gives the Python call, and the words of the same command."""

    def __init__(self, args, folder):
        self.args, self.out = args, partial(fresh, folder)
        self.model = slt.load_model(MODEL, "cpu")
        self.set = list(slt.load_transcoders(args.transcoders))
        self.prose = args.data / "prose-heldout.jsonl"

    def eval(self, n_tokens):
        call = partial(slt.evaluate, losses="together", max_tokens=n_tokens)
        return lambda: call(self.model, self.set, self.prose), ["eval", *self._corpus(n_tokens)]

    def eval_no_losses(self, n_tokens):
        call = partial(slt.evaluate, self.model, self.set, self.prose, max_tokens=n_tokens)
        return partial(call, losses=False), ["eval", *self._corpus(n_tokens), "--no_losses"]

    def index(self, n_tokens):
        inputs = self.model, self.set, self.prose, self.out()
        words = ["index", *self._corpus(n_tokens), "--out", self.out()]
        return partial(slt.index_features, *inputs, max_tokens=n_tokens), words

    def features(self, n_tokens):
        inputs = self.model, self.set, {20: range(len(FEATURES))}, self.prose
        words = ["features", *self._corpus(n_tokens), "--features", *FEATURES]
        return self._saving(partial(slt.profile_features, *inputs, max_tokens=n_tokens), words)

    def graph(self, n_tokens):
        prompt = self._prompt(n_tokens)
        call = partial(slt.attribute, self.model, self.set, prompt, TARGET, max_nodes=100)
        words = ["graph", "--conversation", self._file([prompt]), "--token", TOKEN]
        words += ["--max_nodes", 100, "--transcoders", self.args.transcoders]
        return self._saving(lambda: call().prune(), words)

    def why(self, n_tokens):
        prompt = self._prompt(n_tokens)
        words = ["why", self._file([prompt]), "--transcoders", self.args.transcoders]
        return self._saving(partial(slt.why, self.model, prompt, transcoders=self.set), words)

    def turns(self, n_rows):
        log = self._log(n_rows)
        return partial(slt.score_turns, self.model, log), ["turns", log, "--model", MODEL]

    def fix(self, n_rows):
        log, fix = self._log(n_rows), {20: [0, 1, 2]}
        call = partial(slt.check_fix, self.model, fix, transcoders=self.set, log=log)
        words = ["fix", "--log", log, "--features", *FEATURES[:3]]
        return self._saving(call, [*words, "--transcoders", self.args.transcoders])

    def explain(self, n_pairs):
        verbs, texts = (samples.CLEAN_VERBS, samples.CORRUPT_VERBS), samples.probe_requests()
        pairs = slt.build_pairs(self.model.tokenizer, texts[:n_pairs], *verbs, samples.TOOLS)
        file = self._file([{"clean": pair.clean, "corrupt": pair.corrupt} for pair in pairs])
        words = ["explain", "--pairs", file, "--token", TOKEN]
        call = partial(slt.explain, self.model, file, TOKEN, self.set)
        return self._saving(call, [*words, "--transcoders", self.args.transcoders])

    def _corpus(self, n_tokens):
        return self.args.transcoders, "--data", self.prose, "--max_tokens", n_tokens

    def _prompt(self, n_tokens):
        prompt = with_more_tools(self.model, list(requests(self.args)), n_tokens)
        print(f"  a prompt of {length_of(self.model, prompt)} tokens")
        return prompt

    def _log(self, n_rows):
        lines = (self.args.data / "tools-heldout.jsonl").read_text().splitlines()
        return self._file(map(json.loads, lines[:n_rows]))

    def _file(self, rows):
        file = self.out().with_suffix(".jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return file

    def _saving(self, call, words):
        return lambda: call().save(self.out()), [*words, "--out", self.out()]


SIZES = {
    **dict.fromkeys(("eval", "eval_no_losses", "index", "features"), (512, 4096)),
    **dict.fromkeys(("graph", "why"), (200, 800)),
    **dict.fromkeys(("turns", "fix"), (2, 12)),
    "explain": (6, 24),
}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="a folder of {prose,tools}-{train,heldout}.jsonl")
    flags.add_argument("--transcoders", type=Path, default=Path("granite-transcoders"))
    flags.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    flags.add_argument("--rounds", type=int, default=1)
    if not (args := flags.parse_args()).transcoders.exists():
        train(args)
    print(hardware("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(args, folder)
        for name, size in [(one, size) for one in args.only for size in SIZES[one]]:
            rounds = [getattr(jobs, name)(size) for _ in range(args.rounds)]
            python, line = zip(*((timed(f), command(*words)) for f, words in rounds), strict=True)
            print(f"{name} {size}: Python {with_range(python)} s, command {with_range(line)} s")


if __name__ == "__main__":
    main()
