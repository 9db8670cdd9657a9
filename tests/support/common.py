"""Inputs, markers and the comparison that tests of a model share."""

import random

import pytest
import torch
from sae_lens.analysis.compat import has_hooked_transformer

import sae_lens_transcoders as slt
from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.replacement.model import ReplacementModel

needs_lens_3 = pytest.mark.skipif(not has_hooked_transformer(), reason="needs TransformerLens 3")

TOKENS = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))
KINDS = [
    "AutoModelForCausalLM",
    "TransformerBridge",
    pytest.param("HookedTransformer", marks=needs_lens_3),
]
TOKEN, LAYER = 7, 2

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=3e-4, rtol=1e-4)


def made_up_pairs(n_pairs=9):
    """A shared start, a verb of one or two tokens, a request, and a shared end."""
    rng = random.Random(0)
    start = rng.choices(range(256), k=11)
    requests = [[*rng.choices(range(256), k=rng.randint(1, 4)), 5, 6] for _ in range(n_pairs)]
    return [
        slt.Pair(str(i), [*start, 1, *request], [*start, 2, 3, *request], held_out=i % 3 == 2)
        for i, request in enumerate(requests)
    ]


def logits_of(model, tokens, mask=None):
    return adapt(model).logits(tokens, mask)


def at_site(model, transcoder, edit):
    """Hooks that replace y with `edit(x, y)` at the transcoder's site."""
    replacement = ReplacementModel(model, transcoder)
    (layer,) = replacement.transcoders.layers
    return replacement.hooks([(layer, lambda run, y: edit(run.x(replacement.site(layer)), y))])
