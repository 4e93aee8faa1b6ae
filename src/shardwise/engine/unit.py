"""A unit: parameters that are gathered together, and their whole weights while they are."""

from dataclasses import dataclass
from typing import Any

import torch

from shardwise import _torch
from shardwise.comm.control.refcount import Reference
from shardwise.comm.stream import Work
from shardwise.engine import calls
from shardwise.engine.bucket import Bucket, Slot
from shardwise.engine.sharding import Sharding
from shardwise.errors import UnsupportedError
from shardwise.tensor.shard import Shard, fetch

# The buckets of the buffers that modules are computing with, by storage, so that saved weights can be recognised.
pinned_buffers: dict[int, tuple["UnitWeights", Bucket]] = {}


class Unit:
    def __init__(self, sharding: Sharding, label: str, resident: bool) -> None:
        """A `resident` unit stays gathered until it is next written."""
        self.sharding, self.label, self.resident = sharding, label, resident
        self.buckets: list[Bucket] = []
        self.lent = 0  # the number of `gathered` blocks that hold plain copies
        self.working = UnitWeights(self, cast=True)
        self.stored = self.working if sharding.settings.precision.compute is None else UnitWeights(self, cast=False)
        sharding.units.append(self)

    def before_edit(self, label: str) -> None:
        if self.working.pins:
            calls.unwind_abandoned()
            self.sharding.scheduler.reshard_last()
        if self.working.pins:
            raise written_in_forward(label)
        if self.lent:
            raise UnsupportedError(
                f"{label} was written inside shardwise.gathered(), through a reference taken before the block or by an "
                "optimizer. Inside the block, edit the module's own attributes; step after it"
            )
        self.working.whole = self.stored.whole = None

    def twin_of(self, bucket: Bucket, dtype: torch.dtype) -> Bucket:
        for twin in self.buckets:
            if twin.layout is bucket.layout and twin.dtype == dtype:
                return twin
        self.buckets.append(Bucket(self, bucket.layout, dtype, bucket.exempt))
        return self.buckets[-1]

    def duplicate(self, memo: dict[int, Any]) -> tuple[dict[Slot, Shard], Reference]:
        """For deepcopy: the copy's shard for each slot. The first parameter to be copied copies the whole unit."""
        if id(self) not in memo:
            old = self.sharding
            with old.barriers.write(f"copying {self.label} (deepcopy)", str(self.working.name)):
                if id(old) not in memo:
                    memo[id(old)] = Sharding.create(old.transport, old.settings, old.scheduler)
                sharding, reference = memo[id(old)]
                unit = Unit(sharding, self.label, self.resident)
                shards = {}
                for bucket in self.buckets:
                    unit.buckets.append(copy := Bucket(unit, bucket.layout, bucket.dtype, bucket.exempt))
                    copy.flat.local.copy_(bucket.flat.local)
                    for index, slot in bucket.slots.items():
                        shards[slot] = Slot(copy, index, slot.label, slot.shape, slot.order).new_shard()
                memo[id(self)] = shards, reference
        return memo[id(self)]  # type: ignore[no-any-return]

    def free(self) -> None:
        for bucket in self.buckets:
            bucket.free()
        self.buckets = []
        self.working.whole = self.stored.whole = None
        del self.working, self.stored


def written_in_forward(label: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} was written inside forward, where each rank has only a temporary copy of it. Make the edit before "
        "or after forward, on every rank (for Embedding(max_norm=), renormalise after each step), or keep the value in "
        "a buffer, or name it in shard(ignore=)"
    )


@dataclass
class Gathered:
    """A unit's whole flat buffers. They hold the weights once the work is done."""

    flats: dict[Bucket, torch.Tensor]
    work: Work
    kept: bool = False  # The unit has held it since its launch.
    passing: bool = False  # It goes when it is unpinned, even if the unit is resident.


class UnitWeights:
    """A unit's weights in the dtypes for computing, or as they are stored. Its name is a step on schedules."""

    def __init__(self, unit: Unit, cast: bool) -> None:
        self.unit, self.sharding, self._cast = unit, unit.sharding, cast
        self.name = unit.sharding.group.fallback.register(self)
        self.whole: Gathered | None = None
        self.pins = 0

    @property
    def is_local(self) -> bool:
        """Whether no other rank is ever needed."""
        return self.sharding.mesh.shards == 1 or self.unit.buckets[0].flat.always_current

    @property
    def stays(self) -> bool:
        return self.unit.resident and self._cast

    def launch(self) -> Gathered:
        """Start the all-gathers."""
        mesh = self.sharding.mesh
        keep = self.stays and self.whole is None
        flats = {bucket: self._target(bucket, keep) for bucket in self.unit.buckets}
        parts = [(flat, bucket.flat.local) for bucket, flat in flats.items()]

        def job() -> None:
            for flat, local in parts:
                mesh.across_shards.all_gather(flat, local)

        self.sharding.traffic["gathered"] += sum(flat.nbytes for flat in flats.values())
        whole = Gathered(flats, mesh.comm_stream.submit(job), kept=keep)
        if keep:
            self.whole = whole
        return whole

    def release_unused(self, whole: Gathered) -> None:
        """Nothing has read what `launch` returned, and nothing will: the next gather may have its buffers."""
        if not whole.kept:
            for flat in whole.flats.values():
                self.sharding.transport.gather_pool.leave_to_stream(flat)

    def take_locally(self) -> Gathered:
        self.sharding.transport.await_writes()
        flats, copies = {}, []
        for bucket in self.unit.buckets:
            source = bucket.flat.local if bucket.flat.whole is None else bucket.flat.whole
            if bucket.flat.whole is not None and source.dtype == self._dtype(bucket):
                flats[bucket] = source
            else:
                flats[bucket] = self.sharding.transport.gather_pool.lease(bucket.layout.numel, self._dtype(bucket))
                copies.append((flats[bucket], source))
        if not copies:
            return Gathered(flats, Work(done=True))
        return Gathered(
            flats, self.sharding.mesh.comm_stream.submit_local(lambda: [to.copy_(source) for to, source in copies])
        )

    def fetch(self) -> Gathered:
        """Through the fallback."""
        mesh, doing = self.sharding.mesh, f"fetching the weights of {self.unit.label}"
        with torch.inference_mode(False):
            flats = {
                bucket: fetch(mesh, bucket.name, bucket.flat.local.to(mesh.device, self._dtype(bucket)), doing)
                for bucket in self.unit.buckets
            }
        # Stage 3 has no room for a second copy beside the buffer that the next gather will fill.
        return Gathered(flats, Work(done=True), passing=self.sharding.settings.stage == 3)

    def pin(self, whole: Gathered) -> None:
        if not self.pins:
            self.whole = whole
            pinned_buffers.update((_torch.storage_id(flat), (self, bucket)) for bucket, flat in whole.flats.items())
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        if not self.pins:
            for storage in [storage for storage, (owner, _) in pinned_buffers.items() if owner is self]:
                del pinned_buffers[storage]
            if not self.stays or (self.whole is not None and self.whole.passing):
                self.whole = None

    def _dtype(self, bucket: Bucket) -> torch.dtype:
        return bucket.compute_dtype if self._cast else bucket.dtype

    def _target(self, bucket: Bucket, keep: bool) -> torch.Tensor:
        lasting = bucket.flat.whole
        if keep and lasting is not None and lasting.dtype == self._dtype(bucket):
            return lasting
        return self.sharding.transport.gather_pool.lease(bucket.layout.numel, self._dtype(bucket), for_stream=True)
