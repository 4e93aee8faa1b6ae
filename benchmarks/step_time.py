"""Time a training step and take peak memory, for Shardwise and its peers in one run.

    python benchmarks/step_time.py [--model wide] [--ranks 2] [--rounds 3] [ENGINE ...]

Every engine gets the same Llama, data and fused AdamW, in fresh processes each round. Ranks use one GPU each where
there are enough, and otherwise one CPU thread each. On the CPU, memory is the ranks' summed proportional set size
above its value before the model was built, so pages that they share count once.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import shardwise

WARM_UP, TIMED, TOKENS = 2, 5, 128
SIZES = {
    "wide": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 12},
    "deep": {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 48, "num_attention_heads": 1},
}


def fsdp2(model, reshard):
    for layer in model.model.layers:
        fully_shard(layer, reshard_after_forward=reshard)
    return fully_shard(model)


ENGINES = {
    "ddp": partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True, broadcast_buffers=False),
    "fsdp2": partial(fsdp2, reshard=True),
    "fsdp2-keep": partial(fsdp2, reshard=False),
    "shardwise": shardwise.shard,
    "shardwise-network": partial(shardwise.shard, transport="network"),
    "shardwise-network-stage2": partial(shardwise.shard, transport="network", stage=2),
}


def build(name):
    torch.manual_seed(0)
    if name in SIZES:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, use_cache=False, **SIZES[name]))
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()


def host_bytes(pids):
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def peak_during(step, pids):
    """Sampling costs time, so it gets a step of its own."""
    worker, peak = threading.Thread(target=step), 0
    worker.start()
    while worker.is_alive():
        peak = max(peak, host_bytes(pids))
        worker.join(0.02)
    return max(peak, host_bytes(pids))


def run_rank(engine, name):
    on_gpu = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    torch.optim.AdamW(build("deep").parameters())  # What is imported on first use is no engine's memory.
    dist.barrier()
    before = host_bytes(pids)
    dist.barrier()

    model = ENGINES[engine](build(name).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    data, losses, seconds = torch.Generator().manual_seed(dist.get_rank()), [], []

    def step():
        tokens = torch.randint(2048, (1, TOKENS), generator=data).to(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    for _ in range(WARM_UP + TIMED):
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() * len(pids) if on_gpu else peak_during(step, pids) - before
    dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": seconds[WARM_UP:], "mib": peak / 2**20, "loss": losses[WARM_UP + TIMED - 1]}))
    dist.destroy_process_group()


def launch(engine, options):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
    command = [*torchrun, "--local-addr=127.0.0.1", __file__, "--model", options.model, "--as-rank-of", engine]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{done.stderr.decode()[-3000:]}\n{engine} failed")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=", ".join(ENGINES))
    parser.add_argument("--model", default="wide", help="wide, deep, or a pretrained Llama-like model's name")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_of:
        run_rank(options.as_rank_of, options.model)
        return
    if unknown := set(options.engines) - set(ENGINES):
        parser.error(f"unknown engine: {', '.join(unknown)}")

    runs = {engine: [] for engine in options.engines or ENGINES}
    for _ in range(options.rounds):
        for engine, results in runs.items():
            results.append(launch(engine, options))
    print(f"{'engine':26}{'ms a step':>10}{'peak MiB':>10}{'loss':>10}")
    for engine, results in runs.items():
        milliseconds = 1000 * statistics.median(s for result in results for s in result["seconds"])
        mib = statistics.median(result["mib"] for result in results)
        print(f"{engine:26}{milliseconds:10.0f}{mib:10.0f}{results[0]['loss']:10.4f}")
    losses = [result["loss"] for results in runs.values() for result in results]
    if max(losses) - min(losses) > 2e-3:
        sys.exit("the engines' losses disagree")


if __name__ == "__main__":
    main()
