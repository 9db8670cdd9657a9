"""Repositories in the offline hub cache, which the real download functions then find."""

import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants


@contextmanager
def repository(repo_id, cache=None):
    """Gives the folder to put the repository's files in."""
    home = Path(cache or constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}")
    try:
        yield _commit(home, "main")
    finally:
        shutil.rmtree(home)


def new_commit(snapshot, branch):
    """Point a branch of the same repository at a new, empty folder, and give that."""
    return _commit(snapshot.parents[1], branch)


def _commit(home, branch):
    commit = uuid.uuid4().hex + "0" * 8
    for folder in ("refs", f"snapshots/{commit}"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    (home / "refs" / branch).write_text(commit)
    return home / "snapshots" / commit
