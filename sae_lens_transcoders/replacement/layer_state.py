"""One transcoder's features in one forward pass: their code, and the edits made to them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sae_lens_transcoders.ops.code import Code, SparseCode
from sae_lens_transcoders.transcoders.sae_lens_formula import ModuleCode, is_hooked, without_hooks
from sae_lens_transcoders.transcoders.sets import TranscoderSet


@dataclass(frozen=True)
class FeatureEdit:
    """Each feature's activation a becomes `factor` x a + `offset`."""

    features: Tensor
    factor: Tensor | None
    """(features,) or (tokens, features), like `offset`. None means 1, and saves encoding."""
    offset: Tensor


class Change(NamedTuple):
    """An edit added `delta` (1 or tokens, features) at these tokens, counted row by row."""

    edit: FeatureEdit
    tokens: Tensor
    delta: Tensor


class LayerState:
    """The code is computed when it is first needed, in chunks of tokens, and is kept if sparse.

    Hooks on the transcoder affect the model only after `splice`. Before that, edits start from the
    unhooked activations.
    """

    def __init__(self, transcoders: TranscoderSet, layer: int, x: Tensor) -> None:
        self.transcoders, self.layer, self.x = transcoders, layer, x
        self.is_hooked = is_hooked(transcoders.at(layer))
        self.is_spliced = False
        self.changes: list[Change] = []
        self._n_written: Counter[int] = Counter()
        self._codes: dict[int, Code] = {}
        self._last_part: tuple[Tensor, LayerState] | None = None

    def chunks(self) -> Iterator[tuple[Tensor, Code]]:
        """Parts of x, each with its code."""
        parts = self.transcoders.formula(self.layer).chunks(self.x)
        for index, part in enumerate(parts):
            code = self._codes.get(index) or self.transcoders.encode(self.layer, part)
            if isinstance(code, SparseCode) or len(parts) == 1:
                self._codes[index] = code
            yield part, code

    def at(self, mask: Tensor) -> LayerState:
        """The code of just the tokens that `mask` (batch, position) chooses, before any edits."""
        if self._last_part and torch.equal(self._last_part[0], mask):
            return self._last_part[1]
        state = LayerState(self.transcoders, self.layer, self.x[mask.to(self.x.device)])
        if self.transcoders.writes_to(self.layer)[1:] and not torch.is_grad_enabled():
            self._last_part = mask, state  # for which each later layer will ask
        if self.is_hooked:  # its hooks must see all tokens
            ((_, code),), tokens = self.chunks(), self._tokens(mask)
            assert isinstance(code, ModuleCode)
            state._codes[0] = ModuleCode(code.values[tokens], code.output[tokens])
        return state

    def without_hooks(self) -> LayerState:
        """By the same dense computation, so that hooks that change nothing leave it bit for bit."""
        state = LayerState(self.transcoders, self.layer, self.x)
        if self.is_hooked:
            twin = without_hooks(self.transcoders.at(self.layer))
            output, values = twin.forward_with_activations(self.x.to(twin.W_dec))
            state._codes[0] = ModuleCode(values.flatten(0, -2), output.flatten(0, -2))
        return state

    def sparse_code(self, mask: Tensor) -> Tensor:
        """Sparse COO (chosen tokens, d_sae): the activations after all hooks and edits."""
        code = torch.cat([code.to_sparse() for _, code in self.at(mask).chunks()]).coalesce()
        if not self.changes:
            return code
        features = torch.cat([change.edit.features for change in self.changes]).unique()
        edited = self._edited(code.index_select(1, features).to_dense(), mask, features)
        rows, columns = edited.nonzero(as_tuple=True)
        others = ~torch.isin(code.indices()[1], features)
        indices = torch.cat([code.indices()[:, others], torch.stack([rows, features[columns]])], 1)
        values = torch.cat([code.values()[others], edited[rows, columns]])
        return torch.sparse_coo_tensor(
            indices, values, code.shape, check_invariants=False
        ).coalesce()

    def activations(self, mask: Tensor, features: Tensor, hooks: bool = True) -> Tensor:
        """(chosen tokens, len(features)), after the edits so far."""
        if (hooks and self.is_hooked) or (self._codes and not self.is_hooked):
            found = torch.cat([code.of(features) for _, code in self.chunks()])[self._tokens(mask)]
        else:
            formula = self.transcoders.formula(self.layer, hooks=False)
            found = formula.activations(self.x[mask.to(self.x.device)], features)
        return self._edited(found, mask, features)

    def edit(self, edit: FeatureEdit, mask: Tensor) -> None:
        """Edit the tokens that `mask` chooses, on top of any earlier edits."""
        tokens, weights = self._tokens(mask), self.transcoders.at(self.layer).W_dec
        delta = edit.offset.to(weights)
        if edit.factor is not None:
            old = self.activations(mask, edit.features, hooks=self.is_spliced)
            delta = delta + (edit.factor.to(weights) - 1) * old
        self.changes.append(Change(edit, tokens, delta))

    def unwritten(self, layer: int, shape: torch.Size) -> Iterator[Tensor]:
        """What each edit since the last call writes to a layer's y, which may have more rows."""
        changes, self._n_written[layer] = self.changes[self._n_written[layer] :], len(self.changes)
        for edit, tokens, delta in changes:
            each = delta @ self.transcoders.decoder_rows(self.layer, edit.features, layer)
            each, n_tokens = each.expand(len(tokens), -1), shape[:2].numel()
            if len(tokens) < n_tokens:
                each = each.new_zeros(n_tokens, each.shape[1]).index_copy_(0, tokens, each)
            yield each.view(shape)

    def _tokens(self, mask: Tensor) -> Tensor:
        return mask.flatten().nonzero()[:, 0].to(self.transcoders.at(self.layer).device)

    def _edited(self, activations: Tensor, mask: Tensor, features: Tensor) -> Tensor:
        """Activations (tokens, features) as the edits so far leave them."""
        tokens = self._tokens(mask)
        for edit, its_tokens, _ in self.changes:
            columns, its_columns = (features[:, None] == edit.features).nonzero(as_tuple=True)
            here = torch.isin(tokens, its_tokens).nonzero(), columns
            there = torch.isin(its_tokens, tokens).nonzero(), its_columns
            factor, offset = (
                torch.as_tensor(value)
                .to(activations)
                .expand(len(its_tokens), len(edit.features))[there]
                for value in (1 if edit.factor is None else edit.factor, edit.offset)
            )
            activations = activations.index_put(here, factor * activations[here] + offset)
        return activations
