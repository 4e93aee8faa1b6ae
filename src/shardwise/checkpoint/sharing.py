"""Groups of one job that save to the same folder. Each says so in the job's store, and so spares the others' files."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from shardwise import _torch
from shardwise.checkpoint.format.manifest import checksum
from shardwise.checkpoint.storage import Folder
from shardwise.comm.control.activity import name_ranks


@contextmanager
def saving(folder: Folder, ranks: tuple[int, ...]) -> Iterator[None]:
    """For the first of `ranks`, while it has files there that no manifest names yet."""
    board, mine = _board(folder), str(ranks[0])
    if (first := board.compare_set("first", "", name_ranks(ranks)).decode()) != name_ranks(ranks):
        warnings.warn(
            f"{first} and {name_ranks(ranks)} both save to {folder}, which keeps only the last to finish. "
            "Give each group of ranks a path of its own, or pass the whole mesh to shard()",
            stacklevel=1,
        )
    board.set(mine, "busy")
    board.append("savers", f"{mine} ")  # type: ignore[attr-defined]
    try:
        yield
    finally:
        board.set(mine, "idle")


def is_being_saved(folder: Folder) -> bool:
    """Files that were listed before this says no, and that the manifest does not name after it, are leftovers."""
    board = _board(folder)
    savers = set(board.get("savers").decode().split()) if board.check(["savers"]) else set()
    return any(board.get(saver) == b"busy" for saver in savers)


def _board(folder: Folder) -> dist.Store:
    return dist.PrefixStore(f"shardwise/saved/{checksum(os.fsencode(folder.location))}", _torch.default_store())
