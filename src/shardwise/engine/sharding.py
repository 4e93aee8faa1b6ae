"""The state of one sharded model."""

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardwise.comm.control.refcount import Reference
from shardwise.comm.control.schedule import Absences
from shardwise.comm.transport import Allocator, Transport
from shardwise.planning.precision import Precision
from shardwise.tensor.shard import BaseSharding

if TYPE_CHECKING:
    from shardwise.engine.saved import Hooks
    from shardwise.engine.scheduler import Scheduler
    from shardwise.engine.unit import Unit


@dataclass(frozen=True)
class Settings:
    stage: int
    prefetch: int
    precision: Precision
    host_memory: Allocator | None = None  # where offloaded shards live
    parking: "Hooks | None" = None  # how saved activations leave the device


class Sharding(BaseSharding):
    """The group keeps this until every rank has dropped its reference, which the model's tensors carry."""

    _reference: weakref.ref[Reference]

    def __init__(self, transport: Transport, settings: Settings, scheduler: "Scheduler") -> None:
        super().__init__(transport.mesh)
        self.transport, self.settings, self.scheduler = transport, settings, scheduler
        self.name = self.group.fallback.register(self)
        self.keep_state = getattr(settings.host_memory, "keep", None)
        self.units: list[Unit] = []
        self.order_of_use: list[Unit] = []  # a first guess, in which a tied unit comes once for each user
        self.schedules: dict[Hashable, list[int]] = {}
        self.absences: defaultdict[Hashable, Absences] = defaultdict(Absences)  # for each schedule
        self.traffic: Counter[str] = Counter()
        self.no_sync_depth = 0
        self._warned: set[str] = set()

    @classmethod
    def create(cls, transport: Transport, settings: Settings, scheduler: "Scheduler") -> "tuple[Sharding, Reference]":
        """Every rank calls this, inside a region."""
        sharding = cls(transport, settings, scheduler)
        reference = sharding.group.refcounts.hold(sharding)
        sharding._reference = weakref.ref(reference)
        return sharding, reference

    @property
    def in_use(self) -> bool:
        """If this rank still uses the model, every rank still has its shards."""
        return self._reference() is not None

    @property
    def holds_gradients(self) -> bool:
        """Whether whole gradients wait on this rank until the next meet."""
        return self.no_sync_depth > 0 or self.settings.stage == 1

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def free(self) -> None:
        """Break the reference cycles, so that the memory goes now and not at some later collection."""
        self.mesh.drain()
        for unit in self.units:
            unit.free()
        self.units, self.order_of_use, self.optimizer_state = [], [], {}
        self.absences.clear()
        del self.transport, self.scheduler
