"""Build a prompt's attribution graph: freeze the model, choose targets, and expand features."""

import operator

import torch
from torch import nn

from sae_lens_transcoders.data.documents import token_texts
from sae_lens_transcoders.data.prompts import Prompts, tokenize_one
from sae_lens_transcoders.graphs.expansion import Expansion
from sae_lens_transcoders.graphs.graph import scores
from sae_lens_transcoders.graphs.linearised import LinearisedPrompt
from sae_lens_transcoders.graphs.neuronpedia import Graph
from sae_lens_transcoders.graphs.targets import Target, TargetChoice, check_choice, resolve_targets
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.fingerprint import fingerprint
from sae_lens_transcoders.transcoders.sets import Transcoders


@torch.no_grad()
def attribute(
    model: nn.Module,
    transcoders: Transcoders,
    prompt: Prompts,
    target: TargetChoice = None,
    *,
    max_nodes: int | None = 1024,
    progress: bool = False,
) -> Graph:
    """The attribution graph of a prompt: the direct effects among its features, errors and inputs.

    Args:
        model: A TransformerBridge or a Hugging Face model.
        transcoders: For any of its layers. The graph starts at the lowest.
        prompt: Token ids, a text or a conversation.
        target: By default the likeliest next tokens. Otherwise a token, a `Margin` of one token
            over another, a `Vector`, or a feature's `Preactivation`.
        max_nodes: How many features to expand, the most influential first. None expands all.
        progress: Show a progress bar.
    """
    replacement = ReplacementModel(model, transcoders)
    adapter, transcoders = replacement.adapter, replacement.transcoders
    transcoders.require_some()
    if max_nodes is not None and operator.index(max_nodes) < 0:
        raise ValueError(f"max_nodes must not be negative, and is {max_nodes}.")
    ids, linearised, targets = _linearised(replacement, prompt, target)
    length = len(ids)
    by_token = linearised.token_attribution(targets[0])
    linearised.keep_only_graph()
    expansion = Expansion(linearised, targets)
    expansion.grow(max_nodes, progress)
    (weights, merged), n_errors = expansion.weights(), length * len(linearised.sources.layers)
    return Graph(
        model=public_name(adapter.name),
        n_layers=adapter.n_layers,
        tokens=token_texts(adapter.tokenizer, ids),
        targets=targets,
        nodes=expansion.nodes(ids, weights),
        weights=weights.cpu(),
        token_attribution=by_token + [0.0] * (length - len(by_token)),
        n_active_features=expansion.n_active,
        error_norms=linearised.error_norms,
        scores=scores(merged, expansion.target_weights, n_errors),
        scores_of_expanded=scores(weights, expansion.target_weights, n_errors),
        fingerprints=[(n, fingerprint(transcoders, n)) for n in transcoders.layers],
    )


@torch.no_grad()
def attribute_to_tokens(model: nn.Module, prompt: Prompts, target: TargetChoice) -> list[float]:
    """A graph's `token_attribution` alone, which needs no transcoders."""
    _, linearised, targets = _linearised(ReplacementModel(model), prompt, target)
    return linearised.token_attribution(targets[0])


def _linearised(
    replacement: ReplacementModel, prompt: Prompts, target: TargetChoice
) -> tuple[list[int], LinearisedPrompt, list[Target]]:
    adapter = replacement.adapter
    tokens = tokenize_one(prompt, adapter, replacement.transcoders.template_date)
    if not 2 <= (length := tokens.shape[1]) <= adapter.max_positions:
        raise ValueError(
            f"The prompt has {length:,} tokens, and needs 2 to {adapter.max_positions:,}."
        )
    choice = check_choice(target, replacement, length)
    with adapter.exclusive_eval():
        linearised = LinearisedPrompt(replacement, tokens)
    return (
        tokens[0].tolist(),
        linearised,
        resolve_targets(choice, adapter, linearised.logits, length),
    )
