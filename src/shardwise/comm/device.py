"""Everything that differs between the CPU and accelerators.

Transfers run on a lane: in order, beside the arithmetic. On an accelerator a lane is a stream, and on the CPU a thread.
"""

import ctypes
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from shardwise.errors import UsageError

Job = Callable[[], object]


def choose_device(asked: torch.device | str | int | None, current: torch.device) -> torch.device:
    """The device that was asked for, else the one that the model is on, else this rank's accelerator, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if asked is None:
        usable = accelerator is not None and accelerator.type != "mps"  # MPS has no collectives.
        asked = current if current.type not in ("cpu", "meta") else accelerator if usable else "cpu"
    try:
        device = torch.device(asked)  # type: ignore[arg-type]
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={asked!r} is not a device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or accelerator.type != device.type:
        raise UsageError(f"device={asked!r} is not available on this machine")
    if device.index is None:
        index = torch.accelerator.current_device_index() or int(os.environ.get("LOCAL_RANK", 0))
        device = torch.device(device.type, index % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device.index)
    return device


def supports_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def random_state(device: torch.device) -> torch.Tensor:
    state: torch.Tensor = (
        torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    )
    return state


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Backends move bytes of any dtype this way."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def return_freed_memory() -> None:
    """glibc keeps freed blocks for reuse, which would leave the whole model resident after it was sharded."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@dataclass
class Ticket:
    """Stands for one job on a lane."""

    done: bool = False  # as far as the host goes: a stream may still be working on it until `event`
    error: BaseException | None = None
    event: torch.Event | None = None

    def has_ended(self) -> bool:
        return self.done and (self.event is None or self.event.query())

    def order_before_current_stream(self) -> None:
        if self.event is not None:
            self.event.wait()


class Lane:
    """Runs each job at once. That suits one rank, which has nobody to wait for."""

    def submit(self, job: Job) -> Ticket:
        with torch.no_grad():
            job()
        return Ticket(done=True)

    def submit_local(self, job: Job) -> Ticket:
        """For a job that involves no other rank, and so need not queue behind those that do."""
        return Lane.submit(self, job)

    def begin_epoch(self, epoch: int) -> None:
        """Called after each write, so that `to_host` can wait for it."""

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """For the mailbox, on any thread."""
        return tensor

    def drain(self) -> None:
        """Wait for work that holds no reference to its buffers, before they or the channels go."""

    def close(self) -> None:
        pass


class ThreadLane(Lane):
    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._jobs: queue.SimpleQueue[tuple[Job, Ticket] | None] = queue.SimpleQueue()
        self._error: BaseException | None = None
        threading.Thread(target=self._work, name="shardwise-lane", daemon=True).start()

    def submit(self, job: Job) -> Ticket:
        ticket = Ticket()
        self._jobs.put((job, ticket))
        return ticket

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        torch.set_grad_enabled(False)
        while (entry := self._jobs.get()) is not None:
            job, ticket = entry
            try:
                if self._error is None:  # After a failure, this rank's transfers no longer line up with the others'.
                    job()
            except Exception as error:
                self._error = error
            del entry, job  # They hold leases on buffers.
            with self._changed:
                ticket.error, ticket.done = self._error, True
                self._changed.notify_all()


class StreamLane(Lane):
    """A job starts after the arithmetic queued before it, so it may overwrite a buffer that the arithmetic read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device, priority=-1)
        self._host_stream = torch.Stream(device)
        self.begin_epoch(0)

    def submit(self, job: Job) -> Ticket:
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))
        with torch.no_grad(), self._stream:
            job()
        return Ticket(done=True, event=self._stream.record_event())

    def submit_local(self, job: Job) -> Ticket:
        return self.submit(job)

    def begin_epoch(self, epoch: int) -> None:
        self._written = torch.accelerator.current_stream(self._device).record_event()

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        # The user's stream may be held up by a collective that waits for the very rank that is asking.
        self._host_stream.wait_event(self._written)
        with self._host_stream:
            return tensor.cpu()

    def drain(self) -> None:
        self._stream.synchronize()


def make_lane(device: torch.device, ranks: int, changed: threading.Condition) -> Lane:
    if device.type != "cpu":
        return StreamLane(device)
    return ThreadLane(changed) if ranks > 1 else Lane()
