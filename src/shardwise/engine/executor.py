"""Running a schedule that all ranks have agreed on.

A step is the name of a Gathering or of a Bucket to reduce. A negated name only marks a place: that rank has the weights
at hand, and passing the mark tells it that the reductions before it may go.
"""

from collections.abc import Callable, Mapping
from typing import Any

from shardwise.comm.control import schedule
from shardwise.comm.control.tally import Offer
from shardwise.engine.bucket import Bucket
from shardwise.engine.unit import Gathered, UnitWeights


class Executor:
    def __init__(
        self,
        offer: Offer,
        named: Mapping[int, Any],
        gather: Callable[[UnitWeights], Gathered],
        reduce: Callable[[Bucket], None],
    ) -> None:
        self._steps = offer["steps"]
        self._things: list[Any] = [named[step] if step > 0 else None for step in self._steps]
        self._launches = schedule.launch_order(
            [isinstance(thing, UnitWeights) for thing in self._things], offer["prefetch"]
        )
        self._gather, self._reduce = gather, reduce
        self._next = 0
        self._fetched: dict[int, Gathered] = {}

    def find(self, name: int, mark_will_do: bool) -> int | None:
        for position in range(self._next, len(self._steps)):
            if self._steps[position] == name or (mark_will_do and self._steps[position] == -name):
                return position
        return None

    def skips_steps(self, target: int) -> bool:
        """Whether going to `target` passes a step for which this rank has no use, and so may put it ahead of others.

        A bucket with an unused parameter never completes, so passing its reduction is how every rank sends it.
        """
        passed = self._things[self._next : target]
        return any(thing is not None and getattr(thing, "unsharded_grad", None) is None for thing in passed)

    def advance(self, target: int) -> Gathered | None:
        """Launch what is due up to and at `target`, and return the weights that the step there gathers."""
        self._release_before(target)
        for launches in self._launches[self._next : target + 1]:
            for position in launches:
                thing = self._things[position]
                if isinstance(thing, Bucket):
                    self._reduce(thing)
                elif thing is not None:
                    self._fetched[position] = self._gather(thing)
                    self._release_before(target)  # This rank may only be taking part for the others' sake.
        self._next = target + 1
        return self._fetched.pop(target, None)

    def finish(self) -> None:
        """Take part in all remaining steps, which other ranks may need."""
        self.advance(len(self._steps))

    def _release_before(self, target: int) -> None:
        for position in [position for position in self._fetched if position < target]:
            self._things[position].release_unused(self._fetched.pop(position))
