"""A model together with its transcoders. All splicing, editing and reading goes through it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.points import Callback, Hook, Point, StopForward
from sae_lens_transcoders.ops.statistics import OUTLIER_FACTOR, outliers, relative_to_context
from sae_lens_transcoders.replacement.forward_pass import Action, ForwardPass, Passes
from sae_lens_transcoders.replacement.layer_state import LayerState
from sae_lens_transcoders.replacement.sites import Site, site_of
from sae_lens_transcoders.transcoders.metadata import require_own_decoder
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet


class Reading(NamedTuple):
    """One layer in one pass."""

    state: LayerState
    y: Tensor
    """(batch, position, d_model), after the hooks that were in place."""
    residual_norm: Tensor
    """(batch, position): the norm of the residual stream from which x was made."""

    def without_sinks(self, counted: Tensor, factor: float = OUTLIER_FACTOR) -> Tensor:
        """A mask (batch, position) of tokens, less the attention sinks among them."""
        sinks = outliers(relative_to_context(self.residual_norm, counted), self.y[counted], factor)
        return counted.index_put((counted,), ~sinks.cpu())


class ReplacementModel:
    """Knows each transcoder's site, and turns actions on a pass into hooks.

    `hooks` gives them to a user, for `run_with_hooks` or `hooked`. `running` attaches them for a
    pass of our own, in this thread alone.
    """

    def __init__(self, model: nn.Module, transcoders: Transcoders = ()) -> None:
        self.model, self.transcoders = adapt(model), TranscoderSet.of(transcoders)
        self.passes = Passes.of(self.model)
        self._sites: dict[int, Site] = {}

    def site(self, layer: int) -> Site:
        if layer not in self._sites:
            site = site_of(self.model, self.transcoders.at(layer), layer)
            self._sites[layer] = replace(site, last_use=max(self.transcoders.writes_to(layer)))
        return self._sites[layer]

    def writing_site(self, layer: int) -> Site:
        """`site`, for a use of the transcoder's output."""
        require_own_decoder(self.transcoders.at(layer).cfg.metadata)
        return self.site(layer)

    def state(self, run: ForwardPass, layer: int) -> LayerState:
        return run.state(self.transcoders, self.site(layer))

    def reconstruction(self, sources: Sequence[LayerState]) -> Tensor:
        """(tokens, d_model): the transcoders' output for the last source's layer, before edits."""
        outputs, layers = [], [state.layer for state in sources]
        for chunks in zip(*(state.chunks() for state in sources), strict=True):
            xs, codes = zip(*chunks, strict=True)
            by_layer = dict(zip(layers, codes, strict=True))
            outputs.append(self.transcoders.decode(layers[-1], by_layer, xs[-1]))
        return torch.cat(outputs)

    def write(self, run: ForwardPass, layer: int, y: Tensor) -> Tensor:
        """A layer's y, plus what edits of these transcoders' features have yet to write to it."""
        for source in self.transcoders.sources_of(layer):
            y = run.write(self.state(run, source), layer, y)
        return y

    def hooks(self, actions: Iterable[tuple[int, Action]]) -> list[Hook]:
        """Hooks that run each action at its layer's y."""
        pairs = (self.passes.callbacks(self.writing_site(n), action) for n, action in actions)
        return [hook for pair in pairs for hook in self.named(pair)]

    def named(self, callbacks: Sequence[tuple[Point, Callback]]) -> list[Hook]:
        if not all(point.name for point, _ in callbacks):
            raise ValueError(
                "This site has no hook point. If an SAE is attached there, call "
                "`model.reset_saes()` first. Otherwise use a TransformerBridge."
            )
        if self.model.hook_points:  # `run_with_hooks` gives us no other chance to see its inputs
            self.passes.watch(self.model)
        return [(str(point.name), partial(_call, callback)) for point, callback in callbacks]

    @contextmanager
    def running(self, actions: Iterable[tuple[Site, Action]]) -> Iterator[None]:
        """Actions come after any hooks of the user's. One may end the pass with `StopForward`."""
        with self.passes.watching(self.model), ExitStack() as stack, suppress(StopForward):
            for site, action in actions:
                for point, callback in self.passes.callbacks(site, action):
                    stack.enter_context(point.attach(callback))
            yield

    @contextmanager
    def reading(self, layers: Sequence[int], stop: bool = True) -> Iterator[Mapping[int, Reading]]:
        """Gives a dict that a pass fills. With `stop`, the pass ends at the last of the layers."""
        readings: dict[int, Reading] = {}

        def record(layer: int, run: ForwardPass, y: Tensor) -> None:
            norm = run.residual(self.site(layer)).float().norm(dim=-1)
            # A copy, since Falcon goes on to change y in place.
            readings[layer] = Reading(self.state(run, layer), y.clone(), norm)
            if stop and layer == max(layers):
                raise StopForward

        if not layers:
            raise ValueError("Give at least one transcoder.")
        with self.running([(self.site(layer), partial(record, layer)) for layer in layers]):
            yield readings


@torch.compiler.disable
def _call(callback: Callback, activations: Tensor, hook: object = None) -> Tensor | None:
    return callback(activations)


@contextmanager
def hooked(model: nn.Module, hooks: Sequence[Hook]) -> Iterator[nn.Module]:
    """Keep hooks in place for a block of code, such as a call of `generate`, on any kind of model.

    A hook is a name and a function of `(activations, hook)`, which may return new activations. On
    a Hugging Face model, the name is a module's, and the activations are its output. A compiled
    model runs uncompiled meanwhile.
    """
    adapter = adapt(model)
    with adapter.hooked(hooks), Passes.of(adapter).watching(adapter):
        yield model
