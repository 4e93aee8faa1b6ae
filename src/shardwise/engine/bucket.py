"""Parameters of one unit and one dtype in one flat buffer, and the way of their gradients.

backward --stage--> staged (whole, this rank's) --reduce--> inbox (one slice, all ranks') --deliver--> .grad
                               `--push, through the mailbox--> late --------------------------'
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from shardwise.comm.holds import Claim
from shardwise.comm.lane import Ticket
from shardwise.comm.mailbox import Answer
from shardwise.comm.pool import Pool
from shardwise.errors import UnsupportedError
from shardwise.layout import FlatLayout
from shardwise.planning.precision import compute_dtype, reduce_dtype
from shardwise.tensor import ledger
from shardwise.tensor.parameter import ShardedParameter
from shardwise.tensor.shard import Shard

if TYPE_CHECKING:
    from shardwise.engine.unit import Unit


class Bucket:
    def __init__(self, unit: "Unit", layout: FlatLayout, dtype: torch.dtype, exempt: bool) -> None:
        """Every rank calls this, inside a section. `exempt` weights ignore mixed precision."""
        self.unit, self.sharding, self.layout, self.dtype, self.exempt = unit, unit.sharding, layout, dtype, exempt
        settings = self.sharding.settings
        self.compute_dtype = compute_dtype(settings.precision, dtype, exempt)
        self.reduce_dtype = reduce_dtype(settings.precision, dtype, exempt)
        # Dividing by the number of ranks before the sum is free, and keeps 16 bits from overflowing. But only a power
        # of two divides without rounding, so otherwise wide gradients are divided once, after it.
        ranks = self.sharding.team.size
        early = ranks.bit_count() == 1 or min(dtype.itemsize, self.reduce_dtype.itemsize) < 4
        self._early_divisor, self._late_divisor = (ranks, 1) if early else (1, ranks)
        keep_whole = unit.resident and self.compute_dtype == dtype
        self.flat = self.sharding.transport.allocate(layout, dtype, keep_whole, settings.host_memory)
        self._has_own_buffer = settings.stage == 3 and self.flat.whole is not None and not self.flat.always_current
        self._zeros: torch.Tensor | None = None
        self.name = self.sharding.team.mailbox.register(self)
        self.slots: dict[int, Slot] = {}
        self.offsets = [placement.offset for placement in layout.placements]
        self.used = 0  # a mask of the slots that got a gradient on this rank since the last delivery
        self.staged: torch.Tensor | None = None
        self._staged_slots = 0
        self._inbox: torch.Tensor | None = None
        self._late: torch.Tensor | None = None
        elsewhere = settings.host_memory
        self.inboxes = Pool(lambda n: elsewhere(n, torch.uint8)) if elsewhere else Pool.on(self.flat.local.device)

    def trainable_slots(self) -> int:
        return sum(1 << index for index, slot in self.slots.items() if slot.is_trainable())

    def has_trainable(self) -> bool:
        return any(slot.is_trainable() for slot in self.slots.values())

    def stage(self, slot: "Slot", gradient: torch.Tensor) -> None:
        if self.staged is None:
            self._zeros = None
            self.staged = self.sharding.transport.gradient_pool.lease(self.layout.numel, self.reduce_dtype)
        target, divisor = slot.view_in(self.staged), self._early_divisor
        if gradient.device != target.device:
            gradient = gradient.to(target.device)
        if self._staged_slots >> slot.index & 1:
            target.add_(gradient, alpha=1 / divisor)
        elif gradient.element_size() >= target.element_size():
            torch.div(gradient, divisor, out=target)
        else:
            target.copy_(gradient).div_(divisor)
        self._staged_slots |= 1 << slot.index
        self.used |= 1 << slot.index

    def reduce(self) -> tuple[Ticket, torch.Tensor | None]:
        """Launch the reduction of what is staged, if only nothing. The buffer is in use until the ticket is done."""
        staged, transport = self._take_staged(), self.sharding.transport
        if staged is None and self._has_own_buffer:
            # The transport would take zeros from the gather pool, which has no buffer this large.
            if self._zeros is None:
                self._zeros = transport.gradient_pool.lease(self.layout.numel, self.reduce_dtype).zero_()
            staged = self._zeros
        add = self._inbox is not None
        inbox = self._inbox = self._open_inbox()
        dtype = self.reduce_dtype
        self.sharding.traffic["reduced"] += self.layout.numel * dtype.itemsize
        return transport.reduce(inbox, staged, dtype, add), staged

    def push(self) -> None:
        """Hand what is staged to its owners through the mailbox."""
        if (staged := self._take_staged()) is not None:
            grid = self.sharding.grid
            parts = dict(zip(grid.row, staged.view(grid.shards, -1).cpu(), strict=True))
            with grid.team.wire.changed:
                self.answer(parts.pop(grid.team.rank))
            grid.team.mailbox.ask(self.name, parts, f"sending the gradients of {self.unit.label}")

    def answer(self, gradient: torch.Tensor | None) -> Answer | None:
        """For the mailbox: take a slice of a gradient, or give this rank's slice of the weights."""
        if gradient is None:
            return Answer(self.flat.local, self.sharding.grid.lane)
        gradient = gradient.view(self.reduce_dtype)
        self._late = gradient.clone() if self._late is None else self._late + gradient
        return None

    def deliver(self, used: int) -> None:
        """All reductions are done. `used` is the mask of the slots that got a gradient on any rank."""
        if used and self.slots:
            grid = self.sharding.grid
            inbox = self._open_inbox().zero_() if self._inbox is None else self._inbox
            if self._late is not None:
                inbox.add_(self._late.to(inbox.device))
            if grid.across_replicas.size > 1:
                total = inbox.to(grid.device, self.reduce_dtype)
                grid.run(lambda: grid.across_replicas.all_reduce(total), f"averaging {self.unit.label} over replicas")
                self.sharding.traffic["averaged"] += total.nbytes
                if total is not inbox:
                    inbox.copy_(total)
            if self._late_divisor > 1:
                inbox.div_(self._late_divisor)
            for index, slot in self.slots.items():
                if used >> index & 1:
                    slot.deliver(inbox[slot.within_slice])
        self.used, self._inbox, self._late, self._zeros = 0, None, None, None

    def free(self) -> None:
        """The runner may refer to this bucket until the next delivery, but its memory can go."""
        self.slots, self.staged, self._inbox, self._late, self._zeros = {}, None, None, None, None
        del self.flat, self.inboxes

    def _open_inbox(self) -> torch.Tensor:
        return self.inboxes.lease(self.layout.chunk, self.dtype) if self._inbox is None else self._inbox

    def _take_staged(self) -> torch.Tensor | None:
        if (streams := self.sharding.grid.user_streams) is not None:
            streams.join()
        staged, self.staged = self.staged, None
        if staged is not None:
            for index, slot in self.slots.items():
                if not self._staged_slots >> index & 1:
                    slot.view_in(staged).zero_()
        self._staged_slots = 0
        return staged


class Slot:
    """One parameter's place in a bucket."""

    def __init__(self, bucket: Bucket, index: int, label: str, shape: torch.Size, order: int) -> None:
        self.bucket, self.index, self.label, self.shape, self.order = bucket, index, label, shape, order
        self.placement = bucket.layout.placements[index]
        self.within_slice = self.placement.within_slice(bucket.sharding.grid.index)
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
        flat = bucket.sharding.runner.need(bucket.unit.stored).flats[bucket]
        return self.view_in(flat).view(-1).to(self.local.device)

    def computes_in(self) -> torch.dtype:
        return self.bucket.compute_dtype

    def before_edit(self) -> None:
        self.bucket.unit.before_edit(self.label)

    def contribute(self, gradient: torch.Tensor) -> None:
        self.bucket.sharding.runner.take(self, gradient)

    def deliver(self, local: torch.Tensor) -> None:
        if (parameter := self.parameter()) is not None:
            ledger.deliver(parameter, local)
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

    def duplicate(self, memo: dict[int, Any]) -> tuple[Shard, Claim]:
        shards, claim = self.bucket.unit.duplicate(memo)
        return shards[self], claim

    def _move_to(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.local = bucket.flat.local[self.within_slice]
        bucket.slots[self.index] = self
