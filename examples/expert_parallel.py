"""A stock mixture of experts. Each rank keeps half of the experts, and tokens travel to them.

torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py
"""

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import shardwise

SIZES = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def main(steps=40):
    model = shardwise.shard(Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, **EXPERTS)), expert_parallel=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    counting = [torch.arange(start, start + 16) % 16 for start in range(4 * steps)]
    losses = []
    for ids in shardwise.Loader(counting, batch_size=4):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
