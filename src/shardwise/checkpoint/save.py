"""Save a checkpoint.

1. Each rank takes a snapshot of its state. A background save copies it, and leaves the other steps to a thread.
2. The ranks describe what they hold, and so agree on who writes what.
3. Each writes one file, under a name that no earlier save used.
4. When all have, the manifest is written. This is the commit: it replaces the old one in a single step.
5. Only then are the old files deleted.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from shardwise.checkpoint import background, sharing
from shardwise.checkpoint.entries import check_state
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format.manifest import NAME, File, Manifest, Piece, data_name, is_ours
from shardwise.checkpoint.format.reader import Reader
from shardwise.checkpoint.format.tensorfile import Payload, write_pieces
from shardwise.checkpoint.format.values import Json
from shardwise.checkpoint.merge import agree
from shardwise.checkpoint.ranks import Peers, group_for, is_whole_job, on_every_rank, on_first_rank
from shardwise.checkpoint.snapshot import take_snapshot
from shardwise.checkpoint.storage import Folder, Location, open_folder
from shardwise.checkpoint.storage.claim import Claim
from shardwise.errors import ShardwiseError

AfterCommit = Callable[[Peers, "Job"], None]  # called on every rank


def save(path: Location, state: Mapping[str, Any], *, wait: bool = True) -> Future[None] | None:
    """Save `state` in the folder `path`, a local path or a URL. Every rank calls this.

    `state` is a dict of models, optimizers, anything with `state_dict()`, generators, tensors and plain values
    (rank 0's). Each rank's random state is saved too. A checkpoint already at `path` stays whole until the new one is.

    With `wait=False` the state is copied and a future is returned. An error that is not read from the future is
    raised by the next save, or at exit.
    """
    return save_then(path, state, wait, None)


def save_then(
    path: Location, state: Mapping[str, Any], wait: bool, after: AfterCommit | None, claim: Claim | None = None
) -> Future[None] | None:
    """`claim` is on a folder around `path`, and stays held."""
    check_state(state)
    folder = open_folder(path)
    doing = f"saving a checkpoint to {os.fspath(path).rstrip('/')}{'' if wait else ' in the background'}"
    with group_for(state) as group:
        shared = not is_whole_job(group)
        broken = on_every_rank(group, doing, partial(background.finish_with, group))
        snapshot = take_snapshot(group, doing, state)

        def write(peers: Peers) -> None:
            with nullcontext(claim) if claim else Claim(folder) as held:
                confirm = held.take if peers.rank == 0 and not shared else lambda: None
                on_every_rank(peers, doing, confirm)
                Job(folder, doing, *agree(peers, doing, snapshot), after, shared, confirm).run(peers)

        if wait or not background.can_start():
            write(group)
            return None if wait else background.finished()
        channel = background.channel_for(group, renew=any(broken))
    return background.copy_and_start(channel, doing, [held.shards for held in snapshot.tensors.values()], write)


@dataclass
class Job:
    """Steps 3 to 5."""

    folder: Folder
    doing: str
    token: str
    manifest: Manifest
    payloads: list[Payload]
    after: AfterCommit | None = None
    shared: bool = False  # Files that look like leftovers may be those of another group's save.
    confirm_claim: Callable[[], None] = field(default=lambda: None)
    keeper: bool = False  # This rank looks after its disk.
    _receipt: Json = None  # where this rank's pieces lie in its file

    def run(self, peers: Peers) -> None:
        if self.shared:
            with ExitStack() as busy:
                on_first_rank(peers, self.doing, lambda: busy.enter_context(sharing.saving(self.folder, peers.ranks)))
                self._write_and_commit(peers)
            peers.share(self.doing, None)
        else:
            self._write_and_commit(peers)
        on_every_rank(peers, self.doing, self._clear)
        if self.after is not None:
            self.after(peers, self)

    def _write_and_commit(self, peers: Peers) -> None:
        name = data_name(self.token, peers.rank)
        try:
            files = on_every_rank(peers, self.doing, lambda: self._write(name, peers.rank))
            keepers = on_every_rank(peers, self.doing, lambda: self._find_role(files, peers.rank))
        except CheckpointError:
            # Every rank knows of this failure. After any other, such as a death, rank 0 may be committing.
            with suppress(ShardwiseError):
                self.folder.delete([name])
            raise
        # Receipts list every piece, so they go only to the ranks that write a manifest. Usually that is the first.
        receipts = (peers.share if sum(keepers) > 1 else peers.gather)(self.doing, self._receipt)
        on_every_rank(peers, self.doing, lambda: self._commit(receipts))
        if peers.rank == 0 and sum(keepers) > 1:
            warnings.warn(
                f"the ranks do not share a disk at {self.folder}, so the checkpoint lies in {sum(keepers)} parts. "
                "Load it on the same hosts, or copy the parts into one folder",
                stacklevel=6,
            )

    def _write(self, name: str, rank: int) -> Json:
        file, pieces = write_pieces(self.folder, name, rank, self.payloads)
        self._receipt = [[key, piece.to_json()] for key, piece in pieces]
        return asdict(file)

    def _find_role(self, files: list[Json], rank: int) -> bool:
        """Where hosts have disks of their own, the lowest rank on each keeps a manifest there."""
        self.confirm_claim()  # Another job may have taken the folder while this one was held up.
        self.manifest.files = [File(**file) for file in files]
        earlier = self.manifest.files[:rank]
        self.keeper = not earlier or (self.folder.local and not any(self.folder.exists(f.name) for f in earlier))
        return self.keeper

    def _commit(self, receipts: list[Json]) -> None:
        if self.keeper:
            for receipt in receipts:
                for key, piece in receipt:
                    self.manifest.tensors[key].pieces.append(Piece.from_json(piece))
            self.folder.write(NAME, self.manifest.to_bytes())

    def _clear(self) -> None:
        if self.keeper:
            try:
                old, manifest = self.folder.names(), self.manifest
                if self.shared:
                    if sharing.is_being_saved(self.folder):
                        return  # The last to finish clears up.
                    manifest = Reader(self.folder.location).manifest
                current = {file.name for file in manifest.files}
                self.folder.delete([name for name in old if is_ours(name) and name not in current])
            except CheckpointError as error:
                warnings.warn(f"the checkpoint is saved, but old files are left: {error}", stacklevel=1)
