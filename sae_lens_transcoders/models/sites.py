"""Find the place in a model where a transcoder reads and writes, or say why there is none.

At an MLP's site, x is the exact input of the MLP module, the norm's gain included, and y is its raw
output, before any residual multiplier.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from sae_lens import Transcoder
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from sae_lens.util import extract_layer_from_tlens_hook_name
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformers import PreTrainedModel

from sae_lens_transcoders.models.architectures import (
    ARCHITECTURES,
    bridge_hooks,
    layer_named,
    names_mlp_site,
    residual_write_hook,
)
from sae_lens_transcoders.models.identity import ALLOWING_CALL, ModelIdentity
from sae_lens_transcoders.models.parts import (
    Model,
    adds_raw_output,
    architecture_of,
    blocks_of,
    config_of,
    hugging_face_model,
    model_type_of,
    name_of,
    require_layer,
    underlying_model,
)
from sae_lens_transcoders.suggestions import did_you_mean


@dataclass(frozen=True)
class Site:
    layer: int
    d_model: int
    norm: nn.Module
    """The norm before the MLP; its input is the residual stream."""
    mlp: nn.Module
    x_point: HookPoint | None
    """The hook point that carries x, if there is one."""
    early_hook: str
    """A hook that fires before x exists."""
    y_hook: str
    residual_scale: float
    """What y is multiplied by as it is added to the residual stream."""

    def x_in(self, heard: list[Tensor]) -> Tensor:
        """Takes x from what `watch_x` has heard by the time of y."""
        if not heard:
            raise ValueError(
                f"The transcoder's input, {getattr(self.x_point, 'name', 'x')}, does not fire "
                f"between the attention and the MLP's output in layer {self.layer}."
            )
        return heard.pop()

    def watch_x(self, listener: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `listener` with x, as the hooks that are in place by now leave it."""
        if self.x_point is not None:
            return self.x_point.register_forward_hook(lambda _, __, x: listener(x))
        return self.mlp.register_forward_pre_hook(lambda _, args: listener(args[0]))


def output_norm_after(model: Model, site: Site) -> nn.Module | None:
    """The norm that the site's y has yet to pass on its way to the residual stream, if any."""
    plain = underlying_model(model)
    names = None if plain is None else ARCHITECTURES.get(plain.config.model_type)
    if plain is None or names is None or names.output_norm is None:
        return None
    is_raw = site.y_hook == mlp_site(model, site.layer).y_hook
    return blocks_of(plain)[site.layer].get_submodule(names.output_norm) if is_raw else None


def layer_of(transcoder: Transcoder) -> int | None:
    """The layer that its metadata names."""
    return layer_in(transcoder.cfg.metadata)


def layer_in(metadata: Any) -> int | None:
    return extract_layer_from_tlens_hook_name(metadata.get("hook_name") or "")


def mlp_site(model: Model, layer: int) -> Site:
    """The site of one MLP, in a model whose weights are as they were trained."""
    if (plain := hugging_face_model(model)) is not None:
        return _hugging_face_site(plain, layer)
    site = _lens_site(model, layer)
    if (config := config_of(model)) is not None:
        architecture_of(config)
    elif model.cfg.use_normalization_before_and_after:
        raise ValueError(f"{name_of(model)} norms its MLPs' output, so y has no hook.")
    _require_unprocessed(model, site)
    return site


def write_site(model: Model, layer: int) -> Site:
    """`mlp_site`, but with y after any norm, so that it adds to the residual stream linearly."""
    site, config = mlp_site(model, layer), config_of(model)
    if config is None or (names := architecture_of(config)).output_norm is None:
        return site
    if hugging_face_model(model) is None:
        return replace(site, y_hook=_hooks_of(model, layer)[residual_write_hook(layer)].name)
    return replace(site, y_hook=f"{names.blocks}.{layer}.{names.output_norm}")


def site_of(model: Model, transcoder: Transcoder) -> Site:
    """The site that the transcoder's metadata names, checked against the model."""
    metadata = transcoder.cfg.metadata
    if (layer := layer_of(transcoder)) is None:
        raise ValueError(
            f"The transcoder's hook name ({metadata.hook_name!r}) names no layer. "
            'Set one, as in `transcoder.cfg.metadata.hook_name = "blocks.8.mlp"`.'
        )
    try:
        if names_mlp_site(
            metadata.hook_name, metadata.hook_name_out, lambda: adds_raw_output(model)
        ):
            site = mlp_site(model, layer)
        else:
            site = _site_between_hooks(model, layer, metadata.hook_name, metadata.hook_name_out)
        if (transcoder.cfg.d_in, transcoder.cfg.d_out) != (site.d_model, site.d_model):
            raise ValueError(
                f"The transcoder maps width {transcoder.cfg.d_in} to {transcoder.cfg.d_out}, "
                f"but {name_of(model)} has width {site.d_model}."
            )
    except ValueError as error:
        call = ModelIdentity.from_metadata(metadata).loading_call
        raise ValueError(f"{error} Load the transcoder's own model with {call}.") from None
    require_own_model(model, transcoder)
    return site


def require_own_model(model: Model, transcoder: Transcoder, remedy: str = ALLOWING_CALL) -> None:
    own = ModelIdentity.from_metadata(transcoder.cfg.metadata)
    own.require(model, (layer_of(transcoder) or 0) + 1, "The transcoder", remedy)


def require_own_decoder(metadata: Any) -> None:
    """SAELens lists a cross-layer transcoder by layer, with each feature's decoders added up."""
    if (own := metadata.get("neuronpedia_id")) and own in _summed_ids():
        raise ValueError(
            "This is one layer of a cross-layer transcoder whose decoders SAELens has summed, so "
            "its output stands for no one MLP. Only `read_features` and `profile_features` take it."
        )


def _summed_ids() -> list[str | None]:
    """Of all that tells such a release apart, only its Neuronpedia ids reach the metadata."""
    releases = get_pretrained_saes_directory().values()
    summed = (one for one in releases if one.conversion_func == "mntss_clt_layer_transcoder")
    return [name for one in summed for name in one.neuronpedia_id.values()]


def _residual_scale(model: Model) -> float:
    return getattr(config_of(model), "residual_multiplier", 1.0)


def _hugging_face_site(model: PreTrainedModel, layer: int) -> Site:
    names = architecture_of(model.config)
    require_layer(layer, len(blocks_of(model)), name_of(model))
    norm, mlp = (f"{names.blocks}.{layer}.{name}" for name in (names.norm, names.mlp))
    d_model = model.config.get_text_config().hidden_size
    modules = model.get_submodule(norm), model.get_submodule(mlp)
    return Site(layer, d_model, *modules, None, norm, mlp, _residual_scale(model))


def _lens_site(model: Model, layer: int) -> Site:
    require_layer(layer, model.cfg.n_layers, name_of(model))
    block = model.blocks[layer]
    if isinstance(model, TransformerBridge):
        early_hook, y_hook = "ln1.hook_in", bridge_hooks(layer, model_type_of(model))[1]
        mlp = getattr(block, y_hook.split(".")[2])
    else:
        early_hook, y_hook, mlp = "ln1.hook_scale", residual_write_hook(layer), block.mlp
    x_point = getattr(mlp, "hook_in", None)
    early_hook = f"blocks.{layer}.{early_hook}"
    return Site(
        layer,
        model.cfg.d_model,
        block.ln2,
        mlp,
        x_point,
        early_hook,
        y_hook,
        _residual_scale(model),
    )


def _hooks_of(model: Model, layer: int) -> dict[str, Any]:
    """With a block's older names too, which TransformerLens 3's bridge leaves out."""
    hooks, block = model.hook_dict, f"blocks.{layer}."
    aliases = getattr(model.blocks[layer], "hook_aliases", {}).items()
    return {
        block + old: hooks[f"{block}{new}"] for old, new in aliases if f"{block}{new}" in hooks
    } | hooks


def _site_between_hooks(model: Model, layer: int, x_name: str, y_name: str | None) -> Site:
    """A site that is not ours, such as Gemma Scope's, taken at its word."""
    if hugging_face_model(model) is not None:
        raise ValueError(f"A Hugging Face model has no hooks {x_name} and {y_name}.")
    site = _lens_site(model, layer)
    if layer_named(x_name) is not None:
        _require_unprocessed(model, site)
    hooks = _hooks_of(model, layer)
    for name in (x_name, y_name):
        if name not in hooks:
            hint = did_you_mean(str(name), hooks)
            raise ValueError(f"{name_of(model)} has no hook {name}.{hint}")
    scale = 1.0 if y_name == residual_write_hook(layer) else site.residual_scale
    return replace(
        site, x_point=hooks[x_name], y_hook=hooks[str(y_name)].name, residual_scale=scale
    )


@torch.no_grad()
def _require_unprocessed(model: Model, site: Site) -> None:
    """Judge by the weights: TransformerLens's flags say what was asked for, not what was done."""
    norm: Any = site.norm
    if not isinstance(model, TransformerBridge):
        folded = str(model.cfg.normalization_type).endswith("Pre")
    elif model._weights_processed:
        # Qwen3.5 and Gemma store the gain less one.
        folded = bool((norm.weight == 1).all() or (norm.weight == 0).all())
    else:
        return
    if folded:
        raise ValueError("The model's norm gains are folded away, which changes the MLP's input.")
    mlp: Any = site.mlp
    rows = mlp.W_out[:64].float()
    # Centred rows sum to rounding noise, and other rows to about their norm.
    if rows.sum(1).norm() < 0.05 * rows.norm():
        raise ValueError("The model's writing weights are centred, which changes the MLP's output.")
