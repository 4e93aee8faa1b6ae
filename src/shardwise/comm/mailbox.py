"""The slow way that always works: ask another rank's receiver thread for a shard, or hand it a gradient.

Everything goes through host memory and Gloo. Launching NCCL here could deadlock against a collective of the user's.

Time is counted in epochs, which end when a rank finishes a write or a delivery of gradients. A request carries its
sender's epoch, and waits until the owner has caught up. The owner cannot be ahead: a write begins with a meet.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from shardwise.comm.device import as_bytes
from shardwise.comm.lane import Lane
from shardwise.comm.watch import Watch
from shardwise.comm.wire import Message, Wire
from shardwise.errors import UnsupportedError

_NAMES_PER_EPOCH = 1 << 24


class Listener(Protocol):
    def begin_epoch(self, epoch: int) -> None: ...


class Answer(NamedTuple):
    """A shard, and the lane that can read it."""

    local: torch.Tensor
    lane: Lane


class Mailbox:
    """Also names things. All ranks create shards in the same order within an epoch, so their names agree."""

    def __init__(self, wire: Wire, watch: Watch, ranks: Sequence[int]) -> None:
        self.epoch = 0
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self.named: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._wire, self._watch, self._ranks = wire, watch, ranks
        self._names = itertools.count(1)
        self._early: list[tuple[int, Message]] = []
        self._replies: dict[int, Message] = {}
        wire.handlers.update(request=self._on_request, reply=self._replies.__setitem__)

    def register(self, thing: object) -> int:
        """Name `thing` for as long as it lives. To be asked for, it needs `answer(attachment) -> Answer | None`."""
        name = next(self._names)
        self.named[name] = thing
        return name

    def next_epoch(self) -> None:
        for listener in self.listeners:
            listener.begin_epoch(self.epoch + 1)
        with self._wire.changed:
            self.epoch += 1
            self._names = itertools.count(self.epoch * _NAMES_PER_EPOCH)
            early, self._early = self._early, []
            for peer, message in early:
                self._on_request(peer, message)

    def ask(
        self, name: int, requests: Mapping[int, torch.Tensor | None], doing: str, dtype: torch.dtype | None = None
    ) -> dict[int, torch.Tensor]:
        """Send each listed rank its attachment, if any. Return the bytes of the answers, which they cast to `dtype`."""
        self._watch.check()
        self._replies.clear()
        cast = None if dtype is None else str(dtype).removeprefix("torch.")
        for peer, tensor in requests.items():
            attachment = None if tensor is None else as_bytes(tensor.cpu())
            self._wire.send(peer, "request", attachment, name=name, epoch=self.epoch, cast=cast)
        self._watch.wait(lambda: len(self._replies) == len(requests), doing)
        replies = dict(self._replies)
        self._replies.clear()
        for peer, reply in replies.items():
            if not reply["found"]:
                raise UnsupportedError(
                    f"{self._watch.me} is {doing} alone, but rank {self._ranks[peer]} has already dropped its part. "
                    "Do this on every rank, or before the others clear or delete that tensor"
                )
        return {peer: reply["attachment"] for peer, reply in replies.items() if "attachment" in reply}

    def _on_request(self, peer: int, message: Message) -> None:
        if message["epoch"] > self.epoch:
            self._early.append((peer, message))
            return
        thing = self.named.get(message["name"])

        def reply(local: torch.Tensor) -> None:
            with self._answering(peer):
                cast = local.to(getattr(torch, message["cast"])) if message["cast"] else local
                self._wire.send(peer, "reply", as_bytes(cast.cpu()), found=True)

        with self._answering(peer):
            if thing is None or (answer := thing.answer(message.get("attachment"))) is None:
                self._wire.send(peer, "reply", found=thing is not None)
            else:
                answer.lane.serve(lambda: reply(answer.local))

    @contextmanager
    def _answering(self, peer: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Out of memory, say. The thread that answers has nobody to raise it to.
            self._watch.announce(f"{self._watch.me} could not answer rank {self._ranks[peer]}: {error}")
