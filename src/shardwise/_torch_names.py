"""A torch that lacks a private name that we use is refused at once, and not half-way through a run."""

import ast
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.errors import UnsupportedError

TESTED = "2.11 to 2.16"


def require_names(path: str, roots: Mapping[str, Any]) -> None:
    """Every dotted name in the source file that begins with one of `roots` must exist."""
    nodes = ast.walk(ast.parse(Path(path).read_text())) if Path(path).suffix == ".py" else ()
    missing = set()
    for name in {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}:
        root, *attributes = name.split(".")
        if root in roots and all(map(str.isidentifier, attributes)):
            try:
                functools.reduce(getattr, attributes, roots[root])
            except AttributeError:
                missing.add(name)
    if missing:
        raise UnsupportedError(
            f"torch {roots['torch'].__version__} lacks {min(missing, key=len)}, which Shardwise needs. "
            f"Shardwise is tested with torch {TESTED}: install one of those, or a newer Shardwise"
        )
