"""Single attention heads, among the "heads" parts that hold a layer's side by side."""

from torch import Tensor

from sae_lens_transcoders.decisions.branches import BranchRunner, Part, Parts, Variant, replacing

Head = tuple[int, int]
"""(layer, number)"""


def by_head(runner: BranchRunner, products: Parts) -> dict[Head, float]:
    """Sum each head's entries of tensors (heads x d_head,)."""
    return {
        (layer, head): total
        for (kind, layer), own in products.items()
        if kind == "heads"
        for head, total in enumerate(_split(runner, layer, own).sum(1).tolist())
    }


def patching_heads(runner: BranchRunner, heads: list[Head], source: Parts) -> Variant:
    """Give these heads the outputs that they had in another run."""
    edits = {}
    for layer in {layer for layer, _ in heads}:
        values = source[part := Part("heads", layer)]
        is_chosen = values.new_zeros(len(values)).bool()
        _split(runner, layer, is_chosen)[[head for own, head in heads if own == layer]] = True
        edits[part] = replacing(values, is_chosen)
    return Variant(parts=edits)


def _split(runner: BranchRunner, layer: int, values: Tensor) -> Tensor:
    return values.view(runner.inner_parts[layer].n_heads, -1)
