"""Shard a model over XLA devices from one process. On a machine without any, four virtual ones will do:

PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 python examples/xla.py
"""

import torch
from torch import nn

import shardwise.xla


def batches(count):
    for _ in range(count):
        inputs = torch.randn(64, 8)
        yield inputs, inputs[:, :4].abs()


def main():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2)]
    model = nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 4))
    model = shardwise.xla.shard(model, units=blocks, recompute=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    losses = []
    for inputs, targets in shardwise.xla.Prefetcher(batches(30)):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())  # Reading it here would run the step in two pieces.

    losses = [loss.item() for loss in losses]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps")
    return losses


if __name__ == "__main__":
    main()
