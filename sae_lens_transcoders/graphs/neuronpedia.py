"""`graph.json`, in Neuronpedia's schema. What that has no place for goes under a key of our own."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch

from sae_lens_transcoders.features.index.neuronpedia import feature_id
from sae_lens_transcoders.files import require_known_version
from sae_lens_transcoders.graphs.annotated import AnnotatedGraph, Annotations
from sae_lens_transcoders.graphs.graph import Node, Scores
from sae_lens_transcoders.graphs.targets import Target

FORMAT_VERSION = 1
FILE, OUR_KEY = "graph.json", "sae_lens_transcoders"
_PLAIN_FIELDS = (
    "n_layers",
    "token_attribution",
    "n_active_features",
    "error_norms",
    "scores",
    "scores_of_expanded",
    "fingerprints",
)


class Graph(AnnotatedGraph):
    """An attribution graph that can be written as JSON, and loaded. `BaseGraph` describes it."""

    def to_dict(self) -> dict[str, Any]:
        """What `graph.json` holds: every node, and every edge that is not zero."""
        ordered, order = self.influence.double().sort(descending=True, stable=True)
        cumulative = (ordered.cumsum(0) / ordered.sum().clamp_min(1e-30))[order.argsort()].tolist()
        nodes = [
            self._node(node) | {"influence": share}
            for node, share in zip(self.nodes, cumulative, strict=True)
        ]
        ids, (rows, columns) = [node["node_id"] for node in nodes], self.weights.nonzero().T
        edges = zip(
            columns.tolist(), rows.tolist(), self.weights[rows, columns].tolist(), strict=True
        )
        ours = {"format_version": FORMAT_VERSION, "targets": list(map(asdict, self.targets))}
        ours["annotations"] = self.annotations and self.summary._asdict()
        groups, pinned = self.summary.groups, self.summary.pinned
        metadata = {"slug": "graph", "scan": self.model, "schema_version": 1, "transcoder_list": []}
        metadata |= {"prompt_tokens": self.tokens, "prompt": "".join(self.tokens)}
        return {
            "metadata": metadata
            | {OUR_KEY: ours | {name: getattr(self, name) for name in _PLAIN_FIELDS}},
            "qParams": {
                "pinnedIds": list(dict.fromkeys([*pinned, *(i for _, own in groups for i in own)])),
                "supernodes": [[name, *own] for name, own in groups],
                "linkType": "both",
                "clickedId": "",
                "sg_pos": "",
            },
            "nodes": nodes,
            "links": [
                {"source": ids[j], "target": ids[i], "weight": weight} for j, i, weight in edges
            ],
        }

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """From a `graph.json` that `save` wrote, or from its folder."""
        path = Path(path).expanduser()
        path = path / FILE if path.is_dir() else path
        try:
            saved = json.loads(path.read_bytes())
            version = saved["metadata"][OUR_KEY]["format_version"]
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is not a graph that this package saved: {error!r:.200}"
            ) from None
        require_known_version(version, FORMAT_VERSION, path)
        try:
            return cls._from_dict(saved)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"The graph in {path} is damaged: {error!r:.200}") from None

    @classmethod
    def _from_dict(cls, saved: dict[str, Any]) -> Self:
        metadata, ours = saved["metadata"], saved["metadata"][OUR_KEY]
        nodes = [Node(*node[OUR_KEY]) for node in saved["nodes"]]
        index = {node["node_id"]: i for i, node in enumerate(saved["nodes"])}
        weights = torch.zeros(sum(node.kind in ("target", "feature") for node in nodes), len(nodes))
        rows, columns = (
            [index[link[end]] for link in saved["links"]] for end in ("target", "source")
        )
        weights[rows, columns] = torch.tensor([float(link["weight"]) for link in saved["links"]])
        targets = [
            Target(**one | {"direction": tuple(one["direction"])}) for one in ours["targets"]
        ]
        plain: dict[str, Any] = {
            name: Scores(*ours[name]) if "scores" in name else ours[name]
            for name in _PLAIN_FIELDS
            if name in ours
        }
        return cls(
            model=metadata["scan"],
            tokens=metadata["prompt_tokens"],
            targets=targets,
            nodes=nodes,
            weights=weights,
            labels={one["node_id"]: one["clerp"] for one in saved["nodes"] if one["clerp"]},
            annotations=(own := ours.get("annotations")) and Annotations.from_dict(own),
            **plain,
        )

    def _node(self, node: Node) -> dict[str, Any]:
        layer, number, position = str(node.layer), node.number, node.position
        own: dict[str, Any]
        match node.kind:
            case "feature":
                own = {
                    "feature_type": "cross layer transcoder",
                    "feature": feature_id(node.layer, number),
                }
                own["clerp"] = self.label(node)
                own["activation"] = node.activation
            case "error":
                own = {"feature_type": "mlp reconstruction error", "feature": -1}
            case "input":
                layer, own = "E", {"feature_type": "embedding", "feature": position}
            case _:
                target = self.targets[number]
                layer, number = str(self.n_layers + 1), target.number
                own = {"feature_type": "logit", "feature": number, "token_prob": target.probability}
                own["clerp"] = f"Output {target.label} (p={target.probability:.3f})"
                own["is_target_logit"] = node.number == 0
        names = {
            "node_id": self.node_id(node),
            "jsNodeId": f"{layer}_{number}-{position}",
        }
        return names | {"layer": layer, "ctx_idx": position, "clerp": "", OUR_KEY: node} | own
