"""Prompts that are given to a function directly: token ids, text or conversations."""

from collections.abc import Mapping, Sequence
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
    prompts: Prompts, model: ModelAdapter, template_date: str | None = None
) -> tuple[Tensor, Tensor | None]:
    """Token ids (batch, position), and their attention mask unless they were given as an array.

    Plain text is tokenised as the model's own call would do it. A conversation goes through the
    chat template, and nothing is added to text that the template has already rendered.
    """
    if hasattr(prompts, "ndim"):
        ids, mask = torch.atleast_2d(torch.as_tensor(prompts)), None
    else:
        rows = [_ids(one, model, template_date) for one in _each(prompts)]
        ids = pad_sequence(rows, batch_first=True)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise ValueError(
            f"Token ids are integers (batch, position), not {ids.dtype} {tuple(ids.shape)}."
        )
    is_given_as_ids = mask is not None and bool(mask.all()) and _is_ids(_each(prompts)[0])
    return ids, None if is_given_as_ids else mask


def _each(prompts: Any) -> Sequence[Any]:
    is_turns = is_list_of_turns(prompts) and not any("messages" in one for one in prompts)
    is_one = isinstance(prompts, str | Mapping) or is_turns or _is_ids(prompts)
    return [prompts] if is_one else prompts


def _is_ids(prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple) and all(isinstance(one, int) for one in prompt)
    return is_list or isinstance(prompt, Tensor)


def _ids(prompt: Any, model: ModelAdapter, template_date: str | None) -> Tensor:
    if isinstance(prompt, str) and not is_rendered(prompt):
        prompt = model.tokenize(prompt)
    elif not _is_ids(prompt):
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        row = Row.of("The prompt", {"messages": fields} if isinstance(fields, list) else fields)
        with naming(row):
            prompt = read_document(row, pair_template(model.tokenizer, template_date)).tokens
    if not len(prompt):
        raise ValueError("A prompt is empty.")
    return torch.as_tensor(prompt)
