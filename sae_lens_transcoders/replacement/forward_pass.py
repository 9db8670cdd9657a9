"""The one owner of a forward pass's state.

Hooks keep no state of their own. Each site gets two: an early one, which asks the current pass to
capture x, and one at y, which hands the pass to an action. So hooks from separate calls see
each other's edits, and threads that share a model do not.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sae_lens_transcoders.models.adapter import CallInputs, ModelAdapter
from sae_lens_transcoders.models.points import Callback, Point
from sae_lens_transcoders.replacement.layer_state import LayerState
from sae_lens_transcoders.replacement.sites import Site
from sae_lens_transcoders.transcoders.sets import TranscoderSet

Action = Callable[["ForwardPass", Tensor], Tensor | None]
"""Is given the pass and an MLP's output y (batch, position, d_model), and may return a new y."""
_WATCH_LOCK = threading.Lock()


@dataclass
class _Layer:
    last_use: int
    """The last layer that its features write to."""
    captured: dict[Point, Tensor] = field(default_factory=dict)
    states: dict[nn.Module, LayerState] = field(default_factory=dict)
    """By transcoder."""
    edit_outputs: list[Tensor] = field(default_factory=list)
    """What edits of features have added to its y so far."""


class ForwardPass:
    """One call of the model in one thread: its inputs, and each layer's x, codes and edits."""

    def __init__(self, inputs: CallInputs | None) -> None:
        self.inputs = inputs
        self._layers: dict[int, _Layer] = {}
        self._handles: dict[Point, RemovableHandle] = {}

    def x(self, site: Site) -> Tensor:
        return site.x_from(self._captured(site, site.read))

    def residual(self, site: Site) -> Tensor:
        return self._captured(site, site.block.residual)

    def state(self, transcoders: TranscoderSet, site: Site) -> LayerState:
        """The features of the transcoder that reads a site."""
        x, states = self.x(site), self._layers[site.layer].states
        if (transcoder := transcoders.at(site.layer)) not in states:
            states[transcoder] = LayerState(transcoders, site.layer, x)
        return states[transcoder]

    def write(self, state: LayerState, layer: int, y: Tensor) -> Tensor:
        """A layer's y, plus what the state's edits have yet to write to it."""
        for added in state.unwritten(layer, y.shape):
            self._layers[layer].edit_outputs.append(added := added.to(y.device))
            y = (y + added).to(y.dtype)
        return y

    def edit_total(self, layer: int) -> Tensor:
        """What edits of features have added to a layer's y so far."""
        return sum(self._layers[layer].edit_outputs, torch.zeros(()))

    def begin(self, site: Site, hidden: Tensor) -> None:
        """Capturing starts only now, so that it comes after all hooks that may change x."""
        self._batch_shape, layer = hidden.shape[:2], site.layer
        last_use = max(site.last_use, self._layers[layer].last_use if layer in self._layers else 0)
        self._layers = {n: held for n, held in self._layers.items() if n < layer <= held.last_use}
        self._layers[layer] = _Layer(last_use, {site.start: hidden})
        for point in site.points:
            if point != site.start and point not in self._handles:
                self._handles[point] = point.attach(partial(self._capture, layer, point))

    def act(self, site: Site, action: Action, output: Tensor) -> Tensor | None:
        """Run an action on the output at the site's write point, translated to y and back."""
        y = output.reshape(self._captured(site, site.read).shape)
        if is_translated := site.addend is not None or site.gain != 1:
            y = site.gain * (y + self._captured(site, site.addend) if site.addend else y)
        if (new := action(self, y)) is None or new is y:
            return None
        return (output.view_as(y) + (new - y) / site.gain if is_translated else new).view_as(output)

    def end(self) -> None:
        """The inputs stay, for blocks that gradient checkpointing runs again."""
        while self._handles:
            self._handles.popitem()[1].remove()
        self._layers = {}

    def _capture(self, layer: int, point: Point, activations: Tensor) -> None:
        self._handles.pop(point).remove()
        if layer in self._layers:  # some blocks flatten batch and position
            self._layers[layer].captured[point] = activations.reshape(*self._batch_shape, -1)

    def _captured(self, site: Site, point: Point) -> Tensor:
        if site.layer not in self._layers or point not in self._layers[site.layer].captured:
            raise ValueError(
                f"The transcoder's input, {point.name or 'x'}, does not fire between the start of "
                f"block {site.layer} and its MLP's output."
            )
        return self._layers[site.layer].captured[point]


class PassTracker:
    """A model's current pass in each thread. It is kept with the model, as a plain attribute."""

    def __init__(self) -> None:
        self._by_thread: dict[int, ForwardPass] = {}
        self._n_watchers, self._handles = 0, list[RemovableHandle]()

    @staticmethod
    def of(model: ModelAdapter) -> PassTracker:
        return model.remembered("passes", PassTracker)

    @property
    def current(self) -> ForwardPass:
        return self._by_thread.setdefault(threading.get_ident(), ForwardPass(None))

    def callbacks(self, site: Site, action: Action) -> list[tuple[Point, Callback]]:
        """The two hooks that run an action at a site."""
        return [
            (site.start, lambda hidden: self.current.begin(site, hidden)),
            (site.write, lambda output: self.current.act(site, action, output)),
        ]

    def watch(self, model: ModelAdapter) -> None:
        """From now on, each call of the model starts a new pass."""
        with _WATCH_LOCK:
            self._handles = self._handles or model.watch_calls(self._start, self._end)
            self._n_watchers += 1

    @contextmanager
    def watching(self, model: ModelAdapter) -> Iterator[None]:
        self.watch(model)
        try:
            yield
        finally:
            self._end()
            with _WATCH_LOCK:
                self._n_watchers -= 1
                while self._handles and not self._n_watchers:
                    self._handles.pop().remove()
                    self._by_thread.clear()

    @torch.compiler.disable
    def _start(self, inputs: CallInputs | None) -> None:
        self._end()
        self._by_thread[threading.get_ident()] = ForwardPass(inputs)

    @torch.compiler.disable
    def _end(self, *_: Any) -> None:
        self.current.end()
