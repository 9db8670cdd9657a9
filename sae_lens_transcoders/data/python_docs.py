"""A corpus that every Python has: the documentation strings of its standard library."""

import ast
import random
import sysconfig
from pathlib import Path

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
_NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "lib2to3"}


def docstrings() -> list[str]:
    """Each one once, in a fixed random order."""
    library = Path(sysconfig.get_path("stdlib"))
    folders = [library, *(f for f in library.iterdir() if f.name not in _NOT_THE_LIBRARY)]
    found = {
        text
        for folder in folders
        for file in folder.glob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, _DOCUMENTED) and len(text := ast.get_docstring(node) or "") > 100
    }
    return random.Random(0).sample(sorted(found), len(found))
