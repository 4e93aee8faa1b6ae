"""Train with a batch many times larger than the learning rate was tuned for, and let AdaScale set the pace.

torchrun --standalone --nproc-per-node 2 examples/adascale.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise

SMALL_BATCH, SMALL_BATCH_STEPS, RATE = 8, 600, 0.05  # A recipe that was tuned on one device.
ACCUMULATE = 4


def examples(count):
    inputs = torch.randn(count, 4)
    return inputs, (inputs[:, :1] * inputs[:, 1:2]).tanh() + 0.3 * torch.randn(count, 1)


def main():
    torch.manual_seed(0)
    model = shardwise.shard(nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 1)), device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    optimizer = shardwise.AdaScale(optimizer, num_gradients_to_accumulate=ACCUMULATE)
    torch.manual_seed(1 + dist.get_rank())

    # `progress` counts steps of the small batch. It drives the schedule, and says when to stop.
    progress, steps = 0.0, 0
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 - progress / SMALL_BATCH_STEPS)
    while progress < SMALL_BATCH_STEPS:
        optimizer.zero_grad()
        for _ in range(ACCUMULATE):
            inputs, targets = examples(SMALL_BATCH)
            (nn.functional.mse_loss(model(inputs), targets) / ACCUMULATE).backward()
        optimizer.step()
        progress, steps = progress + optimizer.gain(), steps + 1
        scheduler.step()

    inputs, targets = examples(4096)
    with torch.no_grad():
        loss = nn.functional.mse_loss(model(inputs), targets).item()
    if dist.get_rank() == 0:
        print(f"{steps} steps did the work of {SMALL_BATCH_STEPS}, at scale {optimizer.scale:g}. Loss: {loss:.3f}")
    return steps, loss


if __name__ == "__main__":
    main()
