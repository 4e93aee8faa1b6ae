"""Teach a small transformer to sort digits, with its layers spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/pipeline.py [gpipe|1f1b|async]
"""

import sys

import torch
from torch import nn

from shardwise.pipeline import Pipeline

LENGTH, WIDTH = 6, 32


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.digits = nn.Embedding(10, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, digits):
        return self.digits(digits) + self.positions


def build_model():
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0, batch_first=True, norm_first=True) for _ in range(2)]
    return nn.Sequential(Embed(), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10))


def examples(count):
    digits = torch.randint(10, (count, LENGTH))
    return digits, digits.sort().values


def loss_fn(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main(schedule="1f1b", steps=200):
    torch.manual_seed(0)
    pipeline = Pipeline(build_model(), loss_fn=loss_fn, chunks=2, schedule=schedule)
    optimizer = torch.optim.AdamW(pipeline.parameters(), lr=5e-3)
    losses = pipeline.fit((examples(64) for _ in range(steps)), optimizer)

    held_out = pipeline.evaluate(*examples(256)).item()
    logits = pipeline.predict(torch.tensor([[3, 1, 4, 1, 5, 9]]))
    if logits is not None:  # The last stage has the outputs.
        print(f"layers per stage: {pipeline.balance}; loss: {losses[0]:.3f} at first, {held_out:.3f} held out")
        print("3 1 4 1 5 9 ->", *logits[0].argmax(-1).tolist())
    return losses[0], held_out


if __name__ == "__main__":
    main(*sys.argv[1:2])
