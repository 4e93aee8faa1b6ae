"""What a step costs the training thread, which is what bounds a GPU's step when its kernels are short.

    python benchmarks/host_time.py [--bf16] [--rounds 3]

The model has the modules and tensors of an 8B Llama, at a width where arithmetic is nearly free, and every block is a
unit. A step clips, and uses foreach AdamW. The figure is the thread's own CPU time on one of two CPU ranks, so waiting
does not count. DeepSpeed flattens the optimizer's tensors, and so does less in the update than the others.
"""

import argparse
import importlib
import statistics
import time
from functools import partial

import torch
from engines import ENGINES
from launch import launch
from workloads import HUB, Workload, llama

WARM_UP, TIMED, WORDS = 3, 8, 64
COMPARED = [engine for engine in ("plain", "ddp", "fsdp2", "deepspeed3", "shardwise-network") if engine in ENGINES]


def measure(engine: str, bf16: bool, device: torch.device) -> list[float]:
    workload = Workload("", partial(llama, 16, 32, 32, (2, 1), WORDS), (1, 8), bf16=bf16, clips=True, fused=False)
    model = workload.build()
    step = ENGINES[engine](model, workload, device, **{"units": model.blocks} if "shardwise" in engine else {})
    seconds = []
    for _ in range(WARM_UP + TIMED):
        batch, start = torch.randint(WORDS, workload.batch), time.thread_time()
        step([batch])
        seconds.append(time.thread_time() - start)
    return seconds[WARM_UP:]


def compare(bf16: bool, rounds: int) -> dict[str, list[float]]:
    """Each engine's milliseconds in each round."""
    for module in HUB:  # once, before the ranks are forked
        importlib.import_module(module)
    rows: dict[str, list[float]] = {engine: [] for engine in COMPARED}
    for _ in range(rounds):
        for engine, row in rows.items():
            first, second = launch(partial(measure, engine, bf16), 2, on_gpu=False)
            row.append(1000 * statistics.median(first + second))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    for engine, row in compare(**vars(parser.parse_args())).items():
        print(f"{engine:20}{statistics.median(row):8.1f} ms")
