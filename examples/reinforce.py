"""Reinforcement learning in which a separate engine samples, and gets the policy's weights after every step.

The engine here is a plain model in bf16, in the place of vLLM or SGLang. The made-up reward is for counting upwards.

    torchrun --standalone --nproc-per-node 2 examples/reinforce.py
"""

import torch
import torch.distributed as dist
from torch import nn

import shardwise


def language_model():
    return nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 10))


class Engine:
    def __init__(self, device):
        self.model = language_model().to(device, torch.bfloat16).requires_grad_(False)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.model.get_parameter(name).copy_(tensor)

    def generate(self, tokens, length):
        for _ in range(length):
            tokens = torch.cat([tokens, self.model(tokens[:, -1]).softmax(-1).multinomial(1)], dim=1)
        return tokens


def main(steps=40):
    policy = shardwise.shard(language_model())
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-2)
    device = next(policy.parameters()).device
    engine = Engine(device)

    torch.manual_seed(dist.get_rank())
    mistakes = []
    for _ in range(steps):
        engine.load_weights(shardwise.stream_weights(policy, dtype=torch.bfloat16))
        tokens = engine.generate(torch.randint(10, (64, 1), device=device), length=4)
        rewards = (tokens[:, 1:] == (tokens[:, :-1] + 1) % 10).float()

        surprise = nn.functional.cross_entropy(policy(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], reduction="none")
        ((rewards - rewards.mean()) * surprise).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        mistakes.append(1 - rewards.mean().item())

    if dist.get_rank() == 0:
        print(f"The share of wrong tokens fell from {mistakes[0]:.2f} to {mistakes[-1]:.2f}")
    return mistakes[0], mistakes[-1]


if __name__ == "__main__":
    main()
