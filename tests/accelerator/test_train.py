"""`shardwise train` with no sharding flags, on a device with little free memory."""

import re

import pytest
import torch

from shardwise.comm import device as devices
from tests.train import tiny
from tests.train.test_job import succeed, train

FREE = 6 * 10**6


@pytest.mark.slow
def test_the_first_run_fits_the_rank_with_the_least_memory(on, tmp_path):
    model = tiny.architecture("llama")
    data = tiny.save_long_pairs(tmp_path / "pairs.jsonl")
    command = f"train --model {tiny.save(model, tmp_path / 'fp32')} --data {data} --batch-size 8 --steps 1 --output"
    narrow = tiny.save_llama(tmp_path / "bf16", dtype=torch.bfloat16)

    def job(rank):
        roomy = train(f"{command} {tmp_path}/roomy --model {narrow} --batch-size 2".split())
        devices.free_memory = lambda device: FREE * (2 - rank)
        torch.accelerator.reset_peak_memory_stats()
        return roomy, train(f"{command} {tmp_path}/device".split())

    (_, roomy), (status, printed) = on.run(job)[0]
    assert "bf16, micro-batches of 1 x 255 tokens, 0 of 2 blocks recomputed" in roomy
    assert status == 0 and re.search(r"fp32, micro-batches of [12] x 255 tokens.* of the 5.1 MB", printed), printed
    assert on.kind == "cuda" or max(line["memory"] for line in tiny.metrics(tmp_path / "device")) < FREE
    succeed(1, f"{command} {tmp_path}/cpu --device cpu".split())
    assert tiny.losses(tmp_path / "device") == pytest.approx(tiny.losses(tmp_path / "cpu"), abs=1e-4)
