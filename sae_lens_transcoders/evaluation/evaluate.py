"""Stream a corpus once, and measure each layer and the model with all of them spliced in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import torch
from sae_lens import Transcoder
from torch import Tensor, nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.batches import TokenBatch
from sae_lens_transcoders.data.rows import Data, Source
from sae_lens_transcoders.evaluation.layers import Evaluation, LayerTally
from sae_lens_transcoders.evaluation.tokens import NonSinks, turn_starts
from sae_lens_transcoders.evaluation.whole_model import WholeModelEvaluation, WholeModelTally
from sae_lens_transcoders.features.corpus import Corpus
from sae_lens_transcoders.graphs.attribution import attribute
from sae_lens_transcoders.models.rerun import lower_blocks_once
from sae_lens_transcoders.ops.statistics import OUTLIER_FACTOR
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import Reading, ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders


class SetEvaluation(dict[int, Evaluation]):
    """Each layer's `Evaluation`. `together` has the figures with all layers spliced in at once."""

    together = WholeModelEvaluation()

    def to_dict(self) -> dict[str, Any]:
        layers = [{"layer": layer} | own.to_dict() for layer, own in self.items()]
        return {"data": layers[0]["data"], "together": self.together.to_dict(), "layers": layers}

    def __repr__(self) -> str:
        return f"SetEvaluation({super().__repr__()}, together={self.together})"


@torch.no_grad()
def evaluate(
    model: nn.Module,
    transcoder: Transcoders,
    data: Data | Source,
    *,
    max_tokens: int | None = None,
    context_size: int | None = None,
    losses: bool | Literal["together"] = True,
    graph_prompts: Sequence[Any] = (),
    max_nodes: int | None = 1024,
    batch_tokens: int = 1024,
    outlier_factor: float = OUTLIER_FACTOR,
    progress: bool = False,
) -> Any:
    """Measure transcoders on one source: an `Evaluation` for one, or a `SetEvaluation` for a set.

    First positions, BOS, padding and attention sinks are left out of every figure, and keep the
    MLP's own output when a transcoder is spliced in. A start that conversations share counts once.

    Args:
        model: A TransformerBridge, a HookedTransformer or a Hugging Face model.
        transcoder: Any `sae_lens.Transcoder`, or a set.
        data: A file, a hub data set, a `datasets` object, or a list of texts or of other rows.
        max_tokens: Stop at the end of the context that reaches this many. By default, read all.
        context_size: For text; by default the transcoder's own. Conversations stay whole.
        losses: Also measure loss and KL, which takes two more passes for each layer, and two for a
            set as a whole. "together" measures only the latter.
        graph_prompts: For a set, also give the mean scores of these prompts' attribution graphs.
        max_nodes: For those graphs, as in `attribute`.
        batch_tokens: Tokens in a pass of the model, which bounds the memory.
        outlier_factor: How many times the median norm makes an attention sink; `inf` keeps them.
        progress: Show a progress bar.
    """
    replacement = ReplacementModel(model, transcoder)
    is_set = not isinstance(transcoder, Transcoder)
    adapter, layers = replacement.adapter, replacement.transcoders.layers
    replacement.transcoders.require_some()
    _check_requests(losses, graph_prompts, is_set)
    tallies = {layer: LayerTally(replacement, layer) for layer in layers}
    # First, so that a prompt or a model that graphs refuse does not waste the corpus's pass.
    scores = _graph_scores(replacement, graph_prompts, max_nodes, progress)
    layer_losses = bool(losses) and losses != "together"
    with adapter.exclusive_eval():
        first, last_layer = replacement.transcoders[0], None if layer_losses else layers[-1]
        corpus = Corpus(data, adapter, first, context_size, max_tokens, last_layer)
        whole = WholeModelTally(replacement, corpus.layout.template, outlier_factor)
        for batch, forward in corpus.batches(batch_tokens, progress):
            starts = turn_starts(batch, corpus.layout.template)
            with lower_blocks_once(adapter, layers[0]):
                _add_to_layers(
                    replacement, tallies, batch, starts, forward, layer_losses, outlier_factor
                )
                if is_set and losses and not batch.prefix:
                    whole.add(batch)
            if is_set and losses and batch.prefix:
                whole.add_with_prefix(batch, batch_tokens)
    name = public_name(corpus.source)
    results = SetEvaluation(
        {n: tally.result(name, corpus.left_out) for n, tally in tallies.items()}
    )
    results.together = replace(whole.result(), **scores)
    return results if is_set else results[layers[0]]


def _check_requests(losses: object, graph_prompts: object, is_set: bool) -> None:
    if losses not in (True, False, "together"):
        raise ValueError(f'losses must be True, False or "together", not {losses!r}.')
    if not isinstance(graph_prompts, list | tuple):
        raise ValueError(f"graph_prompts must be a list of prompts, not {graph_prompts!r:.60}.")
    if not is_set and (graph_prompts or losses == "together"):
        raise ValueError("Those figures are a set's. Give the transcoder in a list.")


def _add_to_layers(
    replacement: ReplacementModel,
    tallies: dict[int, LayerTally],
    batch: TokenBatch,
    starts: Tensor,
    forward: Callable[[], Tensor],
    losses: bool,
    outlier_factor: float,
) -> None:
    counted, stand_ins = NonSinks(batch.counted, outlier_factor), dict[int, Tensor]()

    def read(reading: Reading) -> None:
        stand_in = tallies[layer := reading.state.layer].add(
            reading, batch, counted.add(reading), starts
        )
        if losses:
            stand_ins[layer] = stand_in

    with replacement.reading(list(tallies), read, stop=not losses):
        hidden = replacement.adapter.hidden(forward)
    for layer in list(stand_ins):
        tallies[layer].add_losses(batch, forward, hidden, counted[layer], stand_ins.pop(layer))


def _graph_scores(
    replacement: ReplacementModel, prompts: Sequence[Any], max_nodes: int | None, progress: bool
) -> dict[str, Any]:
    if not prompts:
        return {}
    graph_of = partial(attribute, replacement.adapter.model, replacement.transcoders)
    bar = tqdm(prompts, "Tracing graphs", unit="prompt", disable=not progress)
    scores = [graph_of(prompt, max_nodes=max_nodes).scores for prompt in bar]
    return {
        "n_graphs": len(scores),
        "replacement_score": fmean(one.replacement for one in scores),
        "completeness_score": fmean(one.completeness for one in scores),
    }
