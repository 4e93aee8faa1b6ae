"""Direct preference optimisation, against a frozen copy of the model that is sharded too.

The made-up preference is for digits in ascending order.

    torchrun --standalone --nproc-per-node 2 examples/preference.py
"""

import copy

import torch
import torch.distributed as dist
from torch import nn

import shardwise

BETA = 0.5


def log_probability(model, sequences):
    logits = model(sequences[:, :-1])
    return -nn.functional.cross_entropy(logits.transpose(1, 2), sequences[:, 1:], reduction="none").sum(1)


def preference(model, chosen, rejected):
    return log_probability(model, chosen) - log_probability(model, rejected)


def main(steps=40):
    torch.manual_seed(0)
    policy = shardwise.shard(nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 10)))
    reference = copy.deepcopy(policy).requires_grad_(False).eval()  # Each rank copies only its own shard.
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    device = next(policy.parameters()).device

    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        rejected = torch.randint(10, (32, 6), device=device)
        chosen = rejected.sort().values
        margin = preference(policy, chosen, rejected) - preference(reference, chosen, rejected)
        loss = -nn.functional.logsigmoid(BETA * margin).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    if dist.get_rank() == 0:
        print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
