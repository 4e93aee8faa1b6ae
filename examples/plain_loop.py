"""An ordinary training loop. Delete the marked line, and it is the single-device script again.

torchrun --standalone --nproc-per-node 2 examples/plain_loop.py
"""

import torch
from torch import nn

import shardwise


def main(steps=100):
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 1))
    model = shardwise.shard(model)  # The one line.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    device = next(model.parameters()).device

    losses = []
    for _ in range(steps):
        inputs = torch.randn(64, 8, device=device)  # Each rank draws its own.
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
