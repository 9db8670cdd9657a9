"""Import the command that was asked for, which with SAELens is most of a short command's time."""

import atexit
import gc
import sys
from importlib import import_module
from types import ModuleType

_NEED_NO_MODEL = "inspect_command", "convert_command", "preview_command"
"""These use little of what the lenses import, so that is imported only as it is used."""
_LENSES = "sae_lens", "sae_lens_transcoders", "transformer_lens"


def import_quickly(name: str, owns_process: bool = False) -> ModuleType:
    """Changes nothing in a process that has other work, as shown by its having SAELens already.

    Lazy imports skip side effects that later work may need, so only `owns_process` allows them.
    """
    module = f"sae_lens_transcoders.cli.{name}"
    if "sae_lens" in sys.modules or not gc.isenabled():
        return import_module(module)
    if owns_process and name in _NEED_NO_MODEL:
        sys.set_lazy_imports_filter(lambda importer, *_: str(importer).partition(".")[0] in _LENSES)
        sys.set_lazy_imports("all")
    # Imports make a million lasting objects, which collections would go over again and again.
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would report its own as leaks
