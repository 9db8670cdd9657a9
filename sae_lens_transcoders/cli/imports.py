"""Import the command that was asked for, which with SAELens is most of a short command's time."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """Imports make a million lasting objects, which garbage collections would go over and over."""
    is_fresh_process = "sae_lens" not in sys.modules and gc.isenabled()
    if is_fresh_process:
        gc.disable()
    try:
        return import_module(f"sae_lens_transcoders.cli.{name}")
    finally:
        if is_fresh_process:
            gc.freeze()
            gc.enable()
