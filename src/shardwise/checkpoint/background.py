"""Saves that go on while training does. A process has at most one under way."""

import atexit
import concurrent.futures.thread  # noqa: F401  # Its exit hook must be registered before ours, to run after it.
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from shardwise import _torch
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.ranks import Channel, Peers
from shardwise.checkpoint.tensorfile import Payload
from shardwise.comm.team import Team

_ALIGNMENT = 64


class _SaveFuture(Future[None]):
    """Remembers whether anyone has seen how it ended."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


@dataclass
class _Background:
    thread: threading.Thread | None = None
    future: _SaveFuture | None = None
    buffer: torch.Tensor | None = None
    # Connecting is slow on many ranks, so a channel lasts as long as the process group.
    channels: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Channel]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    waits_at_exit: bool = False


_background = _Background()


def copied(payloads: list[Payload]) -> list[Payload]:
    """Copy the data into one buffer in host memory. It is kept, since touching new memory costs more than copying."""
    sizes = [payload.nbytes + -payload.nbytes % _ALIGNMENT for payload in payloads]
    sources = [payload.data() for payload in payloads]
    with torch.inference_mode(False):
        if _background.buffer is None or _background.buffer.numel() < sum(sizes):
            _background.buffer = None
            pinned = any(source.is_cuda for source in sources)
            _background.buffer = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=pinned)
    rooms = _background.buffer[: sum(sizes)].split(sizes) if sizes else ()
    copies = []
    for payload, source, room in zip(payloads, sources, rooms, strict=True):
        copy = room[: payload.nbytes].view(payload.dtype).view(source.shape)
        copies.append(payload._replace(data=copy.copy_(source if source.is_cuda else source.cpu()).detach))
    return copies


def start(team: Team, job: Callable[[Peers], None]) -> Future[None]:
    channels = _background.channels.setdefault(dist.group.WORLD, {}) if team.size > 1 else {}
    if team.ranks not in channels:
        channels[team.ranks] = Channel(team)
    channel, future = channels[team.ranks], _SaveFuture()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            job(channel)
        except BaseException as error:
            logging.getLogger("shardwise").error("a background save failed: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    if not _background.waits_at_exit:
        # `atexit` is too late: by then Python has stopped the thread pools that network clients use.
        _torch.before_threads_are_joined(wait)
        _background.waits_at_exit = True
    _background.future, _background.thread = future, threading.Thread(target=run, name="shardwise-save")
    _background.thread.start()
    return future


def wait() -> None:
    if (thread := _background.thread) is not None and thread is not threading.current_thread():
        thread.join()


def finish() -> None:
    """Wait for the save under way, and raise its error if nobody has seen it."""
    wait()
    future, _background.future = _background.future, None
    if future is not None and not future.seen and (error := future.exception()) is not None:
        raise CheckpointError(f"the last background save failed: {error}") from error


def _fail_at_exit() -> None:
    try:
        finish()
    except CheckpointError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # The only way for an exit handler to change the exit status.


def _forget_after_fork() -> None:
    _background.thread = _background.future = None


atexit.register(_fail_at_exit)
os.register_at_fork(after_in_child=_forget_after_fork)
