"""What the model says on a pair's two prompts, with and without the vector."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sae_lens_transcoders.data.pairs import Pair
from sae_lens_transcoders.decisions.contrast import Contrast
from sae_lens_transcoders.decisions.vector import Vector, add_vector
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


def generations(contrast: Contrast, vector: Vector, pair: Pair) -> list[Generation]:
    model, tokenizer, found = contrast.adapter, contrast.tokenizer, []
    for side, prompt, sign in (("corrupt", pair.corrupt, 1.0), ("clean", pair.clean, -1.0)):
        hooks = add_vector(contrast.model, vector, torch.tensor([0, sign]))
        n_new = min(N_NEW_TOKENS, model.max_positions - len(prompt) + 1)
        with model.measuring(), hooked(contrast.model, hooks):
            rows = _greedy_continuation(model, torch.tensor([prompt] * 2), n_new).tolist()
        before, after = (tokenizer.decode(_up_to(row, tokenizer.eos_token_id)) for row in rows)
        text = tokenizer.decode(prompt[pair.shared_start :])
        found.append(Generation(pair.id, side, text, before, after))
    return found


@torch.no_grad()
def _greedy_continuation(model: ModelAdapter, prompts: Tensor, n_tokens: int) -> Tensor:
    """(batch, n_tokens), whatever sampling the model's own generation config asks for."""
    plain: Any = model.hugging_face
    new, cache = [prompts], DynamicCache(config=plain.config)
    for _ in range(n_tokens):
        hidden = model.hidden(
            partial(plain, new[-1].to(model.device), past_key_values=cache, use_cache=True)
        )
        new.append(model.readout(hidden[:, -1:]).argmax(-1).cpu())
    return torch.cat(new[1:], dim=1)


def _up_to(tokens: list[int], end: int | None) -> list[int]:
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens
