import subprocess
import sys
import threading

import pytest
import torch

import shardwise
from shardwise.checkpoint import background
from shardwise.checkpoint.storage.local import LocalFolder
from tests.checkpoint.common import assert_same, contents, train, trained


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
