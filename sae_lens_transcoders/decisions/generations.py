"""What the model says on a pair's two prompts, with and without the vector."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sae_lens_transcoders.data.pairs import Pair
from sae_lens_transcoders.decisions.contrast import Contrast
from sae_lens_transcoders.decisions.vector import Vector, add_vector
from sae_lens_transcoders.models import prefix
from sae_lens_transcoders.models.adapter import ModelAdapter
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


@torch.no_grad()
def generations(contrast: Contrast, vector: Vector, pair: Pair) -> list[Generation]:
    model, decode, found = contrast.adapter, contrast.tokenizer.decode, []
    for side, prompt, sign in (("corrupt", pair.corrupt, 1.0), ("clean", pair.clean, -1.0)):
        with model.exclusive_eval():
            head = prompt[:-1] if prefix.can_run_in_parts(model) else []
            state = prefix.extended(model, None, head)
            before = _greedy_continuation(model, state, prompt)
            with hooked(contrast.model, add_vector(contrast.model, vector, sign, len(prompt) - 1)):
                after = _greedy_continuation(model, state, prompt)
        texts = map(decode, (prompt[pair.shared_start :], before, after))
        found.append(Generation(pair.id, side, *texts))
    return found


def _greedy_continuation(model: ModelAdapter, state: Any, prompt: list[int]) -> list[int]:
    """`state` is the cache of all but the last token. Without one, each step runs all tokens."""
    plain: Any = model.hugging_face

    def step(ids: Tensor, cache: Any) -> Tensor:
        return plain(ids, past_key_values=cache, use_cache=cache is not None).logits

    tokens, limit = list(prompt), min(len(prompt) + N_NEW_TOKENS, model.max_positions + 1)
    with prefix.borrowed(state) as cache:
        while len(tokens) < limit and model.tokenizer.eos_token_id not in tokens[len(prompt) :]:
            ids = torch.tensor([tokens if cache is None else tokens[-1:]], device=model.device)
            forward = partial(step, ids, cache)
            tokens.append(int(model.readout(model.hidden(forward)[:, -1:]).argmax()))
    return tokens[len(prompt) :]
