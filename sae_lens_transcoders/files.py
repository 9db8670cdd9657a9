"""Atomic writes."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

PARTIAL = ".partial-"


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
