"""A team's ranks as a table: each row holds one copy of the model, cut into one shard a column."""

from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist

from shardwise.comm import channel
from shardwise.comm.lane import Job, Lane, Ticket, make_lane
from shardwise.comm.team import Team

_POLL_SECONDS = 0.0001


class Grid:
    def __init__(self, team: Team, shards: int, device: torch.device) -> None:
        self.team, self.shards, self.device = team, shards, device
        self.replica, self.index = divmod(team.rank, shards)
        self.row = range(self.replica * shards, (self.replica + 1) * shards)  # positions in the team
        self.across_shards = self._channel(f"row {self.replica}", self.row)
        self.across_replicas = self._channel(f"column {self.index}", range(self.index, team.size, shards))
        # One lane for all models, because every rank must launch all its collectives in one order.
        if device not in team.resources:
            team.resources[device] = lane = make_lane(device, team.size, team.wire.changed)
            team.mailbox.listeners.add(lane)
        self.lane = cast(Lane, team.resources[device])
        self.user_streams = self.lane.user_streams

    @classmethod
    def of(cls, team: Team, shards: int, device: torch.device) -> "Grid":
        """Every rank calls this. Models with the same grid get the same object."""
        if (shards, device) not in team.resources:
            team.resources[shards, device] = cls(team, shards, device)
        return cast(Grid, team.resources[shards, device])

    def wait(
        self, ticket: Ticket, doing: str, give_up: Callable[[float], bool] | None = None, *, on_host: bool = False
    ) -> bool:
        """On an accelerator only the current stream waits, and so cannot give up, unless `on_host`."""
        watch = self.team.watch
        if on_host and ticket.event is not None:
            if not watch.wait(ticket.has_ended, doing, give_up, poll=_POLL_SECONDS):
                return False
        elif not ticket.done and not watch.wait(lambda: ticket.done, doing, give_up):
            return False
        if ticket.error is not None:
            watch.fail_after(ticket.error, doing)
        ticket.order_before_current_stream()
        return True

    def await_copies_to_host(self, doing: str) -> None:
        """Wait until the current stream has ended, and with it any copy that was made with `non_blocking`."""
        event = torch.accelerator.current_stream(self.device).record_event()
        self.wait(Ticket(done=True, event=event), doing, on_host=True)

    def run(self, job: Job, doing: str) -> None:
        """Make collectives that every rank is known to be making."""
        self.wait(self.lane.submit(job), doing)

    def broadcast(self, tensor: torch.Tensor, doing: str) -> torch.Tensor:
        """The first rank's `tensor`, contiguous and on the device. It is overwritten if it already is both."""
        tensor = tensor.to(self.device).contiguous()

        def job() -> None:
            if self.replica == 0:
                self.across_shards.broadcast(tensor)
            self.across_replicas.broadcast(tensor)

        self.run(job, doing)
        return tensor

    def exchange(self, mine: torch.Tensor, doing: str) -> torch.Tensor:
        """Stack the small tensor that each shard gives. Combining them locally gives every rank the same bits."""
        flat = mine.reshape(-1).to(self.device)
        stacked = flat.new_empty(self.shards * flat.numel())
        self.run(lambda: self.across_shards.all_gather(stacked, flat), doing)
        return stacked.view(self.shards, *mine.shape).to(mine.device)

    def drain(self) -> None:
        """After a fault the lane's work may never end."""
        if self.team.watch.fault is None:
            self.lane.drain()

    def close(self) -> None:
        self.drain()

    def _channel(self, name: str, members: range) -> channel.Channel:
        team = self.team
        store = dist.PrefixStore(f"{self.shards} shards on {self.device.type}/{name}", team.store)
        ranks = [team.ranks[member] for member in members]
        opened = channel.open_channel(store, ranks, team.ranks[team.rank], self.device, team.watch.timeout)
        if opened.group is not None:
            team.groups.append(channel.Group(opened.group, self.device))
        return opened
