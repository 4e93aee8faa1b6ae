"""Train a Llama of a billion parameters with AdamW, in fp32, and print the memory that all ranks take together.

    torchrun --standalone --nproc-per-node 4 benchmarks/billion.py

DDP would hold 16 bytes a parameter on every rank. Memory is the proportional set size, in which a page that ranks share
counts once. Linux only.
"""

import argparse
import os
import re
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import shardwise


class PeakMemory(threading.Thread):
    def __init__(self, pids: list[int]) -> None:
        super().__init__(daemon=True)
        self.pids, self.peak = pids, 0

    def run(self) -> None:
        while True:
            rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.pids]
            self.peak = max(self.peak, sum(1024 * int(re.findall(r"Pss:\s*(\d+)", text)[0]) for text in rollups))
            time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=16)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--offload", help="a folder")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    pids = [0] * world
    dist.all_gather_object(pids, os.getpid())
    memory = PeakMemory(pids)
    if rank == 0:
        memory.start()

    sizes = {"hidden_size": 2048, "intermediate_size": 5504, "num_attention_heads": 16, "vocab_size": 2048}
    with shardwise.deferred_init():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=options.layers))
    shardwise.shard(model, transport=options.transport, offload=options.offload, device="cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(2048, (1, options.seq_len), generator=torch.Generator().manual_seed(rank))
    for step in range(options.steps):
        start = time.perf_counter()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}, {time.perf_counter() - start:.1f} s", flush=True)
    if rank == 0:
        size = sum(parameter.numel() for parameter in model.parameters())
        print(shardwise.report(model))
        print(
            f"peak of all {world} ranks: {memory.peak / 2**30:.1f} GiB. DDP's state: {16 * size * world / 1e9:.0f} GB"
        )
    dist.barrier()


if __name__ == "__main__":
    main()
