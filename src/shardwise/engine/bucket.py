"""Parameters of one unit and one dtype in one flat buffer, and the way of their gradients.

backward --stage--> staged (whole, this rank's) --reduce--> inbox (one slice, all ranks') --deliver--> .grad
                               `--push, through the fallback--> late --------------------------'
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from shardwise.comm.control.fallback import Answer
from shardwise.comm.control.refcount import Reference
from shardwise.comm.pool import Pool
from shardwise.comm.stream import Work
from shardwise.errors import UnsupportedError
from shardwise.layout import FlatLayout
from shardwise.planning.precision import compute_dtype, reduce_dtype
from shardwise.tensor import grads
from shardwise.tensor.parameter import ShardedParameter
from shardwise.tensor.shard import Shard

if TYPE_CHECKING:
    from shardwise.engine.unit import Unit


class Bucket:
    def __init__(self, unit: "Unit", layout: FlatLayout, dtype: torch.dtype, exempt: bool) -> None:
        """Every rank calls this, inside a region. `exempt` weights ignore mixed precision."""
        self.unit, self.sharding, self.layout, self.dtype, self.exempt = unit, unit.sharding, layout, dtype, exempt
        settings = self.sharding.settings
        self.compute_dtype = compute_dtype(settings.precision, dtype, exempt)
        self.reduce_dtype = reduce_dtype(settings.precision, dtype, exempt)
        # Dividing by the number of ranks before the sum is free, and keeps 16 bits from overflowing. But only a power
        # of two divides without rounding, so otherwise wide gradients are divided once, after it.
        ranks = self.sharding.group.size
        early = ranks.bit_count() == 1 or min(dtype.itemsize, self.reduce_dtype.itemsize) < 4
        self._early_divisor, self._late_divisor = (ranks, 1) if early else (1, ranks)
        keep_whole = unit.resident and self.compute_dtype == dtype
        self.flat = self.sharding.transport.allocate(layout, dtype, keep_whole, settings.host_memory)
        self._has_own_buffer = settings.stage == 3 and self.flat.whole is not None and not self.flat.always_current
        self._zeros: torch.Tensor | None = None
        self.name = self.sharding.group.fallback.register(self)
        self.slots: dict[int, Slot] = {}
        self.offsets = [placement.offset for placement in layout.placements]
        self.used = 0  # a mask of the slots that got a gradient on this rank since the last delivery
        self.unsharded_grad: torch.Tensor | None = None
        self._filled_slots = 0
        self._sharded_grad: torch.Tensor | None = None
        self._late: torch.Tensor | None = None
        elsewhere = settings.host_memory
        self.grad_pool = Pool(lambda n: elsewhere(n, torch.uint8)) if elsewhere else Pool.on(self.flat.local.device)

    def trainable_slots(self) -> int:
        return sum(1 << index for index, slot in self.slots.items() if slot.is_trainable())

    def has_trainable(self) -> bool:
        return any(slot.is_trainable() for slot in self.slots.values())

    def stage(self, slot: "Slot", gradient: torch.Tensor) -> None:
        if self.unsharded_grad is None:
            self._zeros = None
            self.unsharded_grad = self.sharding.transport.gradient_pool.lease(self.layout.numel, self.reduce_dtype)
        target, divisor = slot.view_in(self.unsharded_grad), self._early_divisor
        if gradient.device != target.device:
            gradient = gradient.to(target.device)
        if self._filled_slots >> slot.index & 1:
            target.add_(gradient, alpha=1 / divisor)
        elif gradient.element_size() >= target.element_size():
            torch.div(gradient, divisor, out=target)
        else:
            target.copy_(gradient).div_(divisor)
        self._filled_slots |= 1 << slot.index
        self.used |= 1 << slot.index

    def reduce(self) -> tuple[Work, torch.Tensor | None]:
        """Launch the reduction of what is staged, if only nothing. The buffer is in use until the work is done."""
        unsharded_grad, transport = self._take_unsharded_grad(), self.sharding.transport
        if unsharded_grad is None and self._has_own_buffer:
            # The transport would take zeros from the gather pool, which has no buffer this large.
            if self._zeros is None:
                self._zeros = transport.gradient_pool.lease(self.layout.numel, self.reduce_dtype).zero_()
            unsharded_grad = self._zeros
        add = self._sharded_grad is not None
        sharded_grad = self._sharded_grad = self._open_sharded_grad()
        dtype = self.reduce_dtype
        self.sharding.traffic["reduced"] += self.layout.numel * dtype.itemsize
        return transport.reduce(sharded_grad, unsharded_grad, dtype, add), unsharded_grad

    def push(self) -> None:
        """Hand what is staged to its owners through the fallback."""
        if (unsharded_grad := self._take_unsharded_grad()) is not None:
            mesh = self.sharding.mesh
            parts = dict(zip(mesh.row, unsharded_grad.view(mesh.shards, -1).cpu(), strict=True))
            with mesh.group.control.changed:
                self.answer(parts.pop(mesh.group.rank))
            mesh.group.fallback.ask(self.name, parts, f"sending the gradients of {self.unit.label}")

    def answer(self, gradient: torch.Tensor | None) -> Answer | None:
        """For the fallback: take a slice of a gradient, or give this rank's slice of the weights."""
        if gradient is None:
            return Answer(self.flat.local, self.sharding.mesh.comm_stream)
        gradient = gradient.view(self.reduce_dtype)
        self._late = gradient.clone() if self._late is None else self._late + gradient
        return None

    def deliver(self, used: int) -> None:
        """All reductions are done. `used` is the mask of the slots that got a gradient on any rank."""
        if used and self.slots:
            mesh = self.sharding.mesh
            sharded_grad = self._open_sharded_grad().zero_() if self._sharded_grad is None else self._sharded_grad
            if self._late is not None:
                sharded_grad.add_(self._late.to(sharded_grad.device))
            if mesh.across_replicas.size > 1:
                total = sharded_grad.to(mesh.device, self.reduce_dtype)
                mesh.run(lambda: mesh.across_replicas.all_reduce(total), f"averaging {self.unit.label} over replicas")
                self.sharding.traffic["averaged"] += total.nbytes
                if total is not sharded_grad:
                    sharded_grad.copy_(total)
            if self._late_divisor > 1:
                sharded_grad.div_(self._late_divisor)
            for index, slot in self.slots.items():
                if used >> index & 1:
                    slot.deliver(sharded_grad[slot.within_slice])
        self.used, self._sharded_grad, self._late, self._zeros = 0, None, None, None

    def free(self) -> None:
        """The runner may refer to this bucket until the next delivery, but its memory can go."""
        self.slots, self.unsharded_grad, self._sharded_grad, self._late, self._zeros = {}, None, None, None, None
        del self.flat, self.grad_pool

    def _open_sharded_grad(self) -> torch.Tensor:
        return self.grad_pool.lease(self.layout.chunk, self.dtype) if self._sharded_grad is None else self._sharded_grad

    def _take_unsharded_grad(self) -> torch.Tensor | None:
        if (streams := self.sharding.mesh.user_streams) is not None:
            streams.join()
        unsharded_grad, self.unsharded_grad = self.unsharded_grad, None
        if unsharded_grad is not None:
            for index, slot in self.slots.items():
                if not self._filled_slots >> index & 1:
                    slot.view_in(unsharded_grad).zero_()
        self._filled_slots = 0
        return unsharded_grad


class Slot:
    """One parameter's place in a bucket."""

    def __init__(self, bucket: Bucket, index: int, label: str, shape: torch.Size, order: int) -> None:
        self.bucket, self.index, self.label, self.shape, self.order = bucket, index, label, shape, order
        self.placement = bucket.layout.placements[index]
        self.within_slice = self.placement.within_slice(bucket.sharding.mesh.index)
        self.stride = torch.empty(shape, device="meta").stride()
        self.parameter: Any = lambda: None
        self._move_to(bucket)

    def new_shard(self) -> Shard:
        return Shard(self.bucket.sharding, self.placement, self.local, self.label, self)

    def belongs_to(self, parameter: ShardedParameter) -> None:
        self.parameter = weakref.ref(parameter)

    def is_trainable(self) -> bool:
        return (parameter := self.parameter()) is not None and parameter.requires_grad

    def view_in(self, flat: torch.Tensor) -> torch.Tensor:
        """This parameter in a whole flat buffer that begins at the start of its storage."""
        return flat.as_strided(self.shape, self.stride, self.placement.offset)

    def read(self) -> torch.Tensor:
        bucket = self.bucket
        flat = bucket.sharding.scheduler.unshard(bucket.unit.stored).flats[bucket]
        return self.view_in(flat).view(-1).to(self.local.device)

    def computes_in(self) -> torch.dtype:
        return self.bucket.compute_dtype

    def before_edit(self) -> None:
        self.bucket.unit.before_edit(self.label)

    def contribute(self, gradient: torch.Tensor) -> None:
        self.bucket.sharding.scheduler.take(self, gradient)

    def deliver(self, local: torch.Tensor) -> None:
        if (parameter := self.parameter()) is not None:
            grads.deliver(parameter, local)
        else:
            self.new_shard()  # Another rank may still have the parameter, and names are counted.

    def change_dtype(self, dtype: torch.dtype) -> None:
        """Move to a bucket with the same layout, so that gradients and optimizer state still line up."""
        old = self.bucket
        if dtype != old.dtype:
            if not (dtype.is_floating_point or dtype.is_complex) and self.parameter().requires_grad:
                raise UnsupportedError(f"{self.label} needs gradients, so it cannot become {dtype}")
            self._move_to(old.unit.twin_of(old, dtype))
            del old.slots[self.index]
            if not old.slots:
                old.unit.buckets.remove(old)

    def duplicate(self, memo: dict[int, Any]) -> tuple[Shard, Reference]:
        shards, reference = self.bucket.unit.duplicate(memo)
        return shards[self], reference

    def _move_to(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.local = bucket.flat.local[self.within_slice]
        bucket.slots[self.index] = self
