"""Atomic writes, versions of formats, and the files that come with the package."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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


def numbered(path: Path) -> Iterator[Path]:
    """`path`, `path-1`, `path-2` and so on."""
    yield path
    stem = path if path.name not in ("", "..") else path.resolve()
    yield from (Path(f"{stem}-{number}") for number in count(1))


def save_under_free_name(wanted: Path, save: Callable[[Path], object]) -> Path:
    """Try the `numbered` names until `save` raises no FileExistsError, and return that name."""
    names = numbered(wanted)
    while True:
        with suppress(FileExistsError):
            save(path := next(names))
            return path


@contextmanager
def staged(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """A folder to write in, whose content reaches `destination` only once it is whole on disk.

    A new destination appears in one rename. One that exists keeps its other files, and takes the
    new ones by a rename each. Unless `overwrite`, a name that is taken by then raises
    FileExistsError and nothing changes: of two writers that finish together, exactly one succeeds.
    """
    is_new = not destination.exists()
    stage = (destination.parent if is_new else destination) / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    try:
        with _naming(destination):
            stage.mkdir(parents=True)
            yield stage
            _finish_files(stage)
            if not (is_new and _renamed(stage, destination)):
                _merge(stage, destination, overwrite)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def staged_file(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """The same for one file."""
    with staged(destination.parent, overwrite) as stage:
        yield stage / destination.name


class NameTakenError(FileExistsError):
    """Tells a lost race from any other write that fails because something exists."""


@contextmanager
def _naming(destination: Path) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, NameTakenError):  # the first means a lost rank
        raise
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {destination}: {error}") from error


def _finish_files(stage: Path) -> None:
    # safetensors makes its files private. The new folder's mode shows what the umask allows.
    mode = stage.stat().st_mode & 0o666
    for file in filter(Path.is_file, stage.rglob("*")):
        with suppress(PermissionError):  # on a file system without modes
            file.chmod(mode)
        with file.open("r+b") as written:
            os.fsync(written.fileno())


def _renamed(stage: Path, destination: Path) -> bool:
    """False if the destination has appeared since, with something in it."""
    try:
        stage.rename(destination)
    except OSError:
        if not destination.exists():
            raise
        return False
    return True


def _merge(stage: Path, destination: Path, overwrite: bool) -> None:
    # The config is filled last, so that a half-moved transcoder does not load.
    entries = sorted(stage.iterdir(), key=lambda entry: (entry.name == "cfg.json", entry.name))
    with ExitStack() as undo:
        for entry in () if overwrite else entries:
            undo.callback(_claim(destination / entry.name, entry.is_dir()))
        undo.pop_all()
    for entry in entries:
        entry.replace(destination / entry.name)


def _claim(path: Path, is_folder: bool) -> Callable[[], None]:
    """Create it empty, which only one process can do. Returns how to give it up."""
    try:
        path.mkdir() if is_folder else path.touch(exist_ok=False)
    except FileExistsError:
        raise NameTakenError(f"{path} exists, and is not overwritten.") from None
    return path.rmdir if is_folder else path.unlink
