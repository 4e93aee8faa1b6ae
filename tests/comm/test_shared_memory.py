import errno
import os
import warnings

import pytest
import torch

import shardwise
from tests.contract.parity import Program, check
from tests.models import tower
from tests.ranks import run_ranks


def test_segments_are_private_and_have_no_name():
    def job(rank):
        before = set(os.listdir("/dev/shm"))
        model = shardwise.shard(tower())
        model(torch.ones(5)).sum().backward()
        links = {path: os.path.realpath(path) for path in (f"/proc/self/fd/{n}" for n in os.listdir("/proc/self/fd"))}
        modes = {os.stat(path).st_mode & 0o777 for path, target in links.items() if "memfd:shardwise" in target}
        named = [name for name in set(os.listdir("/dev/shm")) - before if "shardwise" in name]
        return shardwise.report(model).transport, modes, named

    assert run_ranks(job, 2) == [("shared_memory", {0o600}, [])] * 2


def test_auto_falls_back_with_one_warning_when_a_rank_has_no_room():
    def job(rank):
        def no_room(*args):
            raise OSError(errno.ENOSPC, "No space left on device")

        if rank == 1:
            os.ftruncate = no_room
        with pytest.raises(shardwise.ShardwiseError, match="No space left"):
            shardwise.shard(tower(), transport="shared_memory")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check(Program(), rank)
        return sum("No space left" in str(warning.message) for warning in caught)

    assert run_ranks(job, 2) == [1, 0]
