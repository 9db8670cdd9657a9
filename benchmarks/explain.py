"""Time `explain` with its layer sweep, beside the same analysis by batched `run_with_hooks` passes.

The plain way gets one right-padded batch of all pairs for each intervention. The two must agree.
"""

import argparse
import time

import torch
from torch.nn.utils.rnn import pad_sequence

import sae_lens_transcoders as slt
from sae_lens_transcoders.data import samples
from sae_lens_transcoders.decisions.causal import N_RANDOM_VECTORS


class Batch:
    def __init__(self, model, prompts, token):
        self.model, self.token = model, token
        self.tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        self.last = torch.arange(len(prompts)), torch.tensor([len(p) - 1 for p in prompts])
        self.states = {}
        self.logit = self.run(
            *((layer, self._recorder(layer)) for layer in range(len(model.blocks)))
        )

    def _recorder(self, layer):
        return lambda state: self.states.setdefault(layer, state)

    def run(self, *edits):
        """The token's mean logit, with (layer, function) edits of the last token's state."""

        def hook(edit):
            return lambda residual, hook: residual.index_put(self.last, edit(residual[self.last]))

        hooks = [(f"blocks.{layer}.hook_in", hook(edit)) for layer, edit in edits]
        # In its favour: it too unembeds only the last token.
        hooks.append(("ln_final.hook_out", lambda normed, hook: normed[self.last][:, None]))
        return self.model.run_with_hooks(self.tokens, fwd_hooks=hooks)[:, 0, self.token].mean()


@torch.no_grad()
def plain_way(model, pairs, token, layer):
    (clean, corrupt), (held_clean, held_corrupt) = (
        [
            Batch(model, [getattr(p, side) for p in pairs if p.held_out == held_out], token)
            for side in ("clean", "corrupt")
        ]
        for held_out in (False, True)
    )
    for patched in range(1, len(model.blocks)):
        corrupt.run((patched, lambda _, patched=patched: clean.states[patched]))
    held_corrupt.run((layer, lambda _: held_clean.states[layer]))
    vector = (clean.states[layer] - corrupt.states[layer]).mean(0)
    for push in (*torch.randn(N_RANDOM_VECTORS, len(vector)), vector):
        raised = held_corrupt.run((layer, lambda state, push=push: state + push))
        held_clean.run((layer, lambda state, push=push: state - push))
    return float((raised - held_corrupt.logit) / (held_clean.logit - held_corrupt.logit))


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    flags.add_argument("--token", default="<tool_call>")
    flags.add_argument("--pairs", type=int, default=12)
    args = flags.parse_args()
    model = slt.load_model(args.model, "cpu")
    verbs = samples.CLEAN_VERBS, samples.CORRUPT_VERBS
    requests = samples.probe_requests()[: args.pairs]
    pairs = slt.build_pairs(model.tokenizer, requests, *verbs, samples.TOOLS)
    token = model.tokenizer.convert_tokens_to_ids(args.token)

    start = time.perf_counter()
    result = slt.explain(model, pairs, token, screen=False, n_examples=0)
    middle = time.perf_counter()
    sufficiency = plain_way(model, pairs, token, result.layer)
    ours, plain = middle - start, time.perf_counter() - middle
    print(f"{len(pairs)} pairs of about {len(pairs[0].clean)} tokens")
    print(f"sufficiency: ours {result.sufficiency:.4f}, plain {sufficiency:.4f}")
    print(f"ours {ours:.1f} s, plain {plain:.1f} s, {plain / ours:.1f} x")


if __name__ == "__main__":
    main()
