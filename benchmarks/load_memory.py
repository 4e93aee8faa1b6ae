"""Load a pretrained model with `weights=`, and compare its logits with `from_pretrained`'s.

    torchrun --standalone --nproc-per-node 3 benchmarks/load_memory.py openai-community/gpt2

Each rank prints how far its peak resident memory grew, as a share of the model's size. Linux only.
"""

import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import shardwise


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(name: str) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    family = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    tokens = torch.arange(100, 116).view(1, -1)
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
    with torch.device("meta"):  # Imports the model's code, which is not to be counted.
        size = sum(p.nbytes for p in family.from_config(config, dtype=torch.float32).parameters())
    shard = shardwise.shard

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    with shardwise.deferred_init():
        model = family.from_config(config, dtype=torch.float32).eval()
    shard(model, weights=name, transport="network", device="cpu")
    loading = resident("VmHWM") - before
    with torch.no_grad():
        logits = model(**inputs).logits
        running = resident("VmHWM") - before
        error = (logits - family.from_pretrained(name, dtype=torch.float32)(**inputs).logits).abs().max()
    print(
        f"rank {dist.get_rank()}: {size / 2**20:.0f} MiB model, grew {loading / size:.2f} of it while loading and "
        f"{running / size:.2f} with a forward pass; logits differ by {error:.1e}"
    )


if __name__ == "__main__":
    main(sys.argv[1])
