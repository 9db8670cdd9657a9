"""Find the transcoders that a name means: a path, a released id or a hub repository."""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from sae_lens.constants import SAE_CFG_FILENAME
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from sae_lens_transcoders.formats import (
    circuit_tracer,
    circuit_tracer_clt,
    gemma_scope,
    release,
    sparsify,
)
from sae_lens_transcoders.formats.catalog import (
    OUR_LOADER,
    Released,
    catalog,
    released_as,
    released_at,
)
from sae_lens_transcoders.formats.hub import ALL_LAYERS, FOLDER_FILES, HubPath
from sae_lens_transcoders.models.hook_names import layer_named, layer_of_module
from sae_lens_transcoders.suggestions import did_you_mean


class OnDisk(NamedTuple):
    path: Path
    entry: Released | None = None

    @property
    def format(self) -> str:
        if self.path.is_dir():
            return "sparsify" if (self.path / sparsify.WEIGHTS).exists() else "sae_lens"
        if gemma_scope.layer_in_name(self.path) is not None:
            return "gemma_scope"
        if circuit_tracer_clt.layer_in_name(self.path) is not None:
            return "circuit_tracer_clt"
        return "circuit_tracer" if self.path.suffix.lower() == ".safetensors" else "release"

    @property
    def weight_files(self) -> list[Path]:
        if self.format == "circuit_tracer_clt":
            return [self.path, circuit_tracer_clt.decoder_file(self.path)]
        return [self.path, *self.path.glob("*.safetensors")]

    def __str__(self) -> str:
        return str(self.path)


class Listed(NamedTuple):
    """A transcoder in one of SAELens's own releases, which only its loaders can read."""

    release: str
    id: str

    @property
    def layer(self) -> int:
        number = re.search(r"(?:^|layers?|blocks|\bl)[._]?(\d+)", self.id)
        return int(number[1]) if number else 0

    def __str__(self) -> str:
        return f"{self.release}/{self.id}"


Place = OnDisk | Listed


def locate(source: str | Path, layer: int | None = None, several: bool = False) -> list[Place]:
    """The transcoders' places, in the order of their layers, downloaded if need be.

    Unless `several`, there is exactly one.
    """
    if (path := Path(source).expanduser()).exists():
        return on_disk(path, layer, several)
    listed = _ids_by_release()
    name, sae_id = _release_and_id(str(source), listed)
    if ids := listed.get(name):
        return [_released(name, one) for one in _chosen_ids(name, ids, sae_id, layer, several)]
    tail = f"/{sae_id}" if sae_id else ""
    releases = [one for one in listed if one.endswith(f"-{name}")]
    hint = did_you_mean(name, releases or listed, 0 if releases else 0.8, tail)
    if (remote := HubPath.parse(str(source))) is None:
        raise FileNotFoundError(f"{source} is not a file, a folder or a released id.{hint}")
    try:
        path = remote.download([str(layer)] if layer is not None else ALL_LAYERS if several else ())
    except OSError as error:
        raise FileNotFoundError(
            f"{source} is not a file, a folder or a released id.{hint} {error}"
        ) from None
    if not path.exists() or (path.is_dir() and not _is_one(path) and not transcoders_in(path)):
        _refuse_other_sets(path)
        advice = "pass `layer`, or its path there" if layer is None else f"none for layer {layer}"
        raise FileNotFoundError(f"{remote} on the hub is not a transcoder: {advice}.")
    if layer is None and not several and path.is_dir() and not _is_one(path):
        # The cache holds whichever layers were fetched before, which must not decide.
        raise ValueError(f"{remote} holds transcoders by layer: pass `layer` to pick one.")
    return on_disk(path, layer, several)


def on_disk(path: Path, layer: int | None = None, several: bool = False) -> list[Place]:
    if path.name in (*FOLDER_FILES, circuit_tracer.CONFIG):
        path = path.parent
    if not path.is_dir() or _is_one(path):
        return [OnDisk(path, released_at(path))]
    if not (found := transcoders_in(path)):
        _refuse_other_sets(path)
        raise ValueError(
            f"{path} holds no transcoder: no {SAE_CFG_FILENAME}, blocks.<N>.mlp, layers.<N>.mlp, "
            "transcoder_layer<N>.pt, or layer_<N>, W_enc_<N> or params_layer_<N>.safetensors."
        )
    return [OnDisk(one, released_at(one)) for one in _chosen(str(path), found, layer, several)]


def transcoders_in(folder: Path) -> list[tuple[int, Path]]:
    """What a folder of several holds, with their layers."""
    layers = ((_layer_in_name(entry), entry) for entry in folder.iterdir())
    return sorted((layer, entry) for layer, entry in layers if layer is not None)


def _layer_in_name(entry: Path) -> int | None:
    if entry.is_dir():
        layers = [layer_named(entry.name.lower()), layer_of_module(entry.name.lower())]
    else:
        layouts = release, circuit_tracer, circuit_tracer_clt, gemma_scope
        layers = [layout.layer_in_name(entry) for layout in layouts]
    return next((layer for layer in layers if layer is not None), None)


def _is_one(folder: Path) -> bool:
    return (folder / SAE_CFG_FILENAME).exists()


def _refuse_other_sets(folder: Path) -> None:
    if (folder / circuit_tracer.CONFIG).exists():
        try:
            circuit_tracer.read_set_config(folder, circuit_tracer.KIND, circuit_tracer_clt.KIND)
        except ValueError as error:
            raise ValueError(f"Cannot load {folder}: {error}.") from None


def _chosen[T](name: str, found: list[tuple[int, T]], layer: int | None, several: bool) -> list[T]:
    layers = sorted({number for number, _ in found})
    chosen = [(number, one) for number, one in found if layer in (None, number)]
    if not chosen or (layer is None and len(layers) > 1 and not several):
        wanted = (
            "pass `layer` to pick one, or in training `layers`"
            if layer is None
            else f"it has no layer {layer}"
        )
        raise ValueError(f"{name} holds layers {layers}: {wanted}.")
    for (number, one), (next_number, other) in pairwise(chosen):
        if number == next_number:
            raise ValueError(f"{name} has both {one} and {other} for layer {number}: name one.")
    return [one for _, one in chosen]


def _release_and_id(source: str, releases: Iterable[str]) -> tuple[str, str]:
    """A user's release may have a slash in its name, and an id may have several."""
    source = source.replace(":", "/", 1)
    known = [name for name in releases if f"{source}/".startswith(f"{name}/")]
    name = max(known, key=len, default=source.partition("/")[0])
    return name, source[len(name) + 1 :]


def _ids_by_release() -> dict[str, list[str]]:
    """Ours, the user's, and those of SAELens's own that are transcoders."""
    ours = {entry.release for entry in catalog()}
    return {
        name: list(listed.saes_map)
        for name, listed in get_pretrained_saes_directory().items()
        if name in ours or "transcoder" in f"{name} {listed.conversion_func}"
    }


def _chosen_ids(
    name: str, ids: list[str], sae_id: str, layer: int | None, several: bool
) -> list[str]:
    if sae_id:
        if sae_id not in ids:
            shown = f" Its ids are {', '.join(ids[:8])}{', ...' if ids[8:] else '.'}"
            raise ValueError(f"{name} has no id {sae_id!r}.{did_you_mean(sae_id, ids)}{shown}")
        return [sae_id]
    found = [(Listed(name, one).layer, one) for one in ids]
    return _chosen(name, sorted(found), layer, several)


def _released(name: str, sae_id: str) -> Place:
    entry = released_as(name, sae_id)
    if entry is None or entry.conversion_func != OUR_LOADER:
        return Listed(name, sae_id)
    return OnDisk(HubPath(entry.repo_id, entry.path).download(), entry)
