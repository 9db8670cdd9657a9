"""Prompts that are given to a function directly: token ids, text or conversations."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sae_lens_transcoders.data.documents import is_rendered, naming, read_document
from sae_lens_transcoders.data.pairs import pair_template
from sae_lens_transcoders.data.rows import Row
from sae_lens_transcoders.data.shapes.columns import is_list_of_turns
from sae_lens_transcoders.models.adapter import ModelAdapter

Prompts = Tensor | str | Mapping[str, Any] | Sequence[Any]
"""Token ids, a text, a list of messages, a row with `messages` and `tools`, or a list of these."""


def tokenize(
    prompts: Prompts, model: ModelAdapter, template_date: str | None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask, both (batch, position). Token ids may bring a `mask`.

    Plain text is tokenised as the model's own call would do it. A conversation goes through the
    chat template, and nothing is added to text that the template has already rendered.
    """
    if isinstance(prompts, Mapping) and hasattr(prompts.get("input_ids"), "ndim"):
        prompts, mask = prompts["input_ids"], prompts.get("attention_mask", mask)
    each = _each(prompts)
    rows = [_ids(one, model, template_date) for one in each]
    ids = pad_sequence(rows, batch_first=True)
    if not all(map(_is_ids, each)) and mask is not None:
        raise ValueError("`attention_mask` goes with token ids, not with text.")
    if mask is None:
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        if any(map(_is_ids, each)):
            _refuse_left_padding(ids, *model.special_ids)
            mask = mask * unpadded(ids, *model.special_ids)
    if (mask := torch.atleast_2d(torch.as_tensor(mask))).shape != ids.shape:
        raise ValueError(f"The mask is {tuple(mask.shape)}, and the tokens {tuple(ids.shape)}.")
    return ids, mask


def tokenize_one(prompt: Prompts, model: ModelAdapter, template_date: str | None) -> Tensor:
    """(1, position), without padding."""
    ids, mask = tokenize(prompt, model, template_date)
    if len(ids) != 1:
        raise ValueError(f"Give one prompt, not {len(ids)}.")
    return ids[mask.bool().cpu()][None]


def token_id(tokenizer: Any, token: str | int) -> int:
    if not isinstance(token, str):
        token = operator.index(token)
        if not 0 <= token < len(tokenizer):
            raise ValueError(f"Token ids are 0 to {len(tokenizer) - 1}, not {token}.")
        return token
    ids = tokenizer(token, add_special_tokens=False)["input_ids"]
    if len(ids) == 1:
        return ids[0]
    if token in (vocabulary := tokenizer.get_vocab()):  # Mistral's control tokens
        return vocabulary[token]
    pieces = [tokenizer.decode([piece]) for piece in ids]
    raise ValueError(f"{token!r} is not one token of this model, but {pieces}.")


def unpadded(tokens: Tensor, pad: int | None, bos: int | None, eos: int | None) -> Tensor:
    """(batch, position): the real tokens, as far as the ids alone can tell."""
    is_pad = tokens.cpu() == (-1 if pad is None else pad)
    trailing = is_pad.flip(1).cummin(1).values.flip(1)
    trailing[:, 0] = False
    if pad == eos and trailing.sum(1).min() == 1:  # every row ends in it, so the first one is real
        trailing &= trailing.cumsum(1) > 1
    return ~trailing if pad in (bos, eos) else ~(trailing | is_pad.cummin(1).values)


def _refuse_left_padding(tokens: Tensor, pad: int | None, bos: int | None, eos: int | None) -> None:
    """It cannot be inferred in general, since the pad token is often BOS too."""
    n_leading = (tokens == (-1 if pad is None else pad)).cummin(1).values.sum(1)
    if n_leading.any() and not (pad in (bos, eos) and (n_leading == 1).all()):
        raise ValueError(
            "A row starts with padding. Take it off, or give `read_features` an `attention_mask`."
        )


def _each(prompts: Any) -> Sequence[Any]:
    is_turns = is_list_of_turns(prompts) and not any("messages" in one for one in prompts)
    is_one = isinstance(prompts, str | Mapping) or is_turns or _is_ids(prompts)
    is_one = is_one or not isinstance(prompts, Iterable)
    return [prompts] if is_one else list(prompts)


def _is_ids(prompt: Any) -> bool:
    """Whether it is one row of token ids."""
    if hasattr(prompt, "ndim"):
        return prompt.shape[:-1] in ((), (1,))
    is_number = (isinstance(one, int) or getattr(one, "ndim", 1) == 0 for one in prompt)
    return isinstance(prompt, list | tuple) and all(is_number)


def _ids(prompt: Any, model: ModelAdapter, template_date: str | None) -> Tensor:
    if isinstance(prompt, str) and not is_rendered(prompt):
        prompt = model.tokenize(prompt)
    elif not _is_ids(prompt):
        row = Row.of("The prompt", {"prompt": prompt} if isinstance(prompt, str) else prompt)
        with naming(row):
            prompt = read_document(row, pair_template(model.tokenizer, template_date)).tokens
    if not (ids := torch.as_tensor(prompt).flatten().cpu()).numel() or ids.is_floating_point():
        raise ValueError("A prompt is empty, or its token ids are not integers.")
    if ids.min() < 0 or ids.max() >= model.vocabulary_size:
        raise ValueError(
            f"Token ids are 0 to {model.vocabulary_size - 1}, not {ids.min()} to {ids.max()}."
        )
    return ids.long()
