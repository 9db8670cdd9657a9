"""A model together with its transcoders. All splicing, editing and reading goes through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sae_lens_transcoders.models.kinds import adapt
from sae_lens_transcoders.models.points import Callback, Hook, Point, StopForward
from sae_lens_transcoders.ops.select import concatenated
from sae_lens_transcoders.ops.statistics import OUTLIER_FACTOR, outliers, relative_to_context
from sae_lens_transcoders.replacement.forward_pass import Action, ForwardPass, PassTracker
from sae_lens_transcoders.replacement.layer_state import LayerState
from sae_lens_transcoders.replacement.sites import Site, site_of
from sae_lens_transcoders.transcoders.metadata import require_own_decoder
from sae_lens_transcoders.transcoders.sets import Transcoders, TranscoderSet


class Reading(NamedTuple):
    """One layer, while its pass is under way."""

    sources: list[LayerState]
    """Of those layers being read whose features write to it, itself last."""
    y: Tensor
    """(batch, position, d_model), after the hooks that were in place."""
    residual: Tensor
    """The residual stream from which x was made."""

    @property
    def state(self) -> LayerState:
        return self.sources[-1]

    def without_sinks(self, counted: Tensor, factor: float = OUTLIER_FACTOR) -> Tensor:
        """A mask (batch, position) of tokens, less the attention sinks among them."""
        ratios = relative_to_context(self.residual.float().norm(dim=-1), counted)
        sinks = outliers(ratios, self.y[counted], factor)
        return counted.index_put((counted,), ~sinks.cpu())


class ReplacementModel:
    """Knows each transcoder's site, and turns actions on a pass into hooks.

    `hooks` gives them to a user, for `run_with_hooks` or `hooked`. `running` attaches them for a
    pass of our own, in this thread alone.
    """

    def __init__(self, model: nn.Module, transcoders: Transcoders = ()) -> None:
        self.adapter, self.transcoders = adapt(model), TranscoderSet.of(transcoders)
        self.tracker = PassTracker.of(self.adapter)
        self._sites: dict[int, Site] = {}

    def site(self, layer: int) -> Site:
        if layer not in self._sites:
            site = site_of(self.adapter, self.transcoders.at(layer), layer)
            self._sites[layer] = replace(site, last_use=max(self.transcoders.writes_to(layer)))
        return self._sites[layer]

    def writing_site(self, layer: int) -> Site:
        """`site`, for a use of the transcoder's output."""
        require_own_decoder(self.transcoders.at(layer).cfg.metadata)
        self.transcoders.require_whole(layer)
        return self.site(layer)

    def state(self, forward_pass: ForwardPass, layer: int) -> LayerState:
        return forward_pass.state(self.transcoders, self.site(layer))

    def sources(self, forward_pass: ForwardPass, layer: int) -> list[LayerState]:
        return [self.state(forward_pass, n) for n in self.transcoders.sources_of(layer)]

    def reconstruction(self, sources: Sequence[LayerState]) -> Tensor:
        """(tokens, d_model): the transcoders' output for the last source's layer, before edits."""
        decode = partial(self.transcoders.decode, into=sources[-1].layer)
        parts = (
            concatenated([decode(state.layer, code, x) for x, code in state.chunks()])
            for state in reversed(sources)
        )
        return reduce(lambda total, part: total + part.to(total), parts)

    def hooks(self, actions: Iterable[tuple[int, Action]]) -> list[Hook]:
        """Hooks that run each action at its layer's y."""
        pairs = (self.tracker.callbacks(self.writing_site(n), action) for n, action in actions)
        return [hook for pair in pairs for hook in self.named(pair)]

    def named(self, callbacks: Sequence[tuple[Point, Callback]]) -> list[Hook]:
        if not all(point.name for point, _ in callbacks):
            raise ValueError(
                "This site has no hook point. If an SAE is attached there, call "
                "`model.reset_saes()` first. Otherwise use a TransformerBridge."
            )
        if self.adapter.hook_points:  # `run_with_hooks` gives us no other chance to see its inputs
            self.tracker.watch(self.adapter)
        return [(str(point.name), partial(_call, callback)) for point, callback in callbacks]

    @contextmanager
    def running(self, actions: Iterable[tuple[Site, Action]]) -> Iterator[None]:
        """Actions come after any hooks of the user's. One may end the pass with `StopForward`."""
        with self.tracker.watching(self.adapter), ExitStack() as stack, suppress(StopForward):
            for site, action in actions:
                for point, callback in self.tracker.callbacks(site, action):
                    stack.enter_context(point.attach(callback))
            yield

    def reading(
        self, layers: Sequence[int], read: Callable[[Reading], object], stop: bool = True
    ) -> AbstractContextManager[None]:
        """Call `read` at each of the layers. With `stop`, the pass ends after the last."""

        def action(layer: int, forward_pass: ForwardPass, y: Tensor) -> None:
            residual = forward_pass.residual(self.site(layer))
            sources = [n for n in self.transcoders.sources_of(layer) if n in layers]
            read(Reading([self.state(forward_pass, n) for n in sources], y, residual))
            if stop and layer == max(layers):
                raise StopForward

        return self.running([(self.site(layer), partial(action, layer)) for layer in layers])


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
    with adapter.hooked(hooks), PassTracker.of(adapter).watching(adapter):
        yield model
