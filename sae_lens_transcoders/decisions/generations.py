"""What the model says on a pair's two prompts, with and without the vector."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sae_lens_transcoders.data.pairs import Pair
from sae_lens_transcoders.decisions.branches import Tail
from sae_lens_transcoders.decisions.contrast import Contrast
from sae_lens_transcoders.decisions.vector import Vector, add_vector
from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.replacement.model import hooked

N_NEW_TOKENS = 16


@dataclass(frozen=True)
class Generation:
    pair: str
    side: str
    prompt: str
    """From the place where the two sides differ."""
    before: str
    after: str
    """With the vector added to a corrupt prompt's last token, or taken from a clean one's."""


def generations(contrast: Contrast, vector: Vector, pair: Pair) -> list[Generation]:
    found = []
    for side, prompt, sign in (("corrupt", pair.corrupt, 1.0), ("clean", pair.clean, -1.0)):
        with contrast.runner.at(prompt) as tail:
            before = greedy_continuation(tail)
            with hooked(contrast.model, add_vector(contrast.model, vector, sign, len(prompt) - 1)):
                after = greedy_continuation(tail)
        shown = contrast.tokenizer.decode(prompt[pair.shared_start :])
        found.append(Generation(pair.id, side, shown, before, after))
    return found


def greedy_continuation(tail: Tail, n_tokens: int = N_NEW_TOKENS) -> str:
    """Without a state to continue from, each step runs all tokens."""
    model, prompt = tail.replacement.adapter, tail.prompt
    plain: Any = model.hugging_face

    def step(ids: Tensor, cache: Any) -> Tensor:
        return plain(ids, past_key_values=cache, use_cache=cache is not None).logits

    tokens, limit = list(prompt), min(len(prompt) + n_tokens, model.max_positions + 1)
    with prefix.borrowed(tail.state) as cache:
        while len(tokens) < limit and model.tokenizer.eos_token_id not in tokens[len(prompt) :]:
            ids = torch.tensor([tokens if cache is None else tokens[-1:]], device=model.device)
            forward = partial(step, ids, cache)
            tokens.append(int(model.readout(model.hidden(forward)[:, -1:]).argmax()))
    return model.tokenizer.decode(tokens[len(prompt) :])
