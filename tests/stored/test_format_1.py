"""What the first release saved still opens. The files, and the losses that followed, come from commit 2e8d7a7."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import shardwise
from tests.models import Layer, inputs, tower
from tests.ranks import run_ranks
from tests.train.test_job import train
from tests.train.tiny import losses

STORED = Path(__file__).parent / "format-1"
TRAIN = "train --model llama --data pairs.jsonl --output run --batch-size 5 --lr 0.01 --dropout 0 --steps"


def training_state(seed):
    model = shardwise.shard(tower(seed), units=Layer)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01), "step": 0}


def three_steps(state):
    """Every rank has the same batch, so the losses are the same on any number of ranks."""
    found = []
    for _ in range(3):
        state["step"] += 1
        torch.manual_seed(state["step"])
        (loss := state["model"](inputs()).square().mean()).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        found.append(loss.item())
    return found


def expected(name):
    return pytest.approx(json.loads((STORED / "losses.json").read_text())[name], rel=1e-5)


@pytest.mark.parametrize("world", [2, 3])
def test_a_checkpoint_continues_with_the_same_losses(world):
    def job(rank):
        shardwise.load(STORED / "checkpoint", state := training_state(seed=1))
        return three_steps(state)

    assert run_ranks(job, world)[0] == expected("checkpoint")


def test_a_run_folder_continues_with_the_same_losses(tmp_path, monkeypatch):
    shutil.copytree(STORED, folder := tmp_path / "copy")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    status, printed = run_ranks(lambda _: os.chdir(folder) or train(f"{TRAIN} 5".split()), 2)[0]
    assert status == 0 and "step 2" in printed, printed
    assert losses(folder / "run") == expected("run")
