import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import shardwise
from shardwise.checkpoint import background
from shardwise.checkpoint.storage.local import LocalFolder
from tests.checkpoint.common import assert_same, contents, train, trained
from tests.ranks import run_ranks


def test_saves_the_state_of_the_call_from_a_reused_buffer(tmp_path, monkeypatch):
    go, stream = threading.Event(), LocalFolder.stream
    monkeypatch.setattr(LocalFolder, "stream", lambda *arguments: go.wait(60) and stream(*arguments))
    state = {**trained(), "log": [1]}
    expected = contents(state)
    future = shardwise.save(tmp_path / "a", state, wait=False)
    buffer = background._background.buffer
    train(state["model"], state["optimizer"], [2])
    state["log"].append(2)
    assert not future.done() and not future.cancel()
    go.set()
    shardwise.save(tmp_path / "b", state, wait=False)
    assert future.result(0) is None
    assert background._background.buffer is buffer
    for name, saved in [("a", expected), ("b", contents(state))]:
        live = {**trained(1), "log": None}
        shardwise.load(tmp_path / name, live)
        assert_same(contents(live), saved)


def test_an_error_is_raised_once(tmp_path):
    (tmp_path / "file").touch()
    state = {"t": torch.ones(3)}
    shardwise.save(tmp_path / "file", state, wait=False)
    with pytest.raises(shardwise.ShardwiseError, match="the last background save failed: could not write"):
        shardwise.save(tmp_path / "a", state)
    with pytest.raises(shardwise.ShardwiseError, match="could not write"):
        shardwise.save(tmp_path / "file", state, wait=False).result()
    shardwise.save(tmp_path / "a", state)


def test_exit_waits_for_the_save_and_reports_its_error(tmp_path):
    """The save needs a thread pool, as network clients do to look up a host, after the script has ended."""
    script = """
import sys, time, shardwise
from concurrent.futures import ThreadPoolExecutor
from shardwise.checkpoint.storage.local import LocalFolder
def stream(*arguments):
    time.sleep(0.3)
    raise ThreadPoolExecutor().submit(OSError, "the disk is gone").result()
LocalFolder.stream = stream
shardwise.save(sys.argv[1], {}, wait=False)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "the last background save failed" in result.stderr.splitlines()[-1]
    assert "the disk is gone" in result.stderr.splitlines()[-1]


def test_the_buffer_follows_a_state_that_changes_shape(tmp_path):
    states = [
        {"a": torch.arange(3, dtype=torch.int8), "b": torch.rand(2, 5, dtype=torch.float64).t()},
        {"a": torch.rand(3), "b": torch.rand(5, 2)},
        {},
        {"a": torch.rand(100_000), "b": torch.empty(0), "c": torch.tensor(True)},
    ]
    for state in states:
        shardwise.save(tmp_path, state, wait=False).result()
        shardwise.load(tmp_path, live := dict.fromkeys(state))
        assert_same(live, state)


def test_what_several_ranks_hold_is_copied_by_one(tmp_path):
    def job(rank):
        torch.manual_seed(0)
        plain, split = nn.Linear(300, 300), shardwise.shard(nn.Linear(600, 600, bias=False))
        state = {"plain": plain, "split": split, "whole": shardwise.shard(nn.Linear(200, 200), stage=0)}
        shardwise.save(tmp_path, state, wait=False).result()
        return background._background.buffer.numel() // 4

    shares = [300 * 300 + 200 * 200 + 600 * 200, 600 * 200, 600 * 200]
    assert run_ranks(job, 3) == [pytest.approx(share, abs=1000) for share in shares]


class Cursor:
    def __init__(self, order=None):
        self.order = order

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


@pytest.mark.parametrize("wait", [True, False])
def test_each_rank_gets_its_own_copy_back_whichever_ranks_were_alike(tmp_path, wait):
    long, short, empty = torch.arange(5000), torch.arange(7), torch.arange(0)
    cases = [(long, long, long), (long, -long, -long), (short, long, long), (empty, long, long), (long, short, long)]

    def job(rank):
        state = {str(number): Cursor(case[rank]) for number, case in enumerate(cases)}
        shardwise.save(tmp_path, state, wait=wait)
        shardwise.load(tmp_path, live := {name: Cursor() for name in state})
        assert_same([cursor.order for cursor in live.values()], [case[rank] for case in cases])

    run_ranks(job, 3)


def test_mistakes_in_the_state_are_raised_by_the_call_and_a_failed_copy_by_every_future(tmp_path):
    def job(rank):
        with pytest.raises(shardwise.ShardwiseError, match="every rank must save the same things"):
            shardwise.save(tmp_path, {f"name{rank}": 1}, wait=False)
        with pytest.raises(shardwise.ShardwiseError, match=r"cannot save x: .* \(on rank 1\)"):
            shardwise.save(tmp_path, {"x": object() if rank else 1}, wait=False)

        def no_room(tensors):
            raise MemoryError("no pinned memory")

        if rank == 1:
            background._rooms_for = no_room
        with pytest.raises(shardwise.ShardwiseError, match=r"no pinned memory \(on rank 1\)"):
            shardwise.save(tmp_path, {"x": torch.ones(3)}, wait=False).result()

    run_ranks(job, 2)
    assert not list(tmp_path.iterdir())
