"""The released transcoders, read from `pretrained_yaml/`."""

from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from sae_lens_transcoders.files import shipped
from sae_lens_transcoders.models.architectures import layer_named, site_id


@dataclass(frozen=True)
class Released:
    release: str
    id: str
    repo_id: str
    path: str
    model: str
    conversion_func: str
    config_overrides: dict[str, Any]
    k: int
    """0 for ReLU. A file's own `args` outrank it."""
    variance_explained: float | None = None
    """The card's figure, which centres y on one scalar mean."""
    l0: float | None = None

    @property
    def layer(self) -> int | None:
        return layer_named(self.id)


@cache
def catalog() -> tuple[Released, ...]:
    entries = []
    for file in sorted(shipped("pretrained_yaml").glob("*.yaml")):
        for name, release in yaml.safe_load(file.read_bytes()).items():
            saes = release.pop("saes")
            entries += [Released(release=name, **release, **sae) for sae in saes]
    return tuple(entries)


def released_at(path: Path) -> Released | None:
    """The entry whose folder and file name the path ends in."""
    tail = "/".join(path.absolute().parts[-2:]).lower()
    return next((entry for entry in catalog() if entry.path == tail), None)


def released_as(name: str, layer: int | None = None) -> Released | None:
    """The entry for `RELEASE/ID`, or for `RELEASE` and a layer. None if it is no release's name."""
    release, _, sae_id = name.replace(":", "/").partition("/")
    entries = {entry.id: entry for entry in catalog() if entry.release == release}
    if not entries:
        return None
    sae_id = sae_id or ("" if layer is None else site_id(layer))
    if sae_id not in entries:
        raise ValueError(f"{release} has no id {sae_id!r}. Its ids are {', '.join(entries)}.")
    return entries[sae_id]


def nearest_release(name: str) -> str | None:
    names = [f"{entry.release}/{entry.id}" for entry in catalog()]
    return next(iter(get_close_matches(name, names, n=1)), None)
