"""What is trained both on XLA and by the main engine."""

import torch
from torch import nn

WORDS, WIDTH = 48, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, *, mask):
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + (query @ key.transpose(1, 2) / WIDTH**0.5 + mask).softmax(-1) @ value
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.embed.weight = self.head.weight
        self.temperature = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("mask", torch.full((6, 6), -1e4).triu(1))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask=self.mask)
        return self.head(x) / self.temperature


def batches(count=3, rows=8):
    return list(torch.randint(WORDS, (count, rows, 7), generator=torch.Generator().manual_seed(1)))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def train(model, optimizer, data):
    for tokens in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()


def trained_in_one_process(data):
    model = Transformer()
    optimizer = adamw(model)
    train(model, optimizer, data)
    return model, optimizer
