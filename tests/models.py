"""Small models whose sizes divide evenly by no number of ranks, and the config of a large one."""

import warnings

import torch
from torch import nn

WIDTH = 5
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.expand = nn.Linear(WIDTH, 13)
        self.shrink = nn.Linear(13, WIDTH)

    def forward(self, x):
        return x + self.shrink(self.expand(self.norm(x)).sin())


class Tower(nn.Module):
    def __init__(self, layer=Layer, depth=4):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.last = nn.Linear(WIDTH, 2)

    def features(self, x, path=None, call=None):
        x = self.first(x)
        for index in range(len(self.layers)) if path is None else path:
            x = self.layers[index](x) if call is None else call(self.layers[index], x)
        return x

    def forward(self, x, path=None, call=None):
        return self.last(self.features(x, path, call))


def inputs(rows=3):
    return torch.randn(rows, WIDTH)


def mean_square(model, **how):
    return model(inputs(), **how).square().mean()


def tower(seed=0, **how):
    torch.manual_seed(seed)
    return Tower(**how)


def scripted(module):
    """torch 2.16 no longer exports `torch.jit.script`, but still runs scripted modules."""
    with warnings.catch_warnings(action="ignore"):
        return torch.jit._script.script(module)
