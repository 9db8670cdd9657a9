"""An adapter for each class of model: Hugging Face's, TransformerBridge and HookedTransformer."""

import inspect
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, cast

import torch
import transformers
from sae_lens.load_model import HookedProxyLM
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoTokenizer, GenerationMixin, PreTrainedConfig, PreTrainedModel

from sae_lens_transcoders.models.adapter import Block, CallInputs, ModelAdapter, OnStart
from sae_lens_transcoders.models.layout import unwrapped
from sae_lens_transcoders.models.points import Hook, Point, PointSide

_GENERATE = inspect.unwrap(GenerationMixin.generate).__code__


def adapt(model: nn.Module) -> ModelAdapter:
    """The adapter for a TransformerBridge, a HookedTransformer or a Hugging Face language model."""
    model = getattr(model, "_orig_mod", model)  # inside the wrapper that `torch.compile` returns
    if isinstance(model, TransformerBridge):
        return _BridgeAdapter(model, cast(PreTrainedModel, model.original_model))
    if isinstance(
        plain := model.model if isinstance(model, HookedProxyLM) else model, PreTrainedModel
    ):
        return _HuggingFaceAdapter(model, plain)
    if hasattr(model, "W_E"):
        return _HookedTransformerAdapter(model)
    raise ValueError(f"A {type(model).__name__} is not a language model: see `load_model`.")


def find_blocks(model: nn.Module, config: PreTrainedConfig) -> str:
    """The path of the list that has one module for each layer of the text model."""
    n_layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    for path, module in () if config.is_encoder_decoder else model.named_modules():
        is_text = not re.search("vis|audio", path)
        if isinstance(module, nn.ModuleList) and len(module) == n_layers and is_text:
            return path
    raise ValueError(f"This {config.model_type} model is not supported: it is not a decoder.")


def max_positions(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def family_of_class(class_name: str | None) -> str | None:
    config_class = getattr(getattr(transformers, class_name or "", None), "config_class", None)
    return config_class and config_class().get_text_config().model_type


class _HuggingFaceAdapter(ModelAdapter):
    """A hook's name is a module's path, for its output. Ours end in ":input" or ":output"."""

    hugging_face: PreTrainedModel

    def __init__(self, model: nn.Module, plain: PreTrainedModel) -> None:
        self.model, self.hugging_face, config = model, plain, plain.config.get_text_config()
        self.name, self.family = plain.config.name_or_path or "", config.model_type
        self.d_model, self.max_positions = config.hidden_size, max_positions(config)
        self.vocabulary_size = config.vocab_size
        self.residual_scale = getattr(config, "residual_multiplier", 1.0)
        self.soft_cap = getattr(
            config, "final_logit_softcapping", getattr(config, "logits_soft_cap", None)
        )
        self._path = self.remembered("blocks", partial(find_blocks, plain, plain.config))
        self.trunk = plain.get_submodule(self._path.rpartition(".")[0])
        self.block_modules = list(plain.get_submodule(self._path).children())
        self.embedding = plain.get_input_embeddings()
        self.unembedding = plain.get_output_embeddings()

    @property
    def tokenizer(self) -> Any:
        if (tokenizer := getattr(self.model, "tokenizer", None)) is not None:
            return tokenizer
        if not self.name:
            raise ValueError(
                "The model has no tokenizer and no name to find one by: set `.tokenizer`."
            )
        options = getattr(self.model, "hub_options", {})
        return self.remembered(
            "tokenizer", partial(AutoTokenizer.from_pretrained, self.name, **options)
        )

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, verbose=False)["input_ids"]

    def logits(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        tokens, options = tokens.to(self.device), {}
        if mask is not None:
            # As in generation, a row's positions count from its first real token.
            mask = mask.to(tokens)
            options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
        return self.hugging_face(tokens, use_cache=False, **options).logits

    @contextmanager
    def _hooks(self, hooks: Sequence[Hook]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, hook in hooks:
                path, _, side = name.partition(":")
                module = self.hugging_face.get_submodule(path)
                call = partial(hook, hook=module)
                stack.enter_context(
                    Point(module, side).attach(call, all_threads=True)  # type: ignore[arg-type]
                    if side
                    else module.register_forward_hook(lambda _, __, output, call=call: call(output))
                )
            yield

    def watch_calls(self, on_start: OnStart, on_end: Callable[..., None]) -> list[RemovableHandle]:
        base = getattr(self.hugging_face.base_model, "decoder", self.hugging_face.base_model)
        return [
            base.register_forward_pre_hook(partial(_at_model, on_start), with_kwargs=True),
            base.register_forward_hook(on_end, always_call=True),
        ]

    def _point(self, layer: int, path: str, side: PointSide) -> Point:
        block = self.block_modules[layer]
        module = unwrapped(block).get_submodule(path) if path else block
        return Point(module, side, f"{self._path}.{layer}.{path}".rstrip(".") + f":{side}")


def _at_model(on_start: OnStart, _: Any, args: Any, kwargs: Any = None) -> None:
    kwargs = kwargs or {}
    cache = _cache_in(kwargs)
    n_cached = 0 if cache is None else int(cache.get_seq_length())
    tokens = args[0] if args else kwargs.get("input_ids")
    on_start(CallInputs(tokens, kwargs.get("attention_mask"), n_cached, _prompt_length(cache)))


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))  # renamed in transformers 5.24


def _prompt_length(cache: Any) -> int | None:
    """Of the `generate` that owns this cache, if any.

    It may feed the prompt in chunks, or together with guessed tokens, and tells the model neither.
    So we look at its own variables.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _GENERATE:
        frame = frame.f_back
    variables = {} if frame is None else frame.f_locals
    if cache is None or _cache_in(variables.get("model_kwargs", {})) is not cache:
        return None
    mask = variables["kwargs"].get("attention_mask")  # which also covers a cache that was given
    return (variables["inputs_tensor"] if mask is None else mask).shape[1]


class _LensAdapter(ModelAdapter):
    """TransformerLens's classes have named hook points, and weights that it may have rewritten."""

    @cached_property
    def hook_points(self) -> dict[str, Any]:
        return self.model.hook_dict

    def tokenize(self, text: str) -> list[int]:
        return self.model.to_tokens(text, truncate=False)[0].tolist()

    def logits(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        tokens = tokens.to(self.device)
        # Without a mask, TransformerLens may take a leading BOS for padding.
        mask = torch.ones_like(tokens) if mask is None else mask.to(tokens)
        return self.model(tokens, attention_mask=mask)

    def _hooks(self, hooks: Sequence[Hook]) -> AbstractContextManager[Any]:
        return self.model.hooks(fwd_hooks=list(hooks))

    def _point(self, layer: int, path: str, side: PointSide) -> Point:
        block = self.block_modules[layer]
        module = unwrapped(block).get_submodule(path) if path else block
        if (point := self._hook_point(block, module, side)) is None:
            return Point(module, side)
        # An SAE that is attached here has taken the hook point's place, and has no name.
        return Point(point, name=point.name if isinstance(point, HookPoint) else None)

    def _hook_point(self, block: Any, module: object, side: PointSide) -> Any:
        return getattr(module, "hook_in" if side == "input" else "hook_out", None)

    @torch.no_grad()
    def _require_unchanged(self, block: Block, is_folded: bool) -> None:
        """Judge by the weights: TransformerLens's flags say only what was asked for."""
        if is_folded:
            raise ValueError(
                "The model's norm gains are folded away, which changes the MLP's input."
            )
        rows = getattr(block.mlps[0], "W_out", torch.ones(1, 1)).flatten(0, -2)[:64].float()
        # Centred rows sum to rounding noise, and other rows to about their norm.
        if rows.sum(1).norm() < 0.05 * rows.norm():
            raise ValueError(
                "The model's writing weights are centred, which changes the MLP's output."
            )


class _BridgeAdapter(_LensAdapter, _HuggingFaceAdapter):  # type: ignore[misc]
    """A bridge replaces the parts of a Hugging Face model, in place, by ones with hook points."""

    def require_unprocessed(self, block: Block) -> None:
        if self.model._weights_processed:
            gain = getattr(block.mlp_norm, "weight", None)
            # Qwen3.5 and Gemma store the gain less one.
            is_folded = gain is not None and bool((gain == 1).all() or (gain == 0).all())
            self._require_unchanged(block, is_folded)


class _HookedTransformerAdapter(_LensAdapter):
    def __init__(self, model: Any) -> None:
        self.model = self.trunk = model
        self.hugging_face, cfg = None, model.cfg
        self.name, self.family = cfg.model_name, family_of_class(cfg.original_architecture)
        self.d_model, self.max_positions = cfg.d_model, cfg.n_ctx
        self.vocabulary_size = cfg.d_vocab
        self.soft_cap = max(0, cfg.output_logits_soft_cap)
        self.embedding, self.unembedding = model.embed, model.unembed
        self.block_modules = model.blocks

    def require_unprocessed(self, block: Block) -> None:
        self._require_unchanged(block, str(self.model.cfg.normalization_type).endswith("Pre"))

    def watch_calls(self, on_start: OnStart, on_end: Callable[..., None]) -> list[RemovableHandle]:
        tokens: dict[int, Tensor] = {}  # by thread
        at_block = partial(_at_first_block, tokens, on_start)
        return [
            self.embedding.register_forward_pre_hook(partial(_at_embedding, tokens)),
            self.block_modules[0].register_forward_pre_hook(at_block, with_kwargs=True),
            self.block_modules[-1].register_forward_hook(partial(_at_last_block, on_start)),
        ]

    def _hook_point(self, block: Any, module: object, side: PointSide) -> Any:
        if side == "input" and module is block:
            return getattr(block, "hook_resid_pre", None)
        if side == "output" and module is getattr(block, "ln2_post", block.mlp):
            return block.hook_mlp_out
        return super()._hook_point(block, module, side)


def _at_embedding(tokens: dict[int, Tensor], _: Any, args: Any) -> None:
    tokens[threading.get_ident()] = args[0]


def _at_last_block(on_start: OnStart, *_: Any) -> None:
    on_start(None)  # a call with `start_at_layer` skips the start, and must not inherit our inputs


def _at_first_block(
    tokens: dict[int, Tensor], on_start: OnStart, _: Any, __: Any, kwargs: Any
) -> None:
    cache = kwargs.get("past_kv_cache_entry")
    n_cached = 0 if cache is None else cache.past_keys.shape[1]
    own = tokens.pop(threading.get_ident(), None)
    on_start(CallInputs(own, kwargs.get("attention_mask"), n_cached))
