"""A set of ranks that work together, and the life of their control plane.

All models sharded over the same ranks share one team, so that a rank waiting on one model serves the others. The team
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
from shardwise.comm.activity import name_ranks
from shardwise.comm.channel import Group, close_groups
from shardwise.comm.holds import Holds
from shardwise.comm.mailbox import Mailbox
from shardwise.comm.meeting import Meetings
from shardwise.comm.roll_call import roll_call
from shardwise.comm.watch import DEFAULT_TIMEOUT, Watch
from shardwise.comm.wire import Wire
from shardwise.errors import RankError, UsageError

_open: dict[tuple[int, ...], "Team"] = {}
_wires: weakref.WeakSet[Wire] = weakref.WeakSet()
_faulted = threading.Event()


class Resource(Protocol):
    def close(self) -> None: ...


class Team:
    """`ranks` are global ranks; `rank` is this process's position among them."""

    def __init__(self, ranks: tuple[int, ...], rank: int, store: dist.Store) -> None:
        self.ranks, self.rank, self.size, self.store = ranks, rank, len(ranks), store
        self.wire = Wire(dist.PrefixStore("wire", store), rank, self.size)
        self.watch = Watch(self.wire, ranks)
        self.mailbox = Mailbox(self.wire, self.watch, ranks)
        self.meetings = Meetings(self.wire, self.watch, self.mailbox, ranks[rank])
        self.holds = Holds(self.wire, self._close)
        self.resources: dict[object, Resource] = {}
        self.groups: list[Group] = []  # The resources' process groups, which must be closed together.
        self.watch.on_fault += [self._close_resources, _faulted.set]
        self.wire.start()
        _wires.add(self.wire)

    @classmethod
    @contextmanager
    def join(cls, ranks: Sequence[int] | None = None, timeout: float | None = None) -> Iterator["Team"]:
        """The team of `ranks` (default: all), each of which calls this. It stays open at least for the block."""
        me, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        members = tuple(range(world) if ranks is None else ranks)
        if me not in members:
            raise UsageError(f"rank {me} is not among {name_ranks(members)}: only those ranks may make this call")
        if len(members) > 1 and not dist.is_initialized():
            raise UsageError("this call needs the other ranks, so it must come before destroy_process_group()")
        team = _open.get(members)
        # Ranks collect garbage at different times. One claim, on any rank, keeps the team open for all.
        pin = team.holds.any_claim() if team is not None and team.watch.fault is None else None
        if team is not None:
            team.watch.joins += 1
        store: dist.Store = dist.HashStore()
        reuse = pin is not None
        if len(members) > 1:
            check = team.watch.check if team is not None and reuse else lambda: None
            # After a fault nothing else would tell this rank that the others are not coming.
            patience = timeout or (team.watch.timeout if team is not None and team.watch.fault else DEFAULT_TIMEOUT)
            store, answers = roll_call(_torch.default_store(), members, me, patience, [reuse, network.host_id()], check)
            reuse = any(wants_reuse for wants_reuse, _ in answers)
            network.connect_hosts(store, members, me, [host for _, host in answers], patience)
        if team is None or not reuse:
            team = _open[members] = cls(members, members.index(me), store)
            _stay_at_exit()
        if timeout is not None:
            team.watch.timeout = timeout
        claim = team.holds.hold(None)
        try:
            team.share("joining the other ranks", None)
            del pin
            yield team
        finally:
            del claim

    def share(self, label: str, value: Any) -> list[Any]:
        """Every rank gives a JSON value, and gets all of them in order of rank."""
        return self.meetings.share(label, value)

    def gather(self, label: str, value: Any) -> list[Any]:
        """As `share`, but only the first rank gets the values."""
        return self.meetings.share(label, value, to_all=False)

    def _close_resources(self) -> None:
        for resource in list(self.resources.values()):
            resource.close()
        groups, self.groups = self.groups, []
        close_groups(groups, failed=self.watch.fault is not None)

    def _close(self) -> None:
        if _open.get(self.ranks) is self:
            del _open[self.ranks]
        self._close_resources()
        self.resources.clear()
        self.meetings.engine = None
        self.wire.close()

    def _leave(self, error: BaseException | None) -> None:
        if error is not None:
            where = "".join(
                f", at {os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}"
                for frame in traceback.extract_tb(error.__traceback__)[-1:]
            )
            self.watch.announce(f"{self.watch.me} raised {type(error).__name__}: {error}{where}")
            self.wire.flush(1)
        elif self.watch.fault is None:
            try:
                self.meetings.exit()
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
    for wire in list(_wires):
        wire.join()
    _wires.clear()


def _forget_after_fork() -> None:
    _open.clear()
    _wires.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
