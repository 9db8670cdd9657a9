"""Transcoders for several layers of one model, behind one interface."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import repeat
from typing import Any

import torch
from sae_lens import Transcoder
from torch import Tensor

from sae_lens_transcoders.ops.code import Code, UnusedFeatureGradient
from sae_lens_transcoders.transcoders.formula import Formula
from sae_lens_transcoders.transcoders.metadata import CROSS_LAYER, cross_layers, layer_of
from sae_lens_transcoders.transcoders.sae_lens_formula import ModuleCode, formula_of

type Transcoders = Transcoder | Iterable[Transcoder] | Mapping[Any, Transcoder]
"""What functions take: one transcoder, a `TranscoderSet`, or a list or dict of transcoders."""
FeatureNumbers = int | Iterable[int] | Mapping[int, int | Iterable[int]]
"""By layer, as in `{26: [17, 40]}`. With a single transcoder, the layer may be left out."""


class TranscoderSet(Sequence[Transcoder]):
    """Transcoders in the order of their layers. Each one is loaded when it is first used.

    Features are encoded at one layer, and decoded into the MLP outputs of `writes_to(layer)`. That
    is the same layer alone, or for a cross-layer transcoder all of its layers from there on.

    Like a list, it is indexed by position: `transcoders[0]` is the lowest. `at` takes a layer.
    """

    def __init__(self, loaders: Mapping[int, Callable[[], Transcoder]]) -> None:
        self._loaders = {layer: cache(loaders[layer]) for layer in sorted(loaders)}
        self.layers = list(self._loaders)

    @staticmethod
    def of(transcoders: Transcoders) -> TranscoderSet:
        if isinstance(transcoders, TranscoderSet):
            return transcoders
        is_many = isinstance(transcoders, Iterable) and not isinstance(
            transcoders, Transcoder | str
        )
        given = transcoders if is_many else [transcoders]
        found: dict[int, Transcoder] = {}
        for key, one in given.items() if isinstance(given, Mapping) else zip(repeat(None), given):
            if not isinstance(one, Transcoder):
                raise ValueError(
                    f"{transcoders!r:.60} is not loaded transcoders: see `load_transcoder`."
                )
            if (layer := layer_of(one)) is None:
                raise ValueError(
                    f"The transcoder's hook name ({one.cfg.metadata.hook_name!r}) names no layer. "
                    'Set one, as in `transcoder.cfg.metadata.hook_name = "blocks.8.mlp"`.'
                )
            if isinstance(key, int) and key != layer:
                raise ValueError(f"The transcoder under key {key} is for layer {layer}.")
            if found.setdefault(layer, one) is not one:
                raise ValueError(f"Two transcoders are for layer {layer}.")
        return TranscoderSet._of_loaded(found)

    @classmethod
    def _of_loaded(cls, transcoders: Mapping[int, Transcoder]) -> TranscoderSet:
        return cls({layer: partial(transcoders.get, layer) for layer in transcoders})

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has weights of its own, and so loads them all."""
        return self._of_loaded, (dict(zip(self.layers, self, strict=True)),)

    def require_some(self) -> None:
        if not self.layers:
            raise ValueError("Give at least one transcoder.")

    def require_whole(self, layer: int) -> None:
        """Refuse a layer of a cross-layer transcoder whose other layers are not all here."""
        layers, linking = self._linked(layer), self.at(layer).cfg.metadata.get(CROSS_LAYER)
        for other in layers:
            is_here = other in self._loaders
            if not is_here or self.at(other).cfg.metadata.get(CROSS_LAYER) != linking:
                raise ValueError(
                    f"Layer {layer} belongs to a cross-layer transcoder of layers {layers}, and "
                    f"layer {other} is {'from another' if is_here else 'missing'}. Give all of its "
                    "own layers: name a folder that has them all, and no `layer`."
                )

    def at(self, layer: int) -> Transcoder:
        """The transcoder that reads this layer."""
        if layer not in self._loaders:
            raise ValueError(f"There is no transcoder for layer {layer!r}, only {self.layers}.")
        return self._loaders[layer]()

    @property
    def template_date(self) -> str | None:
        """What chat templates took for today when the first transcoder was trained."""
        return self[0].cfg.metadata.template_date if self else None

    def formula(self, layer: int, hooks: bool = True) -> Formula:
        return formula_of(self.at(layer), hooks)

    def writes_to(self, layer: int) -> list[int]:
        """The layers that this one's features write to, itself first."""
        return [other for other in self._linked(layer) if other >= layer]

    def sources_of(self, layer: int) -> list[int]:
        """The layers of this set whose features write to this one, itself last."""
        return [n for n in self._linked(layer) if n <= layer and n in self._loaders]

    def _linked(self, layer: int) -> list[int]:
        return cross_layers(self.at(layer).cfg.metadata) or [layer]

    def encode(self, layer: int, x: Tensor) -> Code:
        """The sparse code of a layer's input x (tokens, d_in)."""
        return self.formula(layer).encode(x)

    def decode(self, layer: int, code: Code, x: Tensor, into: int) -> Tensor:
        """(tokens, d_out): a layer's part of `into`'s output. Its own has the bias and the skip."""
        if into == layer:
            return self.formula(layer).decode(code, x)
        (used, compact), rows_of = code.compacted, partial(self.decoder_rows, layer, into=into)
        output = compact.decode(rows_of(used))
        if isinstance(code, ModuleCode) and code.values.requires_grad:
            # A hook may want the gradient at features that are not active.
            output = UnusedFeatureGradient.apply(output, code.values, used, rows_of)
        return output

    def decoder_rows(self, layer: int, features: Tensor | slice | list[int], into: int) -> Tensor:
        """(features, d_out): what these features write to layer `into` for an activation of one."""
        if into not in (layers := self.writes_to(layer)):
            raise ValueError(f"The features of layer {layer} write to {layers}, not to {into}.")
        if not isinstance(features, Tensor | slice):
            features = _checked(self.at(layer), features, distinct=False)
        if into == layer:
            return self.formula(layer).decoder_rows(features)
        return self.at(layer).later_rows(features, layers.index(into) - 1)

    def writes(self, layer: int, features: Tensor | slice) -> Iterator[tuple[int, Tensor]]:
        """Each layer that these features write to, with their `decoder_rows` for it in float32."""
        return ((n, self.decoder_rows(layer, features, n).float()) for n in self.writes_to(layer))

    def total_write(self, layer: int, features: Tensor | slice) -> Tensor:
        """(features, d_out): the sum of their `writes`."""
        return reduce(torch.add, (rows for _, rows in self.writes(layer, features)))

    def by_layer(self, values: Any, is_by_layer: bool) -> dict[int, Any]:
        """Something that the user gives for each layer, or else just once for a set of one."""
        if is_by_layer:
            return {operator.index(layer): values[layer] for layer in sorted(values)}
        if len(self) != 1:
            raise ValueError(
                f"With transcoders for layers {self.layers}, give each feature's layer too, "
                "as in {LAYER: features}."
            )
        return {self.layers[0]: values}

    def features(self, features: FeatureNumbers) -> dict[int, Tensor]:
        """Feature numbers by layer, checked, on their transcoder's device."""
        named = self.by_layer(features, isinstance(features, Mapping))
        return {layer: _checked(self.at(layer), numbers) for layer, numbers in named.items()}

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return type(self)({layer: self._loaders[layer] for layer in self.layers[index]})
        if not -len(self) <= index < len(self):
            raise IndexError(
                f"The set has {len(self)} transcoders. For a layer's, use `.at({index})`."
            )
        return self.at(self.layers[index])

    def __repr__(self) -> str:
        return f"TranscoderSet(layers={self.layers})"


def _checked(transcoder: Transcoder, features: Any, distinct: bool = True) -> Tensor:
    if hasattr(features, "tolist"):
        if (array := torch.as_tensor(features)).dtype == torch.bool:
            raise ValueError("Give feature numbers, not a mask.")
        features = array.tolist()
    numbers = [
        operator.index(f) for f in (features if isinstance(features, Iterable) else [features])
    ]
    if outside := [number for number in numbers if not 0 <= number < transcoder.cfg.d_sae]:
        raise ValueError(f"The features are 0 to {transcoder.cfg.d_sae - 1}, not {outside[0]}.")
    if distinct and len(set(numbers)) < len(numbers):
        raise ValueError(f"A feature is named twice in {numbers}.")
    return torch.tensor(numbers, dtype=torch.long, device=transcoder.device)
