"""Repositories in the offline hub cache, which the real download functions then find."""

import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants


@contextmanager
def repository(repo_id):
    """Gives the folder to put the repository's files in."""
    home = Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")
    commit = uuid.uuid4().hex + "0" * 8
    for folder in ("refs", f"snapshots/{commit}"):
        (home / folder).mkdir(parents=True)
    (home / "refs" / "main").write_text(commit)
    try:
        yield home / "snapshots" / commit
    finally:
        shutil.rmtree(home)
