"""A torch that lacks a private name that we use is refused at once, and not half-way through a run."""

import ast
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.errors import UnsupportedError

TESTED = ("2.11", "2.13", "2.14", "2.16")


@functools.cache
def _dotted_names(path: str, in_functions: bool) -> set[str]:
    statements = ast.parse(Path(path).read_text()).body if path.endswith(".py") else []
    chosen = [statement for statement in statements if in_functions or not isinstance(statement, ast.FunctionDef)]
    return {ast.unparse(node) for top in chosen for node in ast.walk(top) if isinstance(node, ast.Attribute)}


def require_names(path: str, roots: Mapping[str, Any], in_functions: bool = True) -> None:
    """Every dotted name in the source file that begins with one of `roots` must exist."""
    if ".".join(roots["torch"].__version__.split(".")[:2]) in TESTED:
        return
    missing = set()
    for name in _dotted_names(path, in_functions):
        root, *attributes = name.split(".")
        if root in roots and all(map(str.isidentifier, attributes)):
            try:
                functools.reduce(getattr, attributes, roots[root])
            except AttributeError:
                missing.add(name)
    if missing:
        raise UnsupportedError(
            f"torch {roots['torch'].__version__} lacks {min(missing, key=len)}, which Shardwise needs. "
            f"Shardwise is tested with torch {', '.join(TESTED)}: install one of those, or a newer Shardwise"
        )
