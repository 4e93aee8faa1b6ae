"""torch's own Muon, which works on whole matrices, and torch's own moving average of the weights.

torchrun --standalone --nproc-per-node 2 examples/muon_average.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwise


def loss_of(model, count):
    inputs = torch.randn(count, 8, device=next(model.parameters()).device)
    return nn.functional.mse_loss(model(inputs), inputs[:, :4].abs())


def main(steps=60):
    torch.manual_seed(0)
    model = shardwise.shard(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4)))
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.05),
        torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2], lr=0.01),
    ]
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))  # A deep copy, so it is sharded too.

    torch.manual_seed(1 + dist.get_rank())
    with torch.no_grad():
        before = loss_of(average, 1024).item()
    for _ in range(steps):
        loss_of(model, 64).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        average.update_parameters(model)

    with torch.no_grad():
        after = loss_of(average, 1024).item()
    if dist.get_rank() == 0:
        print(f"The average's loss fell from {before:.3f} to {after:.3f}")
    return before, after


if __name__ == "__main__":
    main()
