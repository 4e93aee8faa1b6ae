"""One forward or backward pass: the schedule that it expects, and the trace from which the next one learns."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import Any

from shardwise.comm.control import schedule
from shardwise.engine.bucket import Bucket, Slot
from shardwise.engine.calls import ModuleCall
from shardwise.engine.sharding import Sharding
from shardwise.engine.unit import Unit
from shardwise.tensor.parameter import sharded_parts


class Pass:
    def __init__(self, sharding: Sharding, key: Hashable, backward: bool) -> None:
        self.sharding, self.key, self.backward = sharding, key, backward
        self.offered = False
        self._trace: list[int] = []
        self._awaited: dict[
            Bucket, tuple[int, int]
        ] = {}  # the slots still to come, and the bucket's place in the trace

    @property
    def doing(self) -> str:
        return f"running {'backward' if self.backward else 'forward'}"

    @property
    def schedule(self) -> list[int]:
        return self.sharding.schedules[self.key]

    def incomplete(self) -> list[Bucket]:
        """The buckets with gradients of this pass that still wait for others."""
        return [b for b in self._awaited if b.unsharded_grad is not None and not b.sharding.holds_gradients]

    def gathered(self, name: int) -> None:
        self._trace.append(name)

    def got_gradient(self, slot: Slot) -> bool:
        """Return whether the slot's bucket is now complete. Its reduction belongs after its last gradient."""
        bucket = slot.bucket
        if (entry := self._awaited.pop(bucket, None)) is None:
            awaited = bucket.trainable_slots()
        else:
            awaited, place = entry
            self._trace[place] = 0
        if awaited := awaited & ~(1 << slot.index):
            self._awaited[bucket] = awaited, len(self._trace)
        self._trace.append(bucket.name)
        return not awaited

    def learn(self, named: Mapping[int, Any]) -> None:
        trace = [step for step in self._trace if step]
        absences = self.sharding.absences[self.key]
        if trace == self.schedule and not absences.missing:
            return
        units = {step: thing.unit for step in (*self.schedule, *trace) if (thing := named.get(step)) is not None}
        trace = [step for step in trace if step in units]
        expired = absences.expired(set(units.values()), {units[step] for step in trace})
        known = [step for step in self.schedule if step in units and units[step] not in expired]
        self.sharding.schedules[self.key] = schedule.learn(known, trace, units.get)


def guess_forward(call: ModuleCall, first: Unit) -> list[int]:
    """Before the first pass: modules usually run in the order in which they were registered."""
    held = dict.fromkeys(_units_of(table.get(name) for table, name in call.entries))  # for the whole call
    uses = _units_of(parameter for _, parameter in call.module.named_parameters(remove_duplicate=False))
    order = [first, *held, *(unit for unit in uses if unit not in held)]
    return [unit.working.name for unit, _ in groupby(order) if unit.sharding.group is first.sharding.group]


def _units_of(parameters: Iterable[object]) -> list[Unit]:
    return [part._slot.bucket.unit for part in sharded_parts(parameters) if isinstance(part._slot, Slot)]


def guess_backward(shardings: Iterable[Sharding]) -> list[int]:
    steps = []
    for sharding in shardings:
        order = sharding.order_of_use[::-1] or sharding.units[::-1]
        last = {unit: position for position, unit in enumerate(order)}
        for position, unit in enumerate(order):
            steps.append(unit.working.name)
            if last[unit] == position:
                steps += [bucket.name for bucket in reversed(unit.buckets)]
    return steps
