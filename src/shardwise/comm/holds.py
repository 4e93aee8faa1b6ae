"""Garbage collection across ranks: a rank's shards must outlive its own use of them, until no rank can read them."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial

from shardwise.comm.tree import children_of, parent_of
from shardwise.comm.wire import Message, Wire


class Claim:
    """While any rank has its claim, every rank keeps the thing that it stands for."""


class Holds:
    def __init__(self, wire: Wire, on_empty: Callable[[], None]) -> None:
        self.held: dict[int, object] = {}
        self._wire, self._on_empty = wire, on_empty
        self._children = children_of(wire.rank, wire.size)
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._released: Counter[int] = Counter()
        self._count = 0
        wire.handlers.update(release=self._on_release, free=self._on_free)

    def hold(self, thing: object) -> Claim:
        """Every rank calls this, in the same order. `thing` must not refer to the claim."""
        claim = Claim()
        with self._wire.changed:
            self._count += 1
            self.held[self._count] = thing
        self._claims.add(claim)
        weakref.finalize(claim, self._wire.call_soon, partial(self._release, self._count)).atexit = False
        return claim

    def any_claim(self) -> Claim | None:
        return next(iter(self._claims), None)

    def _release(self, number: int) -> None:
        with self._wire.changed:
            self._on_release(self._wire.rank, {"number": number})

    def _on_release(self, sender: int, message: Message) -> None:
        number = message["number"]
        self._released[number] += 1
        if self._released[number] > len(self._children):
            del self._released[number]
            if self._wire.rank == 0:
                self._on_free(0, {"number": number, "last": len(self.held) == 1})
            else:
                self._wire.send(parent_of(self._wire.rank), "release", number=number)

    def _on_free(self, sender: int, message: Message) -> None:
        for child in self._children:
            self._wire.send(child, "free", number=message["number"], last=message["last"])
        thing = self.held.pop(message["number"])
        if (free := getattr(thing, "free", None)) is not None:
            free()
        if message["last"]:
            self._on_empty()
