"""What the model says on a pair's two prompts, with and without the vector."""

from dataclasses import dataclass

import torch

from sae_lens_transcoders.data.pairs import Pair
from sae_lens_transcoders.decisions.contrast import Contrast
from sae_lens_transcoders.decisions.vector import Vector, add_vector
from sae_lens_transcoders.models.running import (
    greedy_continuation,
    hooked,
    max_positions,
    without_dropout,
)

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
    model, tokenizer, found = contrast.model, contrast.tokenizer, []
    for side, prompt, sign in (("corrupt", pair.corrupt, 1.0), ("clean", pair.clean, -1.0)):
        hooks = add_vector(model, vector, torch.tensor([0, sign]))
        n_new = min(N_NEW_TOKENS, max_positions(model) - len(prompt) + 1)
        with without_dropout(model), hooked(model, hooks):
            rows = greedy_continuation(model, torch.tensor([prompt] * 2), n_new).tolist()
        before, after = (tokenizer.decode(_up_to(row, tokenizer.eos_token_id)) for row in rows)
        text = tokenizer.decode(prompt[pair.shared_start :])
        found.append(Generation(pair.id, side, text, before, after))
    return found


def _up_to(tokens: list[int], end: int | None) -> list[int]:
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens
