"""A stock Llama. Two ranks share each sequence, and each holds the activations of half of its tokens.

torchrun --standalone --nproc-per-node 2 examples/long_sequences.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise

SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


def main(steps=40, length=2001):
    model = shardwise.shard(LlamaForCausalLM(LlamaConfig(**SIZES)), sequence_parallel=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    counting = [torch.arange(start, start + length) % 16 for start in range(steps)]
    losses = []
    for ids in shardwise.Loader(counting, batch_size=1):  # Both ranks get the whole sequence.
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
