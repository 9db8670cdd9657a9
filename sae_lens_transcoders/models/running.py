"""Run any of the three kinds of model the same way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sae_lens_transcoders.models.parts import Model, config_of, device_of, hugging_face_model
from sae_lens_transcoders.models.sites import Site

Hook = tuple[str, Callable[..., Tensor | None]]
"""A TransformerLens hook. On a Hugging Face model, the name is a module's and means its output."""


class StopForward(Exception):
    """Raised by a hook to skip the rest of the model."""


@contextmanager
def hooked(model: Model, hooks: Sequence[Hook]) -> Iterator[Model]:
    """Keep hooks in place for a block, such as a call of `generate`, on any kind of model.

    A hook is a name and a function of `(activations, hook)`, which may return new activations.
    Those of this package are (batch, position, d_model).
    """
    with ExitStack() as stack:
        if (plain := hugging_face_model(model)) is None:
            stack.enter_context(model.hooks(fwd_hooks=list(hooks)))
        else:
            for name, hook in hooks:
                module = plain.get_submodule(name)
                stack.enter_context(module.register_forward_hook(partial(_as_torch_hook, hook)))
        yield model


def _as_torch_hook(hook: Callable[..., Any], module: nn.Module, _: Any, output: Tensor) -> Any:
    return hook(output, hook=module)


@contextmanager
def without_dropout(model: Model) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def max_positions(model: Model) -> int:
    config = config_of(model)
    return model.cfg.n_ctx if config is None else config.get_text_config().max_position_embeddings


def as_batch(tokens: Tensor | list[int]) -> Tensor:
    """(batch, position), also from one row."""
    if isinstance(tokens, str):
        raise ValueError("Give token ids, not text.")
    return torch.atleast_2d(torch.as_tensor(tokens))


def logits_of(model: Model, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
    """(batch, position, vocabulary). Padding on the right needs no mask: no real token sees it."""
    if (plain := hugging_face_model(model)) is not None:
        tokens = tokens.to(device_of(plain))
        mask = None if mask is None else mask.to(tokens.device)
        # As in generation, a row's positions count from its first real token.
        places = {} if mask is None else {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
        return plain(tokens, attention_mask=mask, use_cache=False, **places).logits
    tokens = tokens.to(model.cfg.device)
    # Without a mask, TransformerLens may take a leading BOS for padding.
    return model(
        tokens, attention_mask=torch.ones_like(tokens) if mask is None else mask.to(tokens)
    )


class MlpInput(NamedTuple):
    x: Tensor
    """(batch, position, d_model)"""
    residual_norm: Tensor
    """(batch, position): the norm of the residual stream from which x was made."""


def watch_residual_norm(site: Site, listener: Callable[[Tensor], None]) -> Any:
    return site.norm.register_forward_pre_hook(
        lambda _, args: listener(args[0].float().norm(dim=-1))
    )


@torch.no_grad()
def mlp_inputs(
    forward: Callable[[Tensor], Any], sites: Sequence[Site], tokens: Tensor
) -> list[MlpInput]:
    """The input of each site, in rising order of layer; `forward` stops before the last MLP."""
    inputs: list[Tensor] = []
    norms: list[Tensor] = []

    def record(seen: list[Tensor], value: Tensor) -> None:
        seen.append(value)
        if len(inputs) == len(norms) == len(sites):
            raise StopForward

    with ExitStack() as stack, suppress(StopForward):
        for site in sites:
            stack.enter_context(watch_residual_norm(site, partial(record, norms)))
            stack.enter_context(site.watch_x(partial(record, inputs)))
        forward(tokens)
    if len(inputs) < len(sites):
        raise ValueError("A transcoder's input hook does not fire in this model.")
    return [MlpInput(*pair) for pair in zip(inputs, norms, strict=True)]


@torch.no_grad()
def greedy_continuation(model: PreTrainedModel, prompts: Tensor, n_tokens: int) -> Tensor:
    """(batch, n_tokens), whatever sampling the model's own generation config asks for."""
    new, cache = [prompts.to(device_of(model))], None
    for _ in range(n_tokens):
        output = model(new[-1], past_key_values=cache, use_cache=True, logits_to_keep=1)
        new.append(output.logits.argmax(-1).to(device_of(model)))
        cache = output.past_key_values
    return torch.cat(new[1:], dim=1)
