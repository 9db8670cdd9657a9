"""Everything that writes into the residual stream of a frozen model: inputs, features and errors.

They are numbered by position and column. Column 0 is the input. Each layer then has one column for
its error, and as many for features as its busiest position needs. So a node's sources are the first
positions, up to its own, and the first columns, those of the layers below it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sae_lens_transcoders.graphs.frozen.model import FrozenModel
from sae_lens_transcoders.graphs.frozen.parts import FrozenNorm, Projection
from sae_lens_transcoders.graphs.graph import Node
from sae_lens_transcoders.models.hook_names import layer_named
from sae_lens_transcoders.ops.dense import linear
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.replacement.sites import Site
from sae_lens_transcoders.transcoders.sets import TranscoderSet

_MAX_GATHERED_NUMBERS = 2**19
"""In the decoder rows that are gathered at one time, on a CPU."""
_MAX_KEPT_BYTES = 2**29
"""Of later layers' decoder rows, which may be in a file and so are worth keeping once read."""


@dataclass(frozen=True)
class LayerSources:
    """What stands in for one MLP: y = features + error + b_dec + skip."""

    error: Tensor
    """(position, d_model)"""
    features: Tensor
    """(position, columns): feature numbers, padded, like `activations` with zeros."""
    activations: Tensor
    site: Site | None = None
    """None if there is no transcoder, and all of y is error."""

    @classmethod
    def of(cls, replacement: ReplacementModel, reading: Reading) -> LayerSources:
        """The first position is an attention sink, which transcoders are not trained on.

        It gets no features, so that what they would write is part of its error.
        """
        state, length = reading.state, reading.y.shape[1]
        code, y = state.sparse_code((torch.arange(length) > 0)[None]), reading.y[0].float()
        formula = replacement.transcoders.formula(state.layer)
        error = y - formula.b_dec.to(y)  # `Sources` subtracts the features
        if formula.W_skip is not None:
            error -= linear(state.x[0].to(y), formula.W_skip.to(y))
        rows, numbers = code.indices().to(y.device)
        slots = torch.arange(len(rows), device=y.device) - torch.searchsorted(rows, rows)
        features = numbers.new_zeros(length, int(slots.max()) + 1 if len(slots) else 0)
        features[rows + 1, slots] = numbers
        activations = y.new_zeros(features.shape).index_put((rows + 1, slots), code.values().to(y))
        return cls(error, features, activations, replacement.site(state.layer))

    @classmethod
    def all_error(cls, y: Tensor) -> LayerSources:
        return cls(y, y.new_zeros(len(y), 0, dtype=torch.long), y.new_zeros(len(y), 0))


class Sources:
    """The table of sources from `first_layer` up. It completes the errors in `layers`."""

    def __init__(
        self,
        frozen: FrozenModel,
        transcoders: TranscoderSet,
        layers: dict[int, LayerSources],
        first_layer: int,
    ) -> None:
        self.frozen, self.transcoders, self.first_layer = frozen, transcoders, first_layer
        unfrozen = {n: y for n, y in frozen.unfrozen_outputs.items() if n >= first_layer}
        self.layers = dict(
            sorted(({n: LayerSources.all_error(y) for n, y in unfrozen.items()} | layers).items())
        )
        self.positional = frozen.positional if first_layer == 0 else None
        self.inputs = frozen.inputs[first_layer] - (
            0 if self.positional is None else self.positional
        )
        self.error_columns, n_columns = {}, 1
        for layer, own in self.layers.items():
            self.error_columns[layer] = n_columns
            n_columns += 1 + own.features.shape[1]
        self.n_columns = n_columns
        self._kept_rows: dict[tuple[int, int, int], Tensor] = {}
        self._n_kept_bytes = 0
        # In float32 and from the very rows that edges use, whatever the transcoders' dtype.
        for layer, own in self.layers.items():
            for _, part, activations, rows in self._feature_writes(layer, len(self.inputs)):
                own.error[part] -= (activations[:, None] @ rows)[:, 0]

    def n_columns_below(self, layer: int) -> int:
        return next(
            (start for n, start in self.error_columns.items() if n >= layer), self.n_columns
        )

    def table(self, name: str) -> Tensor:
        """(position, columns): each column's `features` or `activations`; zero if it has none."""
        parts = [
            torch.nn.functional.pad(getattr(own, name), (1, 0)) for own in self.layers.values()
        ]
        return torch.nn.functional.pad(torch.cat(parts, dim=1), (1, 0))

    def add_edges(self, layer: int, at_y: Tensor, scale: float, edges: Tensor) -> None:
        """Add to edges (targets, position, columns) those that enter through a layer's y."""
        length, start = at_y.shape[1], self.error_columns[layer]
        by_position, error = at_y.transpose(0, 1), self.layers[layer].error[:length]
        edges[:, :, start] = scale * (by_position @ error[:, :, None])[:, :, 0].T
        for columns, part, activations, rows in self._feature_writes(layer, length):
            products = (by_position[part] @ rows.mT).transpose(0, 1)
            edges[:, part, columns].addcmul_(products, activations, value=scale)

    def _feature_writes(
        self, layer: int, length: int
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """The features that write to a layer, a few positions at a time.

        Gives their columns, positions, activations and decoder rows (positions, columns, d_model).
        """
        budget = _MAX_GATHERED_NUMBERS * (1 if self.inputs.is_cpu else 256)
        for source in self.transcoders.sources_of(layer) if self.layers[layer].site else ():
            own, first = self.layers[source], self.error_columns[source] + 1
            if not (n_slots := own.features.shape[1]):
                continue
            step = max(1, budget // (n_slots * self.inputs.shape[1]))
            for start in range(0, length, step):
                part = slice(start, min(length, start + step))
                rows = self._decoder_rows(source, layer, start, step)[: part.stop - start]
                yield slice(first, first + n_slots), part, own.activations[part], rows

    def _decoder_rows(self, source: int, layer: int, start: int, n_positions: int) -> Tensor:
        """(positions, columns, d_model): what a source's features there write to a layer."""
        if (rows := self._kept_rows.get(key := (source, layer, start))) is not None:
            return rows
        features = self.layers[source].features[start : start + n_positions]
        numbers = features.flatten().to(self.transcoders.at(source).device)
        rows = self.transcoders.decoder_rows(source, numbers, layer).to(self.inputs)
        rows = rows.unflatten(0, features.shape)
        if source != layer and self._n_kept_bytes + rows.nbytes <= _MAX_KEPT_BYTES * (
            1 if rows.is_cpu else 16
        ):
            self._kept_rows[key], self._n_kept_bytes = rows, self._n_kept_bytes + rows.nbytes
        return rows

    def written(self, node: Node) -> tuple[dict[int, Tensor], int]:
        """What a source adds to the stream (d_model,), by depth as in `Probes`, and its column."""
        layer, position = node.layer, node.position
        if node.kind == "input":
            return {2 * layer: self.inputs[position]}, 0
        own, column = self.layers[layer], self.error_columns[layer]
        ys = {layer: own.error[position]}
        if node.kind == "feature":
            slot = int((own.features[position] == node.number).nonzero()[0])
            rows = self.transcoders.writes(layer, slice(node.number, node.number + 1))
            ys = {n: own.activations[position, slot] * row[0].to(self.inputs) for n, row in rows}
            column += 1 + slot
        writes = {}
        for into, y in ys.items():
            norm, scale = self.writer(into)
            writes[2 * into + 2] = scale * (y if norm is None else norm.forward(y, position))
        return writes, column

    def writer(self, layer: int) -> tuple[FrozenNorm | None, float]:
        """The norm, if any, and the factor between a layer's y and the residual stream."""
        site, norm = (
            layer in self.layers and self.layers[layer].site,
            self.frozen.blocks[layer].output_norm,
        )
        if not site:
            return norm, self.frozen.residual_scale
        return (
            None if site.write == site.block.normed_y else norm,
            self.frozen.residual_scale / site.gain,
        )

    def skip(self, layer: int) -> Projection | None:
        W_skip = self.transcoders.formula(layer).W_skip
        return None if W_skip is None else Projection(W_skip, None)

    def reader(self, layer: int) -> tuple[FrozenNorm, bool]:
        """The map from the residual stream to a transcoder's x, and if that is before attention."""
        block, site = self.frozen.blocks[layer], self.layers[layer].site
        assert site is not None
        name = self.transcoders.at(layer).cfg.metadata.hook_name
        if layer_named(name) is not None:
            return block.mlp_norm, block.is_parallel
        if name.endswith("ln2.hook_normalized"):
            return block.mlp_norm.without_gain(), block.is_parallel
        if site.read not in (site.block.residual, site.block.first_input):
            raise ValueError(f"A graph needs an MLP's input or the residual stream, not {name}.")
        return FrozenNorm.identity(
            self.inputs
        ), block.is_parallel or site.read != site.block.residual
