"""Why a model calls a tool, or does not, at one turn of one conversation."""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from sae_lens_transcoders.data.documents import is_rendered, token_texts
from sae_lens_transcoders.data.pairs import pair_template
from sae_lens_transcoders.data.prompts import tokenize_one
from sae_lens_transcoders.data.rows import Row, names_a_file
from sae_lens_transcoders.data.spans import find_spans
from sae_lens_transcoders.data.turns import Turn, call_token, chosen_turn, turns_of
from sae_lens_transcoders.data.words import without
from sae_lens_transcoders.decisions import carriers
from sae_lens_transcoders.decisions.branches import BranchRunner
from sae_lens_transcoders.decisions.carriers import CarryingHead, CheckedFeature
from sae_lens_transcoders.decisions.contrast import scores_of
from sae_lens_transcoders.decisions.generations import greedy_continuation
from sae_lens_transcoders.decisions.removals import Removal, Remover, leaders_of, positions_of
from sae_lens_transcoders.features.index.reading import StoredIndex
from sae_lens_transcoders.graphs.attribution import attribute, attribute_to_tokens
from sae_lens_transcoders.graphs.neuronpedia import Graph
from sae_lens_transcoders.graphs.targets import Margin
from sae_lens_transcoders.models.precision import warn_of_16_bits
from sae_lens_transcoders.privacy import public_name
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.sets import Transcoders

BUDGET, N_NEW_TOKENS = 4500, 24
NODES_TIMES_TOKENS, FEWEST_NODES, MOST_NODES = 50_000, 16, 200


@dataclass(frozen=True)
class PromptEdit:
    """The smallest removal found that flips the decision, or failing that the strongest words'."""

    removed: list[Removal]
    flips: bool
    margin: float
    text: str
    """What the model then writes."""
    heads: list[CarryingHead]
    heads_push: float
    """Of all those heads together."""


@dataclass(frozen=True)
class Why:
    """A margin is the token's logit minus the best other one. A push is a part of that margin."""

    model: str
    token: str
    rival: str
    is_call_token: bool
    turn: int
    recorded_call: bool | None
    probability: float
    margin: float
    text: str
    """What the model writes, greedily."""
    tokens: list[str]
    token_attribution: list[float]
    spans: list[Removal]
    words: list[Removal]
    """First those that do most for the model's decision."""
    edit: PromptEdit | None
    features: list[CheckedFeature] = field(default_factory=list)
    graph: Graph | None = None

    def measured_pushes(self) -> list[float]:
        """For each token, its word's push, or 0 if that was not removed."""
        pushes = {at: word.push or 0.0 for word in self.words for at in word.positions}
        return [pushes.get(at, 0.0) for at in range(len(self.tokens))]


def why(
    model: nn.Module,
    conversation: Any,
    token: str | int | None = None,
    transcoders: Transcoders | None = None,
    *,
    turn: int | None = None,
    index: StoredIndex | None = None,
    budget: int | None = None,
    max_nodes: int | None = None,
    progress: bool = False,
) -> Why:
    """Find the words, heads and features behind one decision, and the least that flips it.

    Args:
        model: A TransformerBridge or a Hugging Face model.
        conversation: A list of messages, a row in any shape that we read, text, or token ids.
        token: By default the token with which this model starts a tool call.
        transcoders: For any layers. Without them, there is no graph and no features.
        turn: Which of the assistant's turns: 1 is its first, and -1 its last. By default the one
            that the user awaits, or else its last call.
        index: A `FeatureIndex`, for the features' labels and cards.
        budget: How many tokens may be run again to test removals: at least 4,500 by default.
        max_nodes: Features in the graph; by default 16 to 200, and fewer on a longer prompt.
        progress: Show progress bars.
    """
    replacement = ReplacementModel(model, () if transcoders is None else transcoders)
    adapter, transcoders = replacement.adapter, replacement.transcoders
    if index is not None:
        transcoders.require_some()
        index.own_transcoders(transcoders, transcoders.layers)
    target, chosen = _decision(replacement, conversation, token, turn)
    prompt = tokenize_one(chosen.prompt(), adapter, None)[0].tolist()
    if (
        operator.index(budget := max(BUDGET, 3 * len(prompt) // 2) if budget is None else budget)
        < 0
    ):
        raise ValueError(f"The budget must not be negative, and is {budget}.")
    warn_of_16_bits(adapter.dtype)
    tokens, runner = token_texts(adapter.tokenizer, prompt), BranchRunner(replacement, [])
    total = 6 * len(prompt) + budget
    # The bar counts tokens that are run. The attribution is worth about four runs of the prompt.
    with tqdm(desc="Explaining", total=total, unit="token", disable=not progress) as bar:
        graph = _graph(replacement, prompt, target, index, max_nodes) if transcoders else None
        attribution = (
            graph.token_attribution if graph else attribute_to_tokens(model, prompt, Margin(target))
        )
        bar.update(4 * len(prompt))
        runner = runner.sharing(prompt[: _n_shared(runner, tokens)])
        with runner.at(prompt) as tail:
            logits, text = tail.logits(), greedy_continuation(tail, N_NEW_TOKENS)
            features = carriers.checked_features(tail, graph, target) if graph else []
        bar.update(len(prompt))
        margin = float(scores_of(logits, target).margin)
        remover = Remover(runner, prompt, target, margin, budget, bar.update)
        spans, words = remover.spans(tokens, attribution), remover.words(tokens, attribution)
        removed = remover.flip(words, spans) or leaders_of(words, margin) or words[:1]
        edit = _edit(runner, prompt, tokens, target, margin, removed) if removed else None
        bar.update(total - bar.n)
    rival = next(other for other in logits.topk(2).indices.tolist() if other != target)
    names = (adapter.tokenizer.decode([one]) for one in (target, rival))
    return Why(
        public_name(adapter.name),
        token=next(names),
        rival=next(names),
        is_call_token=token is None or _is_call_token(replacement, target),
        turn=chosen.number,
        recorded_call=chosen.called,
        probability=float(logits.softmax(0)[target]),
        margin=margin,
        text=text,
        tokens=tokens,
        token_attribution=attribution,
        spans=spans,
        words=words,
        edit=edit,
        features=features,
        graph=graph,
    )


def _decision(
    replacement: ReplacementModel, conversation: Any, token: str | int | None, turn: int | None
) -> tuple[int, Turn]:
    adapter, date = replacement.adapter, replacement.transcoders.template_date
    template = pair_template(adapter.tokenizer, date)
    if names_a_file(conversation):
        raise ValueError(
            f"Give one conversation, not the file {conversation}. The `why` command reads files."
        )
    if hasattr(conversation, "ndim") or (
        isinstance(conversation, str) and not is_rendered(conversation)
    ):
        conversation = tokenize_one(conversation, adapter, date)[0].tolist()
    row = Row.of(
        "The conversation",
        {"prompt": conversation} if isinstance(conversation, str) else conversation,
    )
    target = call_token(template, token)
    return target, chosen_turn(turns_of(row, template, target), turn)


def _is_call_token(replacement: ReplacementModel, token: int) -> bool:
    try:
        return token == call_token(pair_template(replacement.adapter.tokenizer, None))
    except ValueError:
        return False


def _graph(
    replacement: ReplacementModel,
    prompt: list[int],
    token: int,
    index: StoredIndex | None,
    max_nodes: int | None,
) -> Graph:
    if max_nodes is None:
        max_nodes = min(MOST_NODES, max(FEWEST_NODES, NODES_TIMES_TOKENS // len(prompt)))
    inputs = replacement.adapter.model, replacement.transcoders, prompt, Margin(token)
    graph = attribute(*inputs, max_nodes=max_nodes).prune(0.9)
    return graph if index is None else graph.with_cards(index)


def _n_shared(runner: BranchRunner, tokens: list[str]) -> int:
    """A recurrent state cannot be cut back, so it is kept from before the last turn but one."""
    return len(tokens) - 1 if runner.shared.can_cut else find_spans(tokens)[-2:][0].start


def _edit(
    runner: BranchRunner,
    prompt: list[int],
    tokens: list[str],
    token: int,
    margin: float,
    removed: list[Removal],
) -> PromptEdit:
    with runner.at(without(prompt, positions_of(removed))) as tail:
        trace, text = tail.run()[0], greedy_continuation(tail, N_NEW_TOKENS)
    after = float(scores_of(trace.logits, token).margin)
    with runner.at(prompt) as tail:
        heads = carriers.carrying_heads(
            tail, tokens, token, trace.parts, 1 if margin > after else -1
        )
    return PromptEdit(removed, (after > 0) != (margin > 0), after, text, *heads)
