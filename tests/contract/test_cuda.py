"""The contract, precision and offload on CUDA, beside one process on the same device."""

import copy
import os

import pytest
import torch

import shardwise
from tests.contract.parity import check_all
from tests.contract.programs import PROGRAMS
from tests.models import Layer, inputs, tower
from tests.ranks import run_ranks

DEVICE = "cuda"
CARDS = torch.cuda.device_count()
# NCCL wants a card for each rank. Ranks that share one use Gloo.
LAYOUTS = [(1, "nccl"), (2, "gloo"), pytest.param(2, "nccl", marks=pytest.mark.skipif(CARDS < 2, reason="one card"))]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not CARDS, reason="no CUDA device"),
    pytest.mark.parametrize(("world", "backend"), LAYOUTS),
]


def run_on_cards(job, world, backend):
    def on_card(rank):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.accelerator.set_device_index(rank % CARDS)
        torch.set_default_device(DEVICE)
        job(rank)

    run_ranks(on_card, world, seconds=540, backend=backend)


def train(model, batches, forward=lambda model, x: model(x)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8)
    for _ in range(3):
        for x in batches:
            (forward(model, x).float().square().mean() / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_same_weights(sharded, plain, **tolerances):
    weights = dict(shardwise.full_state_dict(sharded))
    torch.testing.assert_close(weights, dict(plain.state_dict()), check_device=False, **tolerances)


@pytest.mark.parametrize("stage", [3, 2])
def test_the_contract(stage, world, backend):
    # It edits a weight through NumPy, which reaches only host memory.
    programs = {name: program for name, program in PROGRAMS.items() if name != "edited_while_gathered"}
    run_on_cards(lambda rank: check_all(programs, rank, stage=stage), world, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(dtype, world, backend):
    def with_cast_weights(model, x):
        cast = {name: parameter.to(dtype) for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, cast, x.to(dtype))

    def job(rank):
        plain, batches = tower(), [inputs() for _ in range(world)]
        model = shardwise.shard(copy.deepcopy(plain), units=Layer, precision=shardwise.Precision(compute=dtype))
        train(model, [batches[rank]])
        assert_same_weights(model, train(plain, batches, with_cast_weights), rtol=0, atol=2e-3)

    run_on_cards(job, world, backend)


@pytest.mark.parametrize("offload", ["cpu", "activations", "folder"])
def test_offload(offload, world, backend, tmp_path):
    def job(rank):
        plain, batches = tower(), [inputs() for _ in range(world)]
        where = tmp_path if offload == "folder" else offload
        model = train(shardwise.shard(copy.deepcopy(plain), units=Layer, offload=where), [batches[rank]])
        assert model.first.weight.local().device.type == (DEVICE if offload == "activations" else "cpu")
        assert_same_weights(model, train(plain, batches))

    run_on_cards(job, world, backend)
