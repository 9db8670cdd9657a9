"""TransformerLens hooks that put a transcoder into a model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from sae_lens import Transcoder
from sae_lens.saes.sae import _disable_hooks
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sae_lens_transcoders.models.parts import Model, hugging_face_model
from sae_lens_transcoders.models.running import Hook
from sae_lens_transcoders.models.sites import Site, require_own_decoder, site_of
from sae_lens_transcoders.transcoders.classes import is_hooked, predict

_EDITS: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def splice(model: Model, transcoder: Transcoder, error_term: bool = False) -> list[Hook]:
    """Hooks that replace an MLP's output with the transcoder's, for `run_with_hooks` or `hooked`.

    The transcoder maps x to y, both (batch, position, d_model), at every position.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`. Its dtype and device need not be the model's.
        error_term: Add what the transcoder misses, as a constant. The output is then the model's
            own, bit for bit, while gradients and edits to the features go through the transcoder.
    """
    site = free_site(model, transcoder)

    def replace(x: Tensor, y: Tensor) -> Tensor:
        if edits_so_far(site):
            raise ValueError("Splicing would undo the edits before it. Put `splice` first.")
        return predict(transcoder, x).to(y)

    def replace_and_add_error(x: Tensor, y: Tensor) -> Tensor:
        may_be_edited = is_hooked(transcoder)
        if not may_be_edited and not torch.is_grad_enabled():
            return y
        output = predict(transcoder, x)
        unedited = output.detach()
        if may_be_edited:
            with torch.no_grad(), _disable_hooks(transcoder):
                unedited = predict(transcoder, x)
        return y.detach() + (output - unedited).to(y)

    return edit_mlp(site, replace_and_add_error if error_term else replace)


def edits_so_far(site: Site) -> list[Any]:
    """What our hooks have done to the site's features in the pass that is under way."""
    return _EDITS.setdefault(site.mlp, [])


def free_site(model: Model, transcoder: Transcoder) -> Site:
    require_own_decoder(transcoder.cfg.metadata)
    site = site_of(model, transcoder)
    # TransformerLens 3 would ignore a hook whose point an SAE has replaced.
    if hugging_face_model(model) is None and site.y_hook not in model.hook_dict:
        raise ValueError(f"An SAE is attached at {site.y_hook}. Call `model.reset_saes()` first.")
    return site


def edit_mlp(site: Site, edit: Callable[[Tensor, Tensor], Tensor]) -> list[Hook]:
    """Hooks that replace y with `edit(x, y)`, both (batch, position, d_model)."""
    inputs: list[Tensor] = []
    listen = LastListener(site, inputs.append)

    def before_x(_: Tensor, hook: Any) -> None:
        inputs.clear()
        edits_so_far(site).clear()
        listen()

    def at_y(y: Tensor, hook: Any) -> Tensor:
        return edit(site.x_in(inputs), y)

    return [(site.early_hook, before_x), (site.y_hook, at_y)]


class LastListener:
    """Each call passes the next x to `listener`, after all other hooks have had their turn.

    A plain hook on x would miss the edits of any hook that was added after it.
    """

    def __init__(self, site: Site, listener: Callable[[Tensor], None]) -> None:
        self._site, self._listener = site, listener
        self._handle: RemovableHandle | None = None

    def __call__(self) -> None:
        self._stop()
        self._handle = self._site.watch_x(self._hear)

    def _hear(self, x: Tensor) -> None:
        self._stop()
        self._listener(x)

    def _stop(self) -> None:
        if self._handle is not None:
            self._handle.remove()


def by_layer(model: Model, transcoders: Transcoder | Iterable[Transcoder]) -> dict[int, Transcoder]:
    """One or several transcoders in the order of their layers, each checked against the model."""
    if isinstance(transcoders, Mapping):  # as a run of several layers returns them
        transcoders = transcoders.values()
    found: dict[int, Transcoder] = {}
    for transcoder in [transcoders] if isinstance(transcoders, Transcoder) else transcoders or ():
        if not isinstance(transcoder, Transcoder):
            raise ValueError(
                f"{transcoders!r:.60} is not loaded transcoders: see `load_transcoder`."
            )
        layer = site_of(model, transcoder).layer
        if found.setdefault(layer, transcoder) is not transcoder:
            raise ValueError(f"Two transcoders are for layer {layer}.")
    return dict(sorted(found.items()))
