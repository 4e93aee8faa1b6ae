"""A mixture of experts whose ranks route differently. A rank calls only the experts that its own tokens chose.

torchrun --standalone --nproc-per-node 2 examples/mixture_of_experts.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise

WIDTH, EXPERTS = 8, 8


class Expert(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, tokens):
        gates, choices = self.router(tokens).softmax(-1).max(-1)
        outputs = torch.zeros_like(tokens)
        used = choices.unique().tolist()
        for index in used:  # No dummy calls to keep the ranks in step.
            mine = choices == index
            outputs[mine] = gates[mine, None] * self.experts[index](tokens[mine])
        return outputs, used


def main(steps=60):
    torch.manual_seed(0)
    model = shardwise.shard(Mixture(), units=[Expert])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    device = model.router.weight.device

    torch.manual_seed(1 + dist.get_rank())
    topic = 2 * torch.randn(WIDTH, device=device)  # Each rank's tokens lie in a region of their own.
    losses = []
    for _ in range(steps):
        tokens = topic + torch.randn(32, WIDTH, device=device)
        outputs, used = model(tokens)
        loss = nn.functional.mse_loss(outputs, tokens.flip(-1))
        loss.backward()
        optimizer.step()  # An expert that no rank used has no gradient, and is left as it was.
        optimizer.zero_grad()
        losses.append(loss.item())

    print(f"Rank {dist.get_rank()} ends on experts {used}. Its loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[0], losses[-1], used


if __name__ == "__main__":
    main()
