"""One typed view of a language model, whichever library's class it is."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from sae_lens_transcoders.models import layout
from sae_lens_transcoders.models.points import (
    Hook,
    Point,
    PointSide,
    capture,
    uncompiled,
    users_hooks,
    without_users_hooks,
)

_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


@dataclass(frozen=True)
class Block:
    """One layer's parts, and the points around its MLP in the order in which a pass meets them."""

    layer: int
    module: nn.Module
    attention: nn.Module | None
    attention_norm: nn.Module | None
    attention_output_norm: nn.Module | None
    mlp_norm: nn.Module | None
    output_norm: nn.Module | None
    """A norm between the MLP and the residual stream, as in Gemma 2 and OLMo 2."""
    mlps: list[nn.Module]
    """One, or the routed experts and then the shared one, whose outputs add up to y."""
    is_parallel: bool
    """Whether the MLP reads the block's input, and not the stream after attention."""
    run_mlp: Callable[[Tensor], Tensor]
    """From x to y, outside a pass."""
    input: Point
    """The residual stream as it enters the block."""
    first_input: Point
    """The block's input as its first submodule receives it, after any hooks on `input`."""
    residual: Point
    """The residual stream from which x is made."""
    x: Point
    """The MLP's exact input, the norm's gain included."""
    y: Point
    """The (last) MLP's raw output."""
    normed_y: Point
    """y after any output norm. The model adds `residual_scale` times this to the stream."""


class CallInputs(NamedTuple):
    """What a call of the model was given, which hooks on activations cannot see."""

    tokens: Tensor | None = None
    attention_mask: Any = None
    n_cached: int = 0
    prompt_length: int | None = None
    """Known in Hugging Face's `generate`, where one call may hold any part of the sequence."""


OnStart = Callable[[CallInputs | None], None]


class ModelAdapter(ABC):
    """A decoder: an embedding, `blocks`, a final norm and an unembedding. `adapt` makes one.

    An adapter is cheap to make. The first to need a model's blocks finds them in a real forward
    pass (see `layout`), and leaves the result with the model for all later ones.
    """

    model: Any
    hugging_face: PreTrainedModel | None
    """The model that does the work. Only such a model can continue from a cached prefix."""
    name: str
    family: str | None
    """The `model_type` of its Hugging Face text config."""
    d_model: int
    vocabulary_size: int
    max_positions: int
    residual_scale: float = 1.0
    soft_cap: float | None
    embedding: nn.Module
    block_modules: Sequence[nn.Module]
    unembedding: nn.Module
    trunk: nn.Module
    """The parent of the blocks and the final norm."""

    @abstractmethod
    def logits(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, position, vocabulary). Right padding needs no mask: no real token sees it."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """As the model's library does by default, with or without BOS."""

    @abstractmethod
    def _hooks(self, hooks: Sequence[Hook]) -> AbstractContextManager[Any]:
        """Attach hooks by their names, for a block of code."""

    @abstractmethod
    def watch_calls(self, on_start: OnStart, on_end: Callable[..., None]) -> list[RemovableHandle]:
        """Have each forward pass announce its start, with its inputs, and its end."""

    @abstractmethod
    def _point(self, layer: int, path: str, side: PointSide) -> Point:
        """The input or output of a block (with an empty path) or of one of its parts."""

    @property
    def hook_points(self) -> dict[str, Any]:
        """TransformerLens's hook points by name; empty for a Hugging Face model."""
        return {}

    def require_unprocessed(self, block: Block) -> None:
        """Refuse weights that TransformerLens has rewritten in a way that changes x or y."""
        return

    @property
    def root(self) -> nn.Module:
        """The module that a bridge shares with the Hugging Face model inside it."""
        return self.hugging_face or self.model

    @property
    def n_layers(self) -> int:
        return len(self.block_modules)

    @property
    def revision(self) -> str | None:
        """The commit that `load_model` took from the hub."""
        return getattr(self.root, "hub_options", {}).get("revision")

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def special_ids(self) -> tuple[int | None, int | None, int | None]:
        """The pad, BOS and EOS ids. A model without a pad token is padded with EOS."""
        config = self.hugging_face and self.hugging_face.config.get_text_config()
        owner = getattr(self.model, "tokenizer", None) or config
        pad, bos, eos = (getattr(owner, f"{name}_token_id", None) for name in ("pad", "bos", "eos"))
        eos = eos[0] if isinstance(eos, list) else eos
        return eos if pad is None else pad, bos, eos

    @property
    def device(self) -> torch.device:
        return device_of(self.embedding)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations, which may be wider than the stored matrices."""
        weights = list(self.block_modules[0].parameters())
        return next((weight for weight in weights if weight.ndim == 1), weights[0]).dtype

    @property
    def has_hooks(self) -> bool:
        """Whether a user has hooks in place on any part of the model."""
        return any(any(users_hooks(part)) for part in (*self.trunk.children(), self.unembedding))

    @property
    def final_norm(self) -> nn.Module:
        name = self._layout.final_norm
        return self.trunk.get_submodule(name) if name else nn.Identity()

    def hidden(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run a pass up to the unembedding, and give its input (batch, position, d_model).

        A user's hook on the unembedding must see all positions. Then this gives the logits.
        """
        if any(users_hooks(self.unembedding)):
            return forward()
        return capture(forward, [Point(self.unembedding, "input")])[0]

    def readout(self, hidden: Tensor) -> Tensor:
        """The logits (..., vocabulary) for any part of `hidden`."""
        if any(users_hooks(self.unembedding)):
            return hidden
        logits, scale = self.unembedding(hidden), self._layout.logit_scale
        return layout.soft_capped(logits if scale == 1 else scale * logits, self.soft_cap)

    def unembedding_row(self, token: int | None) -> tuple[Tensor, Tensor]:
        """A logit's vector and bias, before any soft cap. None gives the mean over tokens."""
        unembedding: Any = self.unembedding
        rows = slice(None) if token is None else slice(token, token + 1)
        weight, bias = unembedding.weight[rows], getattr(unembedding, "bias", None)
        total = torch.stack([part.float().sum(0) for part in weight.split(4096)]).sum(0)
        bias = total.new_zeros(()) if bias is None else bias[rows].float().mean()
        return self._layout.logit_scale * total / len(weight), self._layout.logit_scale * bias

    def block(self, layer: int) -> Block:
        require_layer(layer, self.n_layers, self.name)
        module, names = self.block_modules[layer], self._layout.blocks[layer]
        body, point = layout.unwrapped(module), partial(self._point, layer)
        parts = ("attention", "attention_norm", "attention_output_norm", "mlp_norm", "output_norm")
        paths = {part: getattr(names, part) for part in parts}
        y = point(names.last_projection or names.mlps[-1], "output")
        return Block(
            layer,
            module,
            **{part: path and body.get_submodule(path) for part, path in paths.items()},
            is_parallel=names.is_parallel,
            mlps=[body.get_submodule(name) for name in names.mlps],
            run_mlp=partial(names.run_mlp, body),
            input=point("", "input"),
            first_input=point(names.attention_norm or names.attention or "", "input"),
            residual=point(names.mlp_norm or names.mlps[0], "input"),
            x=point(names.mlps[0], "input"),
            y=y,
            normed_y=point(names.output_norm, "output") if names.output_norm else y,
        )

    def remembered[T](self, name: str, make: Callable[[], T]) -> T:
        """Something that is made once for the model, and kept as an attribute of it."""
        attributes, key = vars(self.root), f"_sae_lens_transcoders_{name}"
        if key not in attributes:
            attributes.setdefault(key, make())
        return attributes[key]

    def cached[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Something that depends on the weights, and so is kept only as long as this adapter."""
        values = vars(self).setdefault("_cached", {})
        return values[key] if key in values else values.setdefault(key, make())

    @contextmanager
    def exclusive_eval(self) -> Iterator[None]:
        """For our own passes: no dropout, no compiled code, and one thread at a time."""
        with _LOCKS.setdefault(self.root, threading.RLock()), uncompiled():
            if set(self.remembered("hooking_threads", list)) - {threading.get_ident()}:
                raise RuntimeError(
                    "Another thread is inside `hooked` on this model, and its hooks would act here "
                    "too. Let the threads take turns, or give each a model of its own."
                )
            modes = {module: module.training for module in self.model.modules()}
            if was_training := any(modes.values()):
                self.model.eval()
            try:
                yield
            finally:
                if was_training:
                    self.model.train(modes[self.model])  # a bridge passes this on to hidden modules
                    for module, mode in modes.items():
                        module.training = mode

    @contextmanager
    def without_weight_gradients(self) -> Iterator[None]:
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        try:
            for weight in weights:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in weights:
                weight.requires_grad_(True)

    @contextmanager
    def hooked(self, hooks: Sequence[Hook]) -> Iterator[None]:
        """Keep a user's hooks in place. Like torch's, they act in every thread."""
        threads: list[int] = self.remembered("hooking_threads", list)
        with self.exclusive_eval():
            threads.append(threading.get_ident())
        try:
            with uncompiled(), self._hooks(hooks):
                yield
        finally:
            threads.pop()

    @cached_property
    def _layout(self) -> layout.ModelLayout:
        return self.remembered("layout", self._read_layout)

    @torch.no_grad()
    def _read_layout(self) -> layout.ModelLayout:
        with self.exclusive_eval(), without_users_hooks(self.root):
            recording = layout.Recording(
                self.logits, self.trunk, self.block_modules, self.unembedding
            )
        try:
            return layout.read(recording, self.residual_scale, self.soft_cap)
        except ValueError as error:
            raise ValueError(f"This {self.family} model is not supported: {error}.") from None


def device_of(module: nn.Module) -> torch.device:
    """Where its first weights compute. Those that `device_map` offloads are on the meta device."""
    if not (weight := next(module.parameters())).is_meta:
        return weight.device
    hooks: list[Any] = [getattr(part, "_hf_hook", None) for part in module.modules()]
    return next(torch.device(h.execution_device) for h in hooks if getattr(h, "offload", False))


def require_layer(layer: int, n_layers: int, model_name: str) -> None:
    if not 0 <= layer < n_layers:
        raise ValueError(f"{model_name} has layers 0 to {n_layers - 1}, and no layer {layer}.")
