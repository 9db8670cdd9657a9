"""Fetch from a hub repository just the files of the transcoders that are wanted."""

import glob
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download

_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*?))?/?(?:@(.+))?")
_WEIGHT_FILES = (".pt", ".safetensors")
_FOLDER_FILES = ("cfg.json", "sae_weights.safetensors", "sae.safetensors")
_SET_FILES = ("config.json", "config.yaml")


class HubPath(NamedTuple):
    repo_id: str
    path: str = ""
    revision: str | None = None

    @classmethod
    def parse(cls, name: str) -> "HubPath | None":
        """`ORG/REPO[/PATH][@REVISION]`, unless it looks like a slip in a local path."""
        if not (match := _NAME.fullmatch(name)) or ".." in (match[2] or "").split("/"):
            return None
        owner = match[1].partition("/")[0]
        if not name.startswith("hf://") and (
            Path(owner).exists() or match[1].endswith(_WEIGHT_FILES)
        ):
            return None
        return cls(match[1], match[2] or "", match[3])

    def download(self, layers: str | None = None, force: bool = False) -> Path:
        """The local path. Of a folder of several, `layers` is a glob for the numbers to fetch."""
        options: dict[str, Any] = {"revision": self.revision, "force_download": force}
        try:
            if self.path.endswith(".pt"):
                return Path(hf_hub_download(self.repo_id, self.path, **options))
            root = snapshot_download(self.repo_id, allow_patterns=self._patterns(layers), **options)
        except (OSError, ValueError) as error:
            raise OSError(f"Cannot get {self} from the hub: {error}") from error
        return Path(root, self.path)

    def _patterns(self, n: str | None) -> list[str]:
        here = PurePosixPath(glob.escape(self.path))
        if here.name in _FOLDER_FILES:
            here = here.parent
        paths = [here, *(here / name for name in _FOLDER_FILES)]
        paths += [home / name for home in (here, *here.parents[:2]) for name in _SET_FILES]
        if n is not None:
            paths += [here / f"transcoder_layer{n}.pt", here / f"layer_{n}.safetensors"]
            blocks = ("blocks", "layers", "h", "language_model.layers")
            folders = [
                here / f"{b}.{n}.{mlp}"
                for b in blocks
                for mlp in ("mlp", "shared_mlp", "mlp.hook_in")
            ]
            paths += [folder / name for folder in folders for name in _FOLDER_FILES]
        return list(map(str, paths))

    def __str__(self) -> str:
        return f"{self.repo_id}/{self.path}".rstrip("/")
