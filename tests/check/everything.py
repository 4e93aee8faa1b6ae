"""A script for `shardwise check` that takes many of the contract's liberties, with a model for each."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.models import Layer, Tower, inputs


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def plain(model, optimizer, forward=None):
    def step():
        (forward or model)(inputs()).float().square().mean().backward()
        nn.utils.clip_grad_norm_(list(model.parameters())[:-2], 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def uneven():
    """Ranks skip different layers, the last has no batch at all, and the first reads a gradient alone."""
    model = shardwise.shard(Tower(), units=Layer)
    optimizer, rank = torch.optim.AdamW(model.parameters()), dist.get_rank()

    def step():
        for _ in range(dist.get_world_size() - 1 - rank):
            model(inputs(), path=[rank, 2]).square().mean().backward()
        if rank == 0:
            print(model.first.weight.grad.full().norm())
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad.clamp_(-0.01, 0.01)
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_options(**options):
    model = shardwise.shard(Tower(), units=Layer, **options)
    return plain(model, torch.optim.Adam(model.parameters()))


def normalised():
    """The first bias has no gradient but rounding, and Adam makes a whole step of that."""
    width = inputs().shape[-1]
    model = shardwise.shard(nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)))
    return plain(model, torch.optim.Adam(model.parameters()))


def checkpointed():
    model = shardwise.shard(Tower(), units=Layer, precision="bf16")
    return plain(model, sgd(model), lambda x: checkpoint(model, x, use_reentrant=False))


def deferred():
    with shardwise.deferred_init():
        model = Tower()
    return plain(shardwise.shard(model), sgd(model))


def copied():
    model = copy.deepcopy(shardwise.shard(Tower()))
    return plain(model, sgd(model))


def line_search():
    model = shardwise.shard(Tower())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def step():
        def closure():
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            return loss

        batch = inputs()
        optimizer.step(closure)

    return step


def scaled():
    model = shardwise.shard(Tower(), precision="fp16")
    optimizer, scaler = sgd(model), torch.amp.GradScaler(shardwise.report(model).device.split(":")[0], 8.0)

    def step():
        scaler.scale(model(inputs()).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    if "sim" in sys.argv:
        from tests import simulated

        simulated.install()
    steps = [uneven(), with_options(ignore="last"), with_options(offload="cpu", recompute=True), normalised()]
    steps += [deferred(), copied(), line_search()]
    if "mixed" in sys.argv:  # Apart from the others, for which it would widen the tolerance.
        steps = [with_options(precision="bf16", ignore="last"), checkpointed(), scaled(), with_options(offload="cpu")]
    while True:
        for step in steps:
            step()
