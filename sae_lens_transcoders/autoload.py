"""Attach the plugin as soon as `sae_lens` has been imported.

SAELens has no plugin entry points, so an import hook on `sys.meta_path` waits for it. The hook also
watches this package's modules: if one of them imports SAELens, attaching must wait until that
module has finished importing.
"""

import os
import sys
lazy from importlib.machinery import ModuleSpec
lazy from types import ModuleType
lazy from typing import Any

DISABLE = "SAE_LENS_TRANSCODERS_DISABLE"


def is_disabled() -> bool:
    return os.environ.get(DISABLE, "").lower() not in ("", "0", "false")


def arm() -> None:
    """Attach now if SAELens is already imported, and otherwise install the import hook."""
    if "sae_lens" in sys.modules:
        _attach()
    elif not is_disabled() and not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def _attach() -> None:
    if is_disabled():
        return
    try:
        from sae_lens_transcoders.plugin import attach

        attach()
    except Exception as error:
        # Not `warnings.warn`: under `-W error` that would break `import sae_lens`.
        print(
            f"sae_lens_transcoders could not attach to SAELens ({type(error).__name__}: {error}). "
            f"SAELens works without it; set {DISABLE}=1 to skip the attempt.",
            file=sys.stderr,
        )


class _Watcher:
    """A finder that only delegates. It attaches the plugin when the outermost import ends."""

    open_imports = 0

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "sae_lens" and not name.startswith("sae_lens_transcoders."):
            return None
        for finder in sys.meta_path:
            if not isinstance(finder, _Watcher) and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def watch(self, loader: Any, module: ModuleType) -> None:
        self.open_imports += 1
        try:
            loader.exec_module(module)
        finally:
            self.open_imports -= 1
        if not self.open_imports and "sae_lens" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            _attach()


class _WatchedLoader:
    """Wraps a module's loader, so that the watcher sees the import start and end."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.watch(self._loader, module)
