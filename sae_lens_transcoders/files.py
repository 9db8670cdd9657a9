"""Atomic writes, versions of formats, and the files that come with the package."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

PARTIAL = ".partial-"


def shipped(name: str) -> Path:
    """A folder of ours: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return next(filter(Path.is_dir, (package / name, package.parent / name)))


def require_known_version(version: object, latest: int, what: object) -> None:
    if type(version) is not int or version > latest:
        raise ValueError(
            f"{what} has format {version!r:.20}: upgrade sae_lens_transcoders to read it."
        )


def refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if b"version https://git-lfs" in stream.read(64):
            raise ValueError(
                f"{file.name} is a Git LFS pointer, not the weights; run `git lfs pull`"
            )


def free_name(path: Path) -> Path:
    """`path`, or else the first of `path-1`, `path-2` and so on that does not exist."""
    names = (Path(f"{path}-{n}") if n else path for n in count())
    return next(name for name in names if not name.exists())


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A folder to write in, whose content reaches `destination` only once it is whole on disk.

    A new destination appears in one rename. One that exists keeps its other files, and takes the
    new ones by a rename each, `cfg.json` last.
    """
    merge = destination.exists()
    stage = (destination if merge else destination.parent) / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    try:
        stage.mkdir(parents=True)
        yield stage
        for file in filter(Path.is_file, stage.rglob("*")):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        if merge:
            for entry in sorted(stage.iterdir(), key=lambda entry: entry.name == "cfg.json"):
                entry.replace(destination / entry.name)
        else:
            stage.rename(destination)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {destination}: {error}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """The same for one file."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with staged(destination.parent) as stage:
        yield stage / destination.name
