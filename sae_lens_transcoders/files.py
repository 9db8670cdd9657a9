"""Atomic writes, format version checks, and the data files that ship with the package."""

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
    """The path of a bundled folder: inside the package in a wheel, beside it in a checkout."""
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


def require_empty(folder: str | Path) -> Path:
    folder = Path(folder).expanduser()
    if folder.is_file() or any(not entry.name.startswith(PARTIAL) for entry in folder.glob("*")):
        raise FileExistsError(f"{folder} exists and is not empty. Name another.")
    return folder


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
    """Yield a temporary folder, and move its content to `destination` once it is fully on disk.

    A new destination appears in a single rename. An existing one keeps its other files, and the new
    ones are renamed into it one by one. Without `overwrite`, a name that exists by then raises
    FileExistsError and nothing changes, so exactly one of two concurrent writers succeeds.
    """
    is_new = not destination.exists()
    stage = (destination.parent if is_new else destination) / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    try:
        with _naming_in_errors(destination):
            stage.mkdir(parents=True)
            yield stage
            _chmod_and_fsync(stage)
            if not (is_new and _try_rename(stage, destination)):
                _merge(stage, destination, overwrite)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def staged_file(destination: Path, overwrite: bool = False) -> Iterator[Path]:
    """Like `staged`, for a single file."""
    with staged(destination.parent, overwrite) as stage:
        yield stage / destination.name


class NameTakenError(FileExistsError):
    """The destination's name is taken, as when another writer got there first.

    It has its own class so that `staged` can tell it from any other FileExistsError during a write.
    """


@contextmanager
def _naming_in_errors(destination: Path) -> Iterator[None]:
    try:
        yield
    except ConnectionError, NameTakenError:  # ConnectionError: another rank has died
        raise
    except (OSError, SafetensorError) as error:
        raise OSError(f"Could not write {destination}: {error}") from error


def _chmod_and_fsync(stage: Path) -> None:
    # safetensors creates owner-only files. The new folder's mode shows what the umask allows.
    mode = stage.stat().st_mode & 0o666
    for file in filter(Path.is_file, stage.rglob("*")):
        with suppress(PermissionError):  # on a file system without modes
            file.chmod(mode)
        with file.open("r+b") as written:
            os.fsync(written.fileno())


def _try_rename(stage: Path, destination: Path) -> bool:
    """Return False if another writer has since created a non-empty destination."""
    try:
        stage.rename(destination)
    except OSError:
        if not destination.exists():
            raise
        return False
    return True


def _merge(stage: Path, destination: Path, overwrite: bool) -> None:
    # Move cfg.json last, so that a half-moved transcoder does not load.
    entries = sorted(stage.iterdir(), key=lambda entry: (entry.name == "cfg.json", entry.name))
    with ExitStack() as undo:
        for entry in () if overwrite else entries:
            undo.callback(_claim(destination / entry.name, entry.is_dir()))
        undo.pop_all()
    for entry in entries:
        entry.replace(destination / entry.name)


def _claim(path: Path, is_folder: bool) -> Callable[[], None]:
    """Reserve a name by creating it empty, which only one process can do. Returns the undo."""
    try:
        path.mkdir() if is_folder else path.touch(exist_ok=False)
    except FileExistsError:
        raise NameTakenError(f"{path} exists, and is not overwritten.") from None
    return path.rmdir if is_folder else path.unlink
