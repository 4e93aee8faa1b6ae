"""A small training job with one of everything, and exact comparisons."""

import copy
import json
import random

import numpy as np
import torch
from torch import nn

from shardwise.checkpoint.format import manifest
from shardwise.checkpoint.storage import open_folder


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 10), nn.Linear(10, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """Odd sizes, a tied head, a frozen weight, one that is never used, and a buffer."""

    def __init__(self, seed=0, width=7, dropout=0.0, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.Sequential(Block(width), nn.Dropout(dropout), Block(width))
        self.head = nn.Linear(width, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(1))
        self.register_buffer("counts", torch.randint(100, (3,)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.frozen))


def adamw(model):
    parameters = list(model.parameters())
    groups = [{"params": [p for p in parameters if p.dim() > 1]}, {"params": [p for p in parameters if p.dim() < 2]}]
    groups[1].update(weight_decay=0.0, lr=0.02)
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def train(model, optimizer, steps):
    """The batch depends on the step alone, so any number of ranks computes one process's gradient."""
    for step in steps:
        tokens = torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()


def trained(seed=0, steps=2, **options):
    model = Net(seed, **options)
    optimizer = adamw(model)
    train(model, optimizer, range(steps))
    return {"model": model, "optimizer": optimizer, "step": steps}


def contents(state):
    return copy.deepcopy(
        {key: item.state_dict() if hasattr(item, "state_dict") else item for key, item in state.items()}
    )


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


def assert_same(actual, expected, path="state", atol=0.0):
    if isinstance(expected, torch.Tensor):
        assert type(actual) in (torch.Tensor, nn.Parameter), path
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True, msg=lambda m: f"{path}: {m}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}", atol)
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), path
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{path}/{index}", atol)
    else:
        assert type(actual) is type(expected), path
        np.testing.assert_equal(actual, expected, path)


def data_files(path):
    return [name for name in open_folder(path).names() if name.endswith(".safetensors")]


def flip(path, name, position):
    data = bytearray(open_folder(path).read(name))
    data[position] ^= 1
    open_folder(path).write(name, bytes(data))


def read_manifest(path):
    return json.loads(open_folder(path).read(manifest.NAME))


def write_manifest(path, document):
    """With a right checksum, as a faulty writer would."""
    open_folder(path).write(manifest.NAME, manifest.seal(json.dumps(document).encode()))
