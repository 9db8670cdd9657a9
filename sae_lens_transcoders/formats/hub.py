"""Fetch from a hub repository just the files of the transcoders that are wanted."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from huggingface_hub import constants, hf_hub_download, snapshot_download
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME

from sae_lens_transcoders.formats import (
    circuit_tracer,
    circuit_tracer_clt,
    gemma_scope,
    release,
    sparsify,
)
from sae_lens_transcoders.models.hook_names import bridge_hooks, mlp_modules, site_id

_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*?))?/?(?:@(.+))?")
_WEIGHT_FILES = (".pt", ".safetensors")
FOLDER_FILES = (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME, sparsify.WEIGHTS)
_SET_FILES = sorted({sparsify.RUN_CONFIG, circuit_tracer.CONFIG, gemma_scope.CONFIG})
ALL_LAYERS = ("[0-9]", "[0-9]" * 2, "[0-9]" * 3)
"""Not `*`, which would match across folders too."""


def is_in_cache(path: Path) -> bool:
    """Whether the hub's library owns the file. It replaces its files, and never rewrites them."""
    return path.resolve().is_relative_to(Path(constants.HF_HUB_CACHE).resolve())


class HubPath(NamedTuple):
    repo_id: str
    path: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> HubPath | None:
        """`ORG/REPO[/PATH][@REVISION]`, unless it looks like a slip in a local path."""
        if not (match := _NAME.fullmatch(name)) or ".." in (match[2] or "").split("/"):
            return None
        owner = match[1].partition("/")[0]
        if not name.startswith("hf://") and (
            Path(owner).exists() or match[1].endswith(_WEIGHT_FILES)
        ):
            return None
        return cls(match[1], match[2] or "", match[3])

    def download(self, layers: Sequence[str] = (), force: bool = False) -> Path:
        """The local path. Of a folder of several, `layers` has globs for the numbers to fetch."""
        options: dict[str, Any] = {"revision": self.revision, "force_download": force}
        try:
            if self.path.endswith(".pt"):
                return Path(hf_hub_download(self.repo_id, self.path, **options))
            root = snapshot_download(self.repo_id, allow_patterns=self._patterns(layers), **options)
        except (OSError, ValueError) as error:
            raise OSError(f"Cannot get {self} from the hub: {error}") from error
        return Path(root, self.path)

    def _patterns(self, layers: Sequence[str]) -> list[str]:
        here = PurePosixPath(glob.escape(self.path))
        here = here.parent if here.name in FOLDER_FILES else here
        paths = [here, *(home / name for home in (here, *here.parents[:2]) for name in _SET_FILES)]
        folders = [here]
        for n in layers:
            names = [layout.file_name(n) for layout in (release, circuit_tracer, gemma_scope)]
            paths += [here / name for name in (*names, *circuit_tracer_clt.file_names(n))]
            folders += [here / name for name in (site_id(n), bridge_hooks(n)[0], *mlp_modules(n))]
        paths += [folder / name for folder in folders for name in FOLDER_FILES]
        return list(map(str, paths))

    def __str__(self) -> str:
        return f"{self.repo_id}/{self.path}".rstrip("/")
