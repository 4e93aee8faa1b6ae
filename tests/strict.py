"""Makes CPU ranks as unforgiving as GPUs: NCCL's rules, late results, and backward on a thread of its own.

A rank calls `use_strict_backend()` before it shards anything. The engine then makes the collectives that NCCL gets.
"""

import itertools
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from shardwise.comm import channel, grid
from shardwise.comm.device import ThreadLane, as_bytes
from shardwise.comm.pool import Pool
from shardwise.comm.wire import sever

LATENESS = 0.0005
SUMMABLE = [torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
OPERATIONS = ["all-gather", "reduce-scatter", "all-reduce", "broadcast"]

_job = threading.local()  # `outputs`: what the collectives of the lane's current job have received
_clock = itertools.count()
_left_to_lane = {}  # by address: when a buffer was last left to the lane


def poison(tensor):
    """With every bit set, each floating-point format reads as NaN."""
    as_bytes(tensor).fill_(255)


class StrictGroup:
    """NCCL's four collectives, carried by Gloo. It has no send or recv, so nothing can rely on tags."""

    def __init__(self, gloo):
        self._gloo = gloo

    def _allgather_base(self, whole, mine):
        rank, size = self._gloo.rank(), self._gloo.size()
        assert (whole.numel(), whole.dtype) == (size * mine.numel(), mine.dtype), "sizes must be equal"
        slices = whole.data.view(size, -1)
        apart = mine.untyped_storage() is not whole.untyped_storage()
        assert apart or mine.data_ptr() == slices[rank].data_ptr(), "in place, the input must be this rank's slice"
        received = [slices[:rank], slices[rank + 1 :]]
        return self._launch("all-gather", mine, received, lambda: self._gloo._allgather_base(whole, mine.clone()))

    def _reduce_scatter_base(self, mine, whole):
        assert (whole.numel(), whole.dtype) == (self._gloo.size() * mine.numel(), mine.dtype), "sizes must be equal"
        assert whole.dtype in SUMMABLE
        return self._launch("reduce-scatter", whole, [mine], lambda: self._gloo._reduce_scatter_base(mine, whole))

    def allreduce(self, tensors):
        (tensor,) = tensors
        assert tensor.dtype in SUMMABLE
        given = tensor.clone()
        return self._launch("all-reduce", given, [tensor], lambda: self._gloo.allreduce([tensor.copy_(given)]))

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        given, received = (tensor, []) if root == self._gloo.rank() else (tensor.clone(), [tensor])
        return self._launch("broadcast", given, received, lambda: self._gloo.broadcast(tensors, options), root)

    def abort(self):
        sever(self._gloo)

    def _launch(self, operation, given, received, run, root=0):
        assert all(tensor.is_contiguous() for tensor in (given, *received))
        at_launch = as_bytes(given).clone()
        for tensor in received:
            poison(tensor)

        def wait():
            time.sleep(LATENESS)
            self._check_ranks_agree(operation, given, root)
            run().wait()
            assert torch.equal(as_bytes(given), at_launch), f"the input of an {operation} changed before it was done"
            if operation == "all-gather":
                getattr(_job, "outputs", []).extend(received)

        return SimpleNamespace(wait=wait)

    def _check_ranks_agree(self, operation, given, root):
        dtype = SUMMABLE.index(given.dtype)
        mine = torch.tensor([OPERATIONS.index(operation), given.numel(), dtype, root])
        everyone = mine.repeat(self._gloo.size())
        self._gloo._allgather_base(everyone, mine).wait()
        calls = [(OPERATIONS[call[0]], *call[1:]) for call in everyone.view(-1, len(mine)).tolist()]
        assert len(set(calls)) == 1, f"ranks must make the same collectives in the same order, not {calls}"


class LateLane(ThreadLane):
    """What a job has gathered stays NaN until its ticket, or a later one, is waited for.

    In a buffer that has since been left to the lane it stays so for good: a later job may be using the buffer.
    """

    def __init__(self, changed):
        super().__init__(changed)
        self._hidden = deque()

    def submit(self, job):
        number = next(_clock)

        def run_and_hide():
            _job.outputs = []
            job()
            while _job.outputs:
                output = _job.outputs.pop()
                self._hidden.append((number, output, output.clone()))
                poison(output)

        ticket = super().submit(run_and_hide)
        ticket.event = SimpleNamespace(query=lambda: True, wait=lambda: self._reveal(number))
        return ticket

    def _reveal(self, number):
        while self._hidden and self._hidden[0][0] <= number:
            submitted, output, value = self._hidden.popleft()
            if submitted > _left_to_lane.get(output.untyped_storage().data_ptr(), -1):
                with torch.inference_mode(output.is_inference()):
                    output.copy_(value)


def note_what_is_left_to_the_lane():
    leave_to_lane = Pool.leave_to_lane

    def note_and_leave(pool, leased):
        _left_to_lane[leased.untyped_storage().data_ptr()] = next(_clock)
        leave_to_lane(pool, leased)

    Pool.leave_to_lane = note_and_leave


def run_backward_on_another_thread():
    """As autograd does for an accelerator, while the calling thread waits."""
    run_backward, caller = torch.autograd._engine_run_backward, threading.current_thread()
    device_thread = ThreadPoolExecutor(1)

    def run_elsewhere(*args, **kwargs):
        if threading.current_thread() is not caller:
            return run_backward(*args, **kwargs)
        return device_thread.submit(run_backward, *args, **kwargs).result()

    torch.autograd._engine_run_backward = run_elsewhere


def use_strict_backend():
    assert dist.get_world_size() > 1, "one rank makes no collectives"
    channel.PairwiseChannel = lambda gloo, index, size: channel.Channel(StrictGroup(gloo), index, size)
    grid.make_lane = lambda device, ranks, changed: LateLane(changed)
    note_what_is_left_to_the_lane()
    run_backward_on_another_thread()
