import pytest
import torch

import shardwise
from shardwise.checkpoint.errors import CheckpointError, DamagedError, MismatchError
from shardwise.checkpoint.format.manifest import NAME
from shardwise.checkpoint.storage import open_folder
from shardwise.errors import UsageError
from tests.checkpoint.common import data_files, flip, read_manifest, write_manifest


def state(value):
    return {"t": torch.full((4,), value)}


def damage(checkpoints, step):
    flip(checkpoints.path(step), data_files(checkpoints.path(step))[0], -1)


def test_keeps_the_newest_and_touches_nothing_else(root):
    checkpoints, folder = shardwise.Checkpoints(root, keep=2), open_folder(root)
    assert checkpoints.resume(state(0)) is None
    theirs = ["notes.txt", "step-00000001/model.safetensors", "step-1/" + NAME, "step-00000007/shardwise-notes.txt"]
    for path in theirs:
        open_folder(f"{root}/{path.rpartition('/')[0]}").write(path.rpartition("/")[2], b"mine")
    for step in (1, 9, 10, 10**9):
        checkpoints.save(step, state(step), wait=step != 10)
    assert checkpoints.steps() == [10, 10**9]
    assert [folder.read(path) for path in theirs] == [b"mine"] * 4
    assert folder.child("step-00000001").names() == ["model.safetensors"]
    assert folder.child("step-00000009").names() == []
    live = state(0)
    assert checkpoints.resume(live) == live["t"][0] == 10**9


def test_falls_back_past_damage_which_never_counts_as_kept(root):
    checkpoints = shardwise.Checkpoints(root, keep=2)
    for step in (1, 3):
        checkpoints.save(step, state(step))
    damage(checkpoints, 3)
    live = state(0)
    with pytest.warns(UserWarning, match="resumed from step 1, past damaged step 3: .*safetensors is damaged"):
        assert checkpoints.resume(live) == live["t"][0] == 1
    checkpoints.save(4, state(4))
    assert checkpoints.steps() == [1, 3, 4]
    checkpoints.save(5, state(5))
    assert checkpoints.steps() == [4, 5]
    shardwise.Checkpoints(root, keep=1).save(2, state(2))
    assert checkpoints.steps() == [2, 4, 5]
    for step in (2, 4, 5):
        damage(checkpoints, step)
    with pytest.raises(DamagedError, match="every checkpoint in"):
        checkpoints.resume(live)


def test_does_not_fall_back_from_a_sound_checkpoint(tmp_path):
    checkpoints = shardwise.Checkpoints(tmp_path, keep=None)
    checkpoints.save(0, state(1))
    checkpoints.save(2, {"t": torch.ones(5)})
    with pytest.raises(MismatchError):
        checkpoints.resume(state(0))
    with pytest.warns(UserWarning, match="in part: incompatible: t"):
        assert checkpoints.resume(state(0), strict=False) == 2
    write_manifest(checkpoints.path(2), {**read_manifest(checkpoints.path(2)), "version": 9})
    with pytest.raises(CheckpointError, match="Upgrade"):
        checkpoints.resume(state(0))


def test_bad_numbers(tmp_path):
    for keep in (0, -1, 1.5, True):
        with pytest.raises(UsageError, match="keep"):
            shardwise.Checkpoints(tmp_path, keep)
    for step in (-1, 1.0, "1", {}):
        with pytest.raises(UsageError, match="whole number"):
            shardwise.Checkpoints(tmp_path).save(step, {})


def test_pruning_does_not_follow_a_link(tmp_path):
    shardwise.save(tmp_path / "released", {"x": 7})
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step-00000000").symlink_to(tmp_path / "released")
    checkpoints = shardwise.Checkpoints(tmp_path / "run", keep=1)
    assert checkpoints.resume({"x": None}) == 0
    for step in (1, 2):
        checkpoints.save(step, {"x": step})
    shardwise.load(tmp_path / "released", live := {"x": None})
    assert (live, checkpoints.steps()) == ({"x": 7}, [0, 2])


def test_a_relative_root_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints = shardwise.Checkpoints("run", keep=1)
    checkpoints.save(1, {"x": 1})
    assert checkpoints.path(1) == "run/step-00000001"
    monkeypatch.chdir(tmp_path / "run")
    checkpoints.save(2, {"x": 2})
    assert checkpoints.resume({"x": None}) == 2
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["step-00000002"]
