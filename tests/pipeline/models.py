"""Small models and the one-process references that pipelines are compared with."""

from collections import OrderedDict

import torch
from torch import nn
from torch.testing import assert_close

from shardwise.pipeline import pop, stash

mse = nn.functional.mse_loss


def mlp(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 3)]
    return nn.Sequential(*layers).double()


def batch(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (5, 3))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value):
        return self.function(value)


def keep(name):
    return Apply(lambda x: (stash(name, x), x)[1])


def u_net():
    """Two nested skip connections under one name. With three layers a stage, one of them crosses a whole stage."""
    torch.manual_seed(0)
    layers = OrderedDict(
        down=nn.Linear(5, 6),
        outer=keep("skip"),
        narrow=nn.Linear(6, 4),
        inner=keep("skip"),
        middle=nn.Linear(4, 4),
        squash=nn.Tanh(),
        add=Apply(lambda x: x + pop("skip")),
        join=Apply(lambda x: torch.cat([x, pop("skip")], dim=1)),
        up=nn.Linear(10, 3),
    )
    return nn.Sequential(layers).double()


def adamw(model):
    return torch.optim.AdamW([{"params": model.parameters()}], lr=0.05)


def train(model, batches, optimizer=None):
    optimizer = optimizer or adamw(model)
    losses = []
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss = mse(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_part_of(pipeline, reference, **tolerances):
    """Every weight, buffer and gradient on this rank equals the reference's of the same name."""
    expected = reference.state_dict(keep_vars=True)
    for name, tensor in pipeline.state_dict(keep_vars=True).items():
        assert_close(whole(tensor), expected[name], msg=lambda text, name=name: f"{name}: {text}", **tolerances)
        assert_close(whole(tensor.grad), expected[name].grad, **tolerances)


def whole(tensor):
    return tensor.full() if hasattr(tensor, "full") else tensor
