"""Time a training step and take peak memory, for Shardwise and its peers in one run.

    python benchmarks/step_time.py [--model light] [--ranks 2] [--rounds 3] [--muon] [--chart FILE] [ENGINE ...]

Every engine gets the same model, data and AdamW, in fresh processes each round. Ranks use the GPUs if there are any,
and otherwise one CPU thread each. On the CPU, memory is the summed proportional set size above its value before the
model was built, so pages that ranks share count once. DeepSpeed runs if it is installed:

    DS_BUILD_OPS=0 pip install deepspeed
"""

import argparse
import importlib
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from engines import ENGINES, FLATTENING
from launch import CARDS, describe, launch
from workloads import HUB, ON_CPU, ON_GPU, VOCABULARY, WIDE, Workload, pretrained

WARM_UP = 2


def host_bytes(pids: list[int]) -> int:
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def peak_during(step: Callable[[], object], pids: list[int]) -> int:
    """Sampling costs time, so it gets a step of its own."""
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(host_bytes(pids))

    sampler = threading.Thread(target=sample)
    sampler.start()
    step()
    done.set()
    sampler.join()
    return max([*samples, host_bytes(pids)])


def measure(engine: str, workload: Workload, device: torch.device) -> dict[str, Any]:
    for module in ("torch._dynamo", *workload.imports, *["deepspeed"] * (engine == "deepspeed3")):
        importlib.import_module(module)  # These are no engine's memory.
    pids = [0] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    before = host_bytes(pids)
    dist.barrier()

    torch.manual_seed(0)
    with device:
        model = workload.build()
    train, data = ENGINES[engine](model, workload, device), torch.Generator().manual_seed(dist.get_rank())

    def step() -> tuple[float, float]:
        batches = torch.randint(VOCABULARY, (workload.micro_batches, *workload.batch), generator=data).to(device)
        dist.barrier()
        start = time.perf_counter()
        loss = train(list(batches)).item()
        dist.barrier()
        return time.perf_counter() - start, loss

    (_, _), (seconds, loss) = (step() for _ in range(WARM_UP))
    dist.broadcast_object_list(count := [min(max(round(2 / seconds), 2), 10)])  # about two seconds' worth
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    timed = [step()[0] for _ in range(count[0])]
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else (peak_during(step, pids) - before)
    return {"seconds": timed, "bytes": peak, "loss": loss}


def compare(workload: Workload, engines: Sequence[str], ranks: int, rounds: int) -> dict[str, dict[str, Any]]:
    """Each engine's milliseconds in each round, and its peak MiB: of all CPU ranks, or of the fullest GPU rank."""
    rows: dict[str, dict[str, Any]] = {engine: {"ms": [], "mib": []} for engine in engines}
    losses = {}
    for _ in range(rounds):
        for engine, row in rows.items():
            results = launch(partial(measure, engine, workload), ranks, CARDS > 0, "fork" if CARDS else "spawn")
            row["ms"].append(1000 * statistics.median(results[0]["seconds"]))
            row["mib"].append(max(result["bytes"] for result in results) / 2**20)
            if engine not in ("plain", "floor"):
                losses[engine] = results[0]["loss"]
    if losses and max(losses.values()) - min(losses.values()) > (0.05 if workload.bf16 else 2e-3):
        raise SystemExit(f"the engines' losses disagree: {losses}")
    return rows


def main() -> None:
    workloads = ON_CPU | {"wide": WIDE} | ON_GPU
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=", ".join(ENGINES))
    parser.add_argument("--model", default="light", help=f"{', '.join(workloads)}, or a pretrained Llama's name")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--muon", action="store_true", help="train the blocks' matrices with torch.optim.Muon")
    parser.add_argument("--chart", type=Path, help="draw the figures in this file")
    options = parser.parse_args()
    able = [engine for engine in ENGINES if not (options.muon and engine in FLATTENING)]
    if unknown := set(options.engines) - set(able):
        parser.error(f"{', '.join(unknown)} cannot run. Choose among {', '.join(able)}")
    workload = workloads.get(options.model) or Workload(
        options.model, partial(pretrained, options.model), (1, 128), imports=HUB
    )
    rows = compare(replace(workload, muon=options.muon), options.engines or able, options.ranks, options.rounds)
    print(f"{'engine':26}{'ms a step':>10}{'peak MiB':>10}")
    for engine, row in rows.items():
        print(f"{engine:26}{statistics.median(row['ms']):10.1f}{statistics.median(row['mib']):10.0f}")
    if options.chart:
        from chart import draw

        draw({workload.title: rows}, describe(options.ranks, CARDS > 0), options.chart)


if __name__ == "__main__":
    main()
