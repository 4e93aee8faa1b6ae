"""The bytes that a step of a mixture of experts sends, with gathered experts and with `expert_parallel=`.

    torchrun --standalone --nproc-per-node 3 benchmarks/expert_traffic.py

The kernel counts them: they are all that the ranks write to their sockets, control messages included. It needs Linux.
"""

import psutil
import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import shardwise

TOKENS = 128  # for each rank
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 48, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def sent_in_a_step(expert_parallel: int) -> int:
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=512, **SIZES, **EXPERTS))
    shardwise.shard(model, expert_parallel=expert_parallel, transport="network", device="cpu")
    optimizer, written = torch.optim.AdamW(model.parameters()), []
    for _ in range(4):  # The first steps learn the schedule.
        ids = torch.randint(512, (1, TOKENS))
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        written.append(psutil.Process().io_counters().write_chars)
    dist.all_reduce(total := torch.tensor(written[-1] - written[-2]))
    return int(total) // dist.get_world_size()


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    gathered, routed = sent_in_a_step(1), sent_in_a_step(dist.get_world_size())
    if dist.get_rank() == 0:
        print(
            f"A rank sends {gathered / 2**20:.1f} MiB when it gathers, and {routed / 2**20:.1f} MiB when tokens travel."
        )
        print(f"That is {routed / gathered:.3f} of the bytes.")


if __name__ == "__main__":
    main()
