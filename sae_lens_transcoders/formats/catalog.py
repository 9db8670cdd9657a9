"""The catalogue of releases: the built-in ones in `pretrained_yaml/`, and any a user registers."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from sae_lens_transcoders.config_files import read_config
from sae_lens_transcoders.files import shipped
from sae_lens_transcoders.models.hook_names import layer_named

OUR_LOADER = "sae_lens_transcoders"
"""The `conversion_func` that selects this package's loader, which reads all supported formats."""
USERS_FILES = "SAE_LENS_TRANSCODERS_RELEASES"

_registered: dict[Path, list[Released]] = {}


@dataclass(frozen=True)
class Released:
    """One released transcoder: a `saes` entry plus its release's fields, in SAELens's schema."""

    release: str
    id: str
    repo_id: str
    path: str
    model: str
    conversion_func: str | None = None
    config_overrides: dict[str, Any] = field(default_factory=dict)
    k: int | None = None
    """The k of TopK, or 0 for ReLU. Used for a `.pt` file that has no `args`."""
    variance_explained: float | None = None
    """As on the model card, which centres the MLP's output on one scalar mean, not per channel."""
    l0: float | None = None
    neuronpedia: str | None = None
    norm_scaling_factor: float | None = None
    repo_type: str | None = None

    def __post_init__(self) -> None:
        kinds = dict.fromkeys(("release", "id", "repo_id", "path", "model"), str) | {
            "conversion_func": str | None,
            "config_overrides": dict,
            "k": int | None,
            "variance_explained": int | float | None,
            "l0": int | float | None,
        }
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} cannot be {getattr(self, name)!r}")

        if self.repo_type not in (None, "model") and self.conversion_func == OUR_LOADER:
            raise TypeError(f"{OUR_LOADER} reads only model repositories")

    @property
    def layer(self) -> int | None:
        return layer_named(self.id)

    @property
    def metadata(self) -> dict[str, Any]:
        own = {"model_name": self.model, "release": self.release, "sae_id": self.id}
        return self.config_overrides | own


def catalog() -> list[Released]:
    return [*_built_in(), *(entry for entries in _registered.values() for entry in entries)]


@cache
def _built_in() -> list[Released]:
    files = sorted(shipped("pretrained_yaml").glob("*.yaml"))
    return [entry for file in files for entry in read_releases(file)]


def read_releases(file: Path) -> list[Released]:
    entries = []
    for name, release in read_config(file).items():
        try:
            shared = {
                k: v for k, v in release.items() if k not in ("saes", "links") and v is not None
            }
            entries += [Released(release=name, **shared, **sae) for sae in release["saes"]]
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"{name} in {file} needs a repo_id, a model and saes, each with an id and a path "
                f"({str(error).removeprefix('Released.__init__() ')})."
            ) from None
    if len({(entry.release, entry.id) for entry in entries}) < len(entries):
        raise ValueError(f"{file} has one id twice in a release.")
    return entries


def add_to_catalog(file: Path, taken: Iterable[str] = ()) -> list[Released]:
    """Register the releases in a file, replacing any that the same file registered before.

    Raises ValueError if a name is in `taken`, or belongs to another release in the catalogue.
    """
    file, entries = file.resolve(), read_releases(file)
    own = {entry.release for entry in _registered.get(file, ())}
    others = {*taken, *(entry.release for entry in catalog())} - own
    if clashes := others & {entry.release for entry in entries}:
        raise ValueError(f"{file} has a release {min(clashes)}, and that name is taken.")
    _registered[file] = entries
    return entries


def users_files() -> list[Path]:
    names = os.environ.get(USERS_FILES, "").split(os.pathsep)
    return [Path(name).expanduser() for name in names if name]


def released_at(path: Path) -> Released | None:
    """The built-in entry whose folder and file name match the last two parts of `path`."""
    tail = "/".join(path.absolute().parts[-2:]).lower()
    return next((entry for entry in _built_in() if entry.path == tail), None)


def released_as(release: str | None, sae_id: str | None) -> Released | None:
    return next((e for e in catalog() if (e.release, e.id) == (release, sae_id)), None)
