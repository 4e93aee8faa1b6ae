"""A set of ranks that work together, and the life of their control plane.

All models sharded over the same ranks share one group, so that a rank waiting on one model serves the others. The group
closes, and its threads end, when every rank has dropped all of them.
"""

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch.distributed as dist

from shardwise import _torch
from shardwise.comm import network
from shardwise.comm.communicator import Backend, close_backends
from shardwise.comm.control.activity import name_ranks
from shardwise.comm.control.barrier import Barriers
from shardwise.comm.control.channel import ControlChannel
from shardwise.comm.control.fallback import Fallback
from shardwise.comm.control.refcount import RefCounts
from shardwise.comm.control.rendezvous import rendezvous
from shardwise.comm.control.watchdog import DEFAULT_TIMEOUT, Watchdog
from shardwise.errors import RankError, UsageError

_open: dict[tuple[int, ...], "RankGroup"] = {}
_channels: weakref.WeakSet[ControlChannel] = weakref.WeakSet()
_faulted = threading.Event()


class Resource(Protocol):
    def close(self) -> None: ...


class RankGroup:
    """`ranks` are global ranks; `rank` is this process's position among them."""

    def __init__(self, ranks: tuple[int, ...], rank: int, store: dist.Store) -> None:
        self.ranks, self.rank, self.size, self.store = ranks, rank, len(ranks), store
        self.control = ControlChannel(dist.PrefixStore("control", store), rank, self.size)
        self.watchdog = Watchdog(self.control, ranks)
        self.fallback = Fallback(self.control, self.watchdog, ranks)
        self.barriers = Barriers(self.control, self.watchdog, self.fallback, ranks[rank])
        self.refcounts = RefCounts(self.control, self._close)
        self.resources: dict[object, Resource] = {}
        self.backends: list[Backend] = []  # The resources' process groups, which must be closed together.
        self.watchdog.on_fault += [self._close_resources, _faulted.set]
        self.control.start()
        _channels.add(self.control)

    @classmethod
    @contextmanager
    def join(cls, ranks: Sequence[int] | None = None, timeout: float | None = None) -> Iterator["RankGroup"]:
        """The group of `ranks` (default: all), each of which calls this. It stays open at least for the block."""
        me, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        members = tuple(range(world) if ranks is None else ranks)
        if me not in members:
            raise UsageError(f"rank {me} is not among {name_ranks(members)}: only those ranks may make this call")
        if len(members) > 1 and not dist.is_initialized():
            raise UsageError("this call needs the other ranks, so it must come before destroy_process_group()")
        group = _open.get(members)
        # Ranks collect garbage at different times. One reference, on any rank, keeps the group open for all.
        pin = group.refcounts.any_reference() if group is not None and group.watchdog.fault is None else None
        if group is not None:
            group.watchdog.joins += 1
        store: dist.Store = dist.HashStore()
        reuse = pin is not None
        if len(members) > 1:
            check = group.watchdog.check if group is not None and reuse else lambda: None
            # After a fault nothing else would tell this rank that the others are not coming.
            patience = timeout or (
                group.watchdog.timeout if group is not None and group.watchdog.fault else DEFAULT_TIMEOUT
            )
            store, answers = rendezvous(
                _torch.default_store(), members, me, patience, [reuse, network.host_id()], check
            )
            reuse = any(wants_reuse for wants_reuse, _ in answers)
            network.connect_hosts(store, members, me, [host for _, host in answers], patience)
        if group is None or not reuse:
            group = _open[members] = cls(members, members.index(me), store)
            _stay_at_exit()
        if timeout is not None:
            group.watchdog.timeout = timeout
        reference = group.refcounts.hold(None)
        try:
            group.share("joining the other ranks", None)
            del pin
            yield group
        finally:
            del reference

    def share(self, label: str, value: Any) -> list[Any]:
        """Every rank gives a JSON value, and gets all of them in order of rank."""
        return self.barriers.share(label, value)

    def gather(self, label: str, value: Any) -> list[Any]:
        """As `share`, but only the first rank gets the values."""
        return self.barriers.share(label, value, to_all=False)

    def _close_resources(self) -> None:
        for resource in list(self.resources.values()):
            resource.close()
        backends, self.backends = self.backends, []
        close_backends(backends, failed=self.watchdog.fault is not None)

    def _close(self) -> None:
        if _open.get(self.ranks) is self:
            del _open[self.ranks]
        self._close_resources()
        self.resources.clear()
        self.barriers.engine = None
        self.control.close()

    def _leave(self, error: BaseException | None) -> None:
        if error is not None:
            where = "".join(
                f", at {os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}"
                for frame in traceback.extract_tb(error.__traceback__)[-1:]
            )
            self.watchdog.announce(f"{self.watchdog.me} raised {type(error).__name__}: {error}{where}")
            self.control.flush(1)
        elif self.watchdog.fault is None:
            try:
                self.barriers.exit()
                self._close()
            except RankError as fault:
                logging.getLogger("shardwise").warning("%s", fault)


def _stay_at_exit() -> None:
    atexit.unregister(_leave_all)
    atexit.register(_leave_all)
    if multiprocessing.parent_process() is not None:  # A forked child of multiprocessing skips atexit.
        multiprocessing.util.Finalize(None, _leave_all, exitpriority=0)


def _error_at_exit() -> BaseException | None:
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        return (error.__context__ or error) if error.code else None
    return error


def ending_cleanly() -> bool:
    """At exit: whether this process has neither raised nor heard of a fault."""
    return _error_at_exit() is None and not _faulted.is_set()


def _leave_all() -> None:
    error = _error_at_exit()
    while _open:
        _open.pop(next(iter(_open)))._leave(error)
    for control in list(_channels):
        control.join()
    _channels.clear()


def _forget_after_fork() -> None:
    _open.clear()
    _channels.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
