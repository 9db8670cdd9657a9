"""A graph with words: its features' cards, and the pins, groups and names from its page."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Self

from sae_lens_transcoders.data.literals import parse_json
from sae_lens_transcoders.features.cards import Card, Profiles
from sae_lens_transcoders.features.index.labels import shown
from sae_lens_transcoders.features.index.reading import StoredIndex
from sae_lens_transcoders.files import require_known_version
from sae_lens_transcoders.graphs.graph import BaseGraph, Node
from sae_lens_transcoders.graphs.grouping import propose

ANNOTATIONS_VERSION = 1


class Annotations(NamedTuple):
    """The boxes of a graph's summary, and the names that a user gave. Nodes are named by id."""

    pinned: list[str]
    groups: list[tuple[str, list[str]]]
    names: dict[str, str]

    @classmethod
    def from_dict(cls, saved: Any) -> Annotations:
        match saved:
            case {"pinned": list(pinned), "groups": list(groups), "names": dict(names)}:
                if all(isinstance(g, list) and list(map(type, g)) == [str, list] for g in groups):
                    found = cls(pinned, list(map(tuple, groups)), names)
                    if all(isinstance(text, str) for text in (*found.ids, *names.values())):
                        return found
        raise ValueError("its pins, groups or names are damaged")

    @property
    def ids(self) -> list[str]:
        return [*self.pinned, *self.names, *(one for _, ids in self.groups for one in ids)]


@dataclass(frozen=True, eq=False, repr=False)
class AnnotatedGraph(BaseGraph):
    cards: dict[tuple[int, int], Card] = field(default_factory=dict)
    """By layer and feature. They hold text of the corpus, so `graph.json` has only their labels."""
    labels: dict[str, str] = field(default_factory=dict)
    annotations: Annotations | None = None

    @property
    def groups(self) -> dict[str, list[Node]]:
        """By name, as `intervene` takes them: from `with_annotations`, or else proposed."""
        return {name: [self._by_id[one] for one in ids] for name, ids in self.summary.groups}

    @property
    def pinned(self) -> list[Node]:
        return [self._by_id[one] for one in self.summary.pinned]

    @cached_property
    def summary(self) -> Annotations:
        """The annotations of the nodes that pruning has left, or else a proposal."""
        if (own := self.annotations) is None:
            members, pinned = propose(self)
            names = [self.label(nodes[0]) for nodes in members]
            groups = [
                (
                    name if names.count(name) == 1 else f"{name}, {self._role(nodes)}",
                    self._ids(nodes),
                )
                for name, nodes in zip(names, members, strict=True)
            ]
            return Annotations(self._ids(pinned), _with_distinct_names(groups), {})
        groups = [(name, [one for one in ids if one in self._by_id]) for name, ids in own.groups]
        return Annotations(
            [one for one in own.pinned if one in self._by_id],
            _with_distinct_names([group for group in groups if group[1]]),
            {one: name for one, name in own.names.items() if one in self._by_id},
        )

    @property
    def identity(self) -> str:
        """Of its prompt, targets and transcoders, and so the same after pruning."""
        signs = [fingerprint.partition("-")[0] for _, fingerprint in self.fingerprints]
        own = self.n_layers, self.tokens, [target.label for target in self.targets], signs
        return sha256(json.dumps(own).encode()).hexdigest()[:16]

    def with_cards(self, source: StoredIndex | Profiles) -> Self:
        """A new graph with cards and labels from an index, or from `profile_features`."""
        names = list(dict.fromkeys((node.layer, node.number) for node in self.features))
        if isinstance(source, StoredIndex):
            for layer, fingerprint in self.fingerprints:
                if layer in source.layers:
                    source.manifest.require_transcoder(layer, fingerprint)
            if names and not {layer for layer, _ in names} & set(source.layers):
                raise ValueError(
                    f"The index has layers {source.layers}, and the graph none of them."
                )
            found = source.cards(name for name in names if name[0] in source.layers)
        elif isinstance(source, Profiles):
            found = source.profiles
        else:
            raise ValueError(
                f"Give a `FeatureIndex`, as from `FeatureIndex.load`, not {source!r:.60}."
            )
        cards = self.cards | {(card.layer, card.feature): card for card in found}
        labels = {
            self.node_id(node): cards[node.layer, node.number].label
            for node in self.features
            if (node.layer, node.number) in cards
        }
        return replace(self, cards=cards, labels=self.labels | labels)

    def with_annotations(self, file: str | Path) -> Self:
        """A new graph with the pins, groups and names that its page saved."""
        saved = parse_json((file := Path(file).expanduser()).read_bytes(), str(file))
        if not isinstance(saved, dict) or "graph" not in saved:
            raise ValueError(f"{file} is not the annotations.json that a graph's page saves.")
        require_known_version(saved.get("format_version"), ANNOTATIONS_VERSION, file)
        try:
            annotations = Annotations.from_dict(saved)
            if saved["graph"] != self.identity:
                raise ValueError("it is for another prompt, target or transcoder")
            if missing := [one for one in annotations.ids if one not in self._by_id]:
                raise ValueError(f"this graph has no node {missing[0]:.40}. Was it pruned further?")
        except ValueError as error:
            raise ValueError(f"Cannot use {file}: {error}") from None
        return replace(self, annotations=annotations)

    def label(self, node: Node) -> str:
        """The user's name for it, or else its card's label, or else its place."""
        names = {} if self.annotations is None else self.annotations.names
        return names.get(self.node_id(node)) or self.default_label(node)

    def default_label(self, node: Node) -> str:
        token = shown(self.tokens[node.position])
        match node.kind:
            case "target":
                return self.targets[node.number].label.replace("\n", "↵")
            case "feature":
                return (
                    self.labels.get(self.node_id(node)) or f"{node.layer}:{node.number} at {token}"
                )
        return token if node.kind == "input" else f"error at {token}"

    def node_id(self, node: Node) -> str:
        """As in `graph.json`."""
        if node.kind == "target":
            return f"{self.n_layers + 1}_{self.targets[node.number].number}_{node.position}"
        return f"{'E' if node.kind == 'input' else node.layer}_{node.number}_{node.position}"

    def _role(self, nodes: list[Node]) -> str:
        verb = "raises" if self.effects[self.index(nodes[0])] > 0 else "lowers"
        return f"{verb} from L{min(node.layer for node in nodes)}"

    def _ids(self, nodes: Iterable[Node]) -> list[str]:
        return list(map(self.node_id, nodes))

    @cached_property
    def _by_id(self) -> dict[str, Node]:
        return dict(zip(self._ids(self.nodes), self.nodes, strict=True))


def _with_distinct_names(groups: list[tuple[str, list[str]]]) -> list[tuple[str, list[str]]]:
    named: dict[str, list[str]] = {}
    for name, ids in groups:
        choices = (f"{name} ({n})" if n > 1 else name for n in range(1, len(groups) + 1))
        named[next(choice for choice in choices if choice not in named)] = ids
    return list(named.items())
