"""Where in a model a transcoder reads and writes.

Ours map x, the exact input of the MLP, to y, its raw output. Other people's name other hooks, such
as the residual stream, which are translated here so that they work on every kind of model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch.nn.functional as F
from sae_lens import Transcoder
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from sae_lens_transcoders.models import hook_names
from sae_lens_transcoders.models.adapter import Block, ModelAdapter
from sae_lens_transcoders.models.identity import ModelIdentity, require_own_model
from sae_lens_transcoders.models.points import Point
from sae_lens_transcoders.suggestions import did_you_mean


@dataclass(frozen=True)
class Site:
    """x is `normalise(read)`, and y is `gain * (write + addend)`. The defaults leave these out."""

    block: Block
    read: Point
    write: Point
    normalise: Callable[[Tensor], Tensor] | None = None
    gain: float = 1.0
    addend: Point | None = None
    """The routed experts' output, in a block that adds the shared expert's to it."""
    last_use: int = 0
    """The last layer that needs x, if a later one does."""

    @property
    def layer(self) -> int:
        return self.block.layer

    @property
    def points(self) -> list[Point]:
        """What a pass must capture."""
        return [self.read, self.block.residual, *([self.addend] if self.addend else [])]

    def x_from(self, read: Tensor) -> Tensor:
        return self.normalise(read) if self.normalise else read

    def y_from(self, read: Tensor) -> Tensor:
        """Outside a pass. `read` must be the MLP's input, or the stream from which that is made."""
        block, norm = self.block, None if self.read == self.block.x else self.block.mlp_norm
        y = block.run_mlp(read if norm is None else norm(read))
        y = y if self.write == block.y or block.output_norm is None else block.output_norm(y)
        return y if self.gain == 1 else self.gain * y

    @cached_property
    def start(self) -> Point:
        """Where capturing starts. Inside the block if possible, where checkpointing replays it."""
        block = self.block
        for point in (block.first_input, block.input):
            if point.name:
                return point
        first = next(m for m in block.first_input.module.modules() if isinstance(m, HookPoint))
        return Point(first, name=first.name)  # since an SAE has taken the block's input


def mlp_site(model: ModelAdapter, layer: int, after_norm: bool = False) -> Site:
    """An MLP's own input and output, or with `after_norm`, its output after any norm."""
    block = model.block(layer)
    model.require_unprocessed(block)
    return _site(block, after_norm)


def _site(block: Block, after_norm: bool) -> Site:
    addend = Point(block.mlps[0]) if block.mlps[1:] else None
    return Site(block, block.x, block.normed_y if after_norm else block.y, addend=addend)


def site_of(model: ModelAdapter, transcoder: Transcoder, layer: int) -> Site:
    """The site that the transcoder's metadata names, once the model is known to be its own."""
    cfg, metadata = transcoder.cfg, transcoder.cfg.metadata
    model.block(0)  # an unsupported model is refused here, since no other would serve better
    try:
        site = site_named(model, layer, metadata.hook_name, metadata.hook_name_out)
        if (cfg.d_in, cfg.d_out) != (model.d_model, model.d_model):
            raise ValueError(
                f"The transcoder maps width {cfg.d_in} to {cfg.d_out}, "
                f"but {model.name} has width {model.d_model}."
            )
    except ValueError as error:
        call = ModelIdentity.from_metadata(metadata).loading_call
        raise ValueError(f"{error} Load the transcoder's own model with {call}.") from None
    require_own_model(model, transcoder)
    return site


def site_named(model: ModelAdapter, layer: int, x_name: str, y_name: str | None) -> Site:
    return _with_input(model, _with_output(model, layer, y_name), x_name)


def _with_output(model: ModelAdapter, layer: int, name: str | None) -> Site:
    block = model.block(layer)
    if hook_names.names_raw_output(name, layer):
        return _site(block, after_norm=False)
    if name == hook_names.residual_write_hook(layer):
        return replace(_site(block, after_norm=True), gain=model.residual_scale)
    return Site(block, block.x, _hook_point(model, block, str(name)))


def _with_input(model: ModelAdapter, site: Site, name: str) -> Site:
    block = site.block
    if hook_names.layer_named(name) is not None:
        model.require_unprocessed(block)
        return site
    match name.removeprefix(f"blocks.{block.layer}."):
        case hook if hook in hook_names.MLP_RESIDUAL_HOOKS:
            return replace(site, read=block.residual)
        case "hook_resid_pre" | "hook_in":
            return replace(site, read=block.first_input)
        case "ln2.hook_normalized" if block.mlp_norm and name not in model.hook_points:
            return replace(
                site, read=block.residual, normalise=partial(_without_gain, block.mlp_norm)
            )
    return replace(site, read=_hook_point(model, block, name))


def _without_gain(norm: nn.Module, residual: Tensor) -> Tensor:
    function = F.rms_norm if "RMS" in type(norm).__name__ else F.layer_norm
    eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-5)
    return function(residual.float(), residual.shape[-1:], eps=eps).to(residual.dtype)


def _hook_point(model: ModelAdapter, block: Block, name: str) -> Point:
    # TransformerLens 3's bridge does not list a block's older names.
    start, aliases = f"blocks.{block.layer}.", getattr(block.module, "hook_aliases", {})
    if name not in model.hook_points and (alias := aliases.get(name.removeprefix(start))):
        name = f"{start}{alias}"
    if name not in model.hook_points:
        hint = did_you_mean(name, model.hook_points)
        raise ValueError(f"{model.name} has no hook {name}.{hint}")
    return Point(point := model.hook_points[name], name=point.name)
