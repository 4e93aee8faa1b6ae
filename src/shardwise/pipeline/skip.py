"""Skip connections: one layer puts a value aside and a later one takes it, on whichever stage."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardwise.errors import UsageError

Skips = dict[str, list[Any]]


class _Shelf(threading.local):
    def __init__(self) -> None:
        self.skips: Skips = {}


_shelf = _Shelf()


def stash(name: str, value: Any) -> None:
    """Put `value` aside for a later layer to `pop`. Call it in `forward`, with or without a pipeline.

    A name may be stashed again before it is popped: the newest value comes back first.
    """
    _shelf.skips.setdefault(name, []).append(value)


def pop(name: str) -> Any:
    """Take back the value that an earlier layer stashed under `name`."""
    values = _shelf.skips.get(name)
    if not values:
        raise UsageError(f"pop({name!r}) found nothing: an earlier layer must call stash({name!r}, value).")
    if len(values) == 1:
        del _shelf.skips[name]
    return values.pop()


@contextmanager
def carrying(skips: Skips) -> Iterator[None]:
    """Make `stash` and `pop` work on `skips`, one micro-batch's own."""
    outer, _shelf.skips = _shelf.skips, skips
    try:
        yield
    finally:
        _shelf.skips = outer
