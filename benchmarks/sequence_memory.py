"""The activation memory of one long sequence, whole on each rank and with `sequence_parallel=`.

    torchrun --standalone --nproc-per-node 2 benchmarks/sequence_memory.py

It is how far the resident memory of a rank rises during forward and backward, after short steps have filled the
engine's pools. It needs Linux and glibc.
"""

import ctypes
import re
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import shardwise

TOKENS = 4095
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
_M_MMAP_THRESHOLD = -3


def status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def activation_bytes(sequence_parallel: int) -> int:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=2048, num_hidden_layers=4, max_position_embeddings=4096, **SIZES))
    shardwise.shard(model, sequence_parallel=sequence_parallel, device="cpu")
    for length in (64, 64, TOKENS):
        ids = torch.randint(2048, (1, length))
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = status("VmRSS")
        model(ids, labels=ids).loss.backward()
        rise = status("VmHWM") - before
        model.zero_grad()
    dist.all_reduce(largest := torch.tensor(rise), dist.ReduceOp.MAX)
    return int(largest)


def main() -> None:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)  # A freed tensor then leaves the resident memory at once.
    dist.init_process_group("gloo")
    split, whole = activation_bytes(dist.get_world_size()), activation_bytes(1)
    if dist.get_rank() == 0:
        print(f"{TOKENS:,} tokens take {whole / 2**20:.0f} MiB whole, and {split / 2**20:.0f} MiB split.")
        print(f"That is {split / whole:.3f} of the memory.")


if __name__ == "__main__":
    main()
