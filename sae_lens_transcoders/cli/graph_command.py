import sys
from argparse import Namespace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sae_lens_transcoders.cli import options
from sae_lens_transcoders.cli.tables import print_table
from sae_lens_transcoders.data.literals import parse_json
from sae_lens_transcoders.data.prompts import token_id
from sae_lens_transcoders.decisions.vector import Vector
from sae_lens_transcoders.files import save_under_free_name
from sae_lens_transcoders.graphs.checking import intervene
from sae_lens_transcoders.graphs.graph import require_shares
from sae_lens_transcoders.graphs.neuronpedia import FILE
from sae_lens_transcoders.graphs.targets import Margin, Preactivation, TargetChoice
from sae_lens_transcoders.models.loading import load_tokenizer
from sae_lens_transcoders.report.pages import REPORT, Graph, attribute, require_unused

N_SHOWN = 10


def run(args: Namespace) -> None:
    folder, prompt = require_unused(args.out, FILE), _prompt(args)
    require_shares(args.node_threshold, args.edge_threshold)
    if min(args.max_nodes, args.check) < 0:
        raise ValueError("--max_nodes and --check must not be negative.")
    transcoders = options.transcoders(args, args.transcoders)
    name, revision = options.model_source(args, transcoders)
    target = _target(args, load_tokenizer(name, revision=revision))
    index = options.index(args, transcoders)
    model = options.model(args, transcoders, exact=True)
    whole = attribute(model, transcoders, prompt, target, max_nodes=args.max_nodes, progress=True)
    graph = whole.prune(args.node_threshold, args.edge_threshold)
    graph = graph if index is None else graph.with_cards(index)
    folder = save_under_free_name(folder, graph.save)
    _print(graph)
    features = graph.features[: max(N_SHOWN, args.check)]
    effects = (
        intervene(model, transcoders, whole, features[: args.check], progress=True)
        if args.check
        else []
    )
    rows = [
        [
            f"{node.layer}:{node.number}",
            *([] if index is None else [graph.label(node)]),
            node.position,
            repr(graph.tokens[node.position]),
            node.activation,
            float(graph.influence[graph.index(node)]),
        ]
        for node in features
    ]
    columns = [
        "Feature",
        *([] if index is None else ["Label"]),
        "Position",
        "Token",
        "Activation",
        "Influence",
    ]
    if args.check:
        print(f"Ablating a feature changes the first target, {graph.targets[0].label!r}, by:")
        columns += ["Predicted", "Measured"]
        rows = [
            [*row, *(one[1:] if one else (None, None))] for row, one in zip_longest(rows, effects)
        ]
    print_table(columns, rows)
    print(f"The page is {folder / REPORT}, and the graph {folder / FILE}", file=sys.stderr)


def _prompt(args: Namespace) -> Any:
    if args.prompt is not None:
        return args.prompt
    file = Path(args.conversation).expanduser()
    return parse_json(file.read_bytes(), str(file))


def _target(args: Namespace, tokenizer: Any) -> TargetChoice:
    if args.against is not None and args.token is None:
        raise ValueError("--against goes with --token.")
    if args.vector is not None:
        return Vector.load(args.vector)
    if args.feature is not None:
        parts = args.feature.split(":")
        if len(parts) not in (2, 3) or not all(
            part.removeprefix("-").isdecimal() for part in parts
        ):
            raise ValueError(f"Name a feature as LAYER:N or LAYER:N:POSITION, not {args.feature}.")
        return Preactivation(*map(int, parts))
    if args.token is None:
        return None
    against = None if args.against is None else token_id(tokenizer, args.against)
    return Margin(token_id(tokenizer, args.token), against)


def _print(graph: Graph) -> None:
    values = (node.activation for node in graph.nodes)
    print_table(
        ["Target", "Probability", "Value"],
        (
            [t.label, t.probability if t.kind == "logit" else None, value]
            for t, value in zip(graph.targets, values, strict=False)
        ),
    )
    n_edges, (replacement, completeness) = int(graph.weights.count_nonzero()), graph.scores
    print(
        f"After pruning: {len(graph.features):,} of {graph.n_active_features:,} active features, "
        f"and {n_edges:,} edges. Before it, with unexpanded features counted as error, the "
        f"replacement score is {replacement:.2f} and completeness is {completeness:.2f}."
    )
