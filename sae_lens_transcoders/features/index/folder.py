"""An index's folder while it is written: its lock, what it holds already, and what a kill left."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from sae_lens_transcoders.features.index import passages
from sae_lens_transcoders.features.index.manifest import Manifest
from sae_lens_transcoders.features.index.table import FILE, FeatureTable
from sae_lens_transcoders.files import PARTIAL
from sae_lens_transcoders.models.identity import ModelIdentity
from sae_lens_transcoders.replacement.model import ReplacementModel
from sae_lens_transcoders.transcoders.fingerprint import fingerprint


def lock(folder: Path, stack: ExitStack) -> None:
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file. Name a folder.")
    try:
        stack.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise FileExistsError(f"Another process is writing {folder}.") from None


def saved_so_far(
    folder: Path, replacement: ReplacementModel, n_contexts: int | None, context_size: int | None
) -> FeatureTable | None:
    """The index that the folder has, if any. It must have been made in the same way."""
    if not (folder / FILE).exists():
        return None
    manifest, layers = (
        (saved := FeatureTable(folder / FILE)).manifest,
        replacement.transcoders.layers,
    )
    for name, given, own in [
        ("layers", layers, [one.layer for one in manifest.layers]),
        ("n_contexts", n_contexts, manifest.n_contexts),
        ("context_size", context_size, manifest.context_size),
    ]:
        if given not in (None, own):
            raise ValueError(
                f"The index in {folder} has {name} {own}, not {given}. Name another folder."
            )
    for layer in layers:
        manifest.require_transcoder(layer, fingerprint(replacement.transcoders, layer))
    ModelIdentity.from_metadata(manifest.model).require(
        replacement.adapter, layers[-1] + 1, "The index"
    )
    return saved


def remove_leftovers(folder: Path, manifest: Manifest) -> None:
    """Of a run that was killed before its next save."""
    saved = {file["name"] for file in manifest.passage_files}
    for file in (folder / passages.FOLDER).glob(passages.PATTERN):
        if file.name not in saved:
            file.unlink()
    for file in list(folder.glob(f"{PARTIAL}*/{FILE}")):
        shutil.rmtree(file.parent)


def file_of_rank(folder: Path, rank: int) -> Path:
    """In which it hands its tallies to the first rank."""
    return folder / f".rank-{rank}.parquet"
