"""Find a block's heads and neurons, which are the inputs of its parts' last linear layers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from sae_lens_transcoders.models.adapter import Block, ModelAdapter, device_of
from sae_lens_transcoders.models.layout import unwrapped
from sae_lens_transcoders.models.points import Point, without_users_hooks


class InnerParts(NamedTuple):
    output_projection: nn.Module | None
    n_heads: int
    down_projection: nn.Module | None
    """None for a mixture of experts."""

    def head_writes(self, heads: Tensor) -> Tensor:
        """(heads, d_model): what each head's slice of (heads x d_head,) becomes, less the bias."""
        assert self.output_projection is not None
        masks = F.pad(torch.eye(self.n_heads), (0, 0, 1, 0))
        inputs = (masks[:, :, None] * heads.view(self.n_heads, -1)).flatten(1)
        dtype = next(self.output_projection.parameters()).dtype
        outputs = self.output_projection(inputs.to(device_of(self.output_projection), dtype))
        return (outputs[1:].float() - outputs[0]).cpu()


def inner_parts(model: ModelAdapter) -> list[InnerParts]:
    """By layer. They are found once, in a real pass."""
    found = model.remembered("inner_parts", partial(_find, model))
    return [
        InnerParts(_below(block, out), n_heads, _below(block, down))
        for block, (out, n_heads, down) in zip(model.block_modules, found, strict=True)
    ]


def _below(block: nn.Module, path: str | None) -> nn.Module | None:
    return None if path is None else block.get_submodule(path)


def linears(module: nn.Module) -> dict[nn.Module, str]:
    """Each linear layer below a module, by its own name and not that of a bridge's wrapper."""
    return {
        child: path.removesuffix("._original_component").rpartition(".")[2]
        for path, child in module.named_modules()
        if isinstance(child, nn.Linear | Conv1D)
    }


def has_experts(block: Block) -> bool:
    return any("expert" in path for mlp in block.mlps for path, _ in mlp.named_modules())


@torch.no_grad()
def _find(model: ModelAdapter) -> list[tuple[str | None, int, str | None]]:
    blocks, fired = list(map(model.block, range(model.n_layers))), list[nn.Module]()
    with model.exclusive_eval(), without_users_hooks(model.root), ExitStack() as stack:
        for module in (one for block in blocks for one in linears(block.module)):
            stack.enter_context(Point(module).attach(partial(lambda m, _: fired.append(m), module)))
        patterns = watch_attention(model, stack)
        model.hidden(partial(model.logits, torch.tensor([[1, 2]])))
    found = []
    for block in blocks:
        paths = {module: path for path, module in block.module.named_modules()}
        in_attention = linears(block.attention) if block.attention else {}
        own = [module for module in fired if module in paths]
        out, down = (
            next((paths[m] for m in reversed(own) if (m in in_attention) == wanted), None)
            for wanted in (True, False)
        )
        n_heads = len(patterns.get(block.layer, ()))
        n_heads = n_heads or getattr(unwrapped(block.attention or block.module), "num_v_heads", 1)
        found.append((out, n_heads, None if has_experts(block) else down))
    return found


def watch_attention(model: ModelAdapter, stack: ExitStack) -> dict[int, Tensor]:
    """In the next pass, this fills with each softmax layer's pattern (heads, keys).

    That is the first row's, at its last token. A sliding window has only the last keys.
    """
    patterns, watching = dict[int, Tensor](), stack.enter_context(ExitStack())

    def start(layer: int, attention: nn.Module, _: Tensor) -> None:
        # gpt-oss's softmax has a last column for a learned sink, which is no key.
        keys = slice(-1 if hasattr(unwrapped(attention), "sinks") else None)
        watching.enter_context(_LastQuery(lambda own: patterns.update({layer: own[:, keys]})))

    for layer in range(model.n_layers):
        if (attention := model.block(layer).attention) is not None:
            stack.enter_context(Point(attention, "input").attach(partial(start, layer, attention)))
            stack.enter_context(Point(attention).attach(lambda _: watching.close()))
    return patterns


class _LastQuery(TorchFunctionMode):
    """Watches torch's calls for a fused attention or a softmax."""

    def __init__(self, keep: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._keep = keep

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.scaled_dot_product_attention:
            self._keep(_last_pattern(*args, **(kwargs or {})).cpu())
        elif func.__name__ == "softmax" and result.ndim == 4:
            self._keep(result[0, :, -1].detach().float().cpu())
        return result


def _last_pattern(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_: Any,
    **options: Any,
) -> Tensor:
    keys, scale = key[0].detach().float(), options.get("scale") or query.shape[-1] ** -0.5
    queries = query[0, :, -1].detach().float().unflatten(0, (len(keys), -1))
    scores = scale * (queries @ keys.mT).flatten(0, 1)
    if attn_mask is not None:
        mask = attn_mask[0, :, -1]
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1)
