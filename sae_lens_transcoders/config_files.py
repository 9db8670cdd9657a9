"""Read a JSON or YAML config file, which may be untrusted, within size limits."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_EXPANDED = 2 * MAX_BYTES
"""The limit once YAML aliases are expanded: a few lines can expand to billions of values.

Each value counts as its length plus four.
"""


def read_config(file: Path) -> dict[str, Any]:
    kind = "JSON" if file.suffix.lower() == ".json" else "YAML"
    with file.open("rb") as stream:
        if len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB for settings.")
    try:
        settings = json.loads(data) if kind == "JSON" else yaml.load(data, _Loader)
    except Exception as error:  # PyYAML raises more than YAMLError, as for `!!bool x`
        raise ValueError(f"{file} is not valid {kind}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must map names to values.")
    return settings


class _Loader(yaml.SafeLoader):
    """A SafeLoader that limits aliases, rejects duplicate keys, and reads 5e-4 as a float.

    PyYAML on its own reads 5e-4 and 1e6 as strings.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        waiting, size = [node], 0
        while waiting:
            part = waiting.pop()
            if (size := size + 4 + len(part.value)) > MAX_EXPANDED:
                raise yaml.YAMLError(f"its aliases expand to over {MAX_EXPANDED >> 20} MiB")
            waiting += _children(part)
        return super().construct_document(node)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    names = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise yaml.YAMLError(f"{repeated[0]} is given twice")
    return [part for pair in node.value for part in pair]


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None
)
