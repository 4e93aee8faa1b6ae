"""Time a training step and take peak memory, for Shardwise and its peers in one run.

    python benchmarks/step_time.py [--model wide] [--ranks 2] [--rounds 3] [--muon] [--chart FILE] [ENGINE ...]

Every engine gets the same Llama, data and fused AdamW, in fresh processes each round. Ranks use one GPU each where
there are enough, and otherwise one CPU thread each. On the CPU, memory is the summed proportional set size above its
value before the model was built, so pages that ranks share count once. DeepSpeed runs if it is installed:

    DS_BUILD_OPS=0 pip install deepspeed
"""

import argparse
import gc
import importlib.util
import json
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from engines import ENGINES, KEEP_MATRICES, device
from transformers import LlamaConfig, LlamaForCausalLM

WARM_UP, TIMED, TOKENS, VOCABULARY = 2, 4, 128, 2048
SECONDS_ALLOWED = 1800
SIZES = {
    "wide": {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 12},
    "deep": {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 48, "num_attention_heads": 1},
}


def build(name):
    torch.manual_seed(0)
    if name in SIZES:
        return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **SIZES[name]))
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()


def adamw(named):
    return [torch.optim.AdamW([parameter for _, parameter in named], lr=1e-4, fused=True)]


def muon_and_adamw(named):
    named = dict(named)
    matrices = [named.pop(name) for name in list(named) if ".layers." in name and named[name].ndim == 2]
    return [torch.optim.Muon(matrices, lr=1e-4), *adamw(named.items())]


def host_bytes(pids):
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def peak_during(step, pids):
    """Sampling costs time, so it gets a step of its own."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(host_bytes(pids))

    sampler = threading.Thread(target=sample)
    sampler.start()
    step()
    done.set()
    sampler.join()
    return max([*samples, host_bytes(pids)])


def run_rank(rank, engine, options, port, result):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": options.ranks, "LOCAL_WORLD_SIZE": options.ranks}
    os.environ.update({name: str(value) for name, value in ranks.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.dup2(2, 1)  # Only the table goes to stdout.
    torch.set_num_threads(1)
    on_gpu = torch.cuda.device_count() >= options.ranks
    if on_gpu:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    if engine == "deepspeed3":
        os.environ["DS_ACCELERATOR"] = device().type
        importlib.import_module("deepspeed")  # What is imported is no engine's memory.
    pids = [None] * options.ranks
    dist.all_gather_object(pids, os.getpid())
    pids.append(os.getppid())  # It shares the pages of its imports with the ranks.
    before = host_bytes(pids)
    dist.barrier()

    train = ENGINES[engine](build(options.model), muon_and_adamw if options.muon else adamw)
    data, seconds = torch.Generator().manual_seed(rank), []

    def step():
        return train(torch.randint(VOCABULARY, (1, TOKENS), generator=data).to(device())).item()

    for _ in range(WARM_UP + TIMED):
        dist.barrier()
        start = time.perf_counter()
        loss = step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() * options.ranks if on_gpu else peak_during(step, pids) - before
    dist.barrier()
    if rank == 0:
        result.write_text(json.dumps({"seconds": seconds[WARM_UP:], "mib": peak / 2**20, "loss": loss}))
    dist.barrier()
    os._exit(0)


def launch(engine, options):
    """Forks, since importing takes longer than measuring."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        result, deadline = Path(folder, "result"), time.monotonic() + SECONDS_ALLOWED
        arguments = engine, options, port, result
        ranks = torch.multiprocessing.start_processes(run_rank, arguments, options.ranks, False, start_method="fork")
        while not ranks.join(1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                sys.exit(f"{engine} did not end in {SECONDS_ALLOWED} s")
        return json.loads(result.read_text())


def draw(rows, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.3 * len(rows)), layout="constrained")
    colours = ["#0b7285" if engine.startswith("shardwise") else "#adb5bd" for engine in rows]
    labels = {"ms": "Milliseconds a step", "mib": "Peak MiB, all ranks together"}
    for axes, (column, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        bars = axes.barh(list(rows), [row[column] for row in rows.values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5), xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", metavar="ENGINE", help=", ".join(ENGINES))
    parser.add_argument("--model", default="wide", help="wide, deep, or a pretrained Llama-like model's name")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--muon", action="store_true", help="train the blocks' matrices with torch.optim.Muon")
    parser.add_argument("--chart", type=Path, help="draw the figures in this file")
    options = parser.parse_args()
    able = KEEP_MATRICES if options.muon else list(ENGINES)
    if importlib.util.find_spec("deepspeed") is None:
        able = [engine for engine in able if engine != "deepspeed3"]
    if unable := set(options.engines) - set(able):
        parser.error(f"{', '.join(unable)} cannot run. Choose among {', '.join(able)}")
    options.engines = options.engines or able
    return options


def main():
    options = parse_options()
    gc.freeze()  # A collection in a rank would otherwise copy the pages that it shares with this process.
    runs = {engine: [] for engine in options.engines}
    for _ in range(options.rounds):
        for engine, results in runs.items():
            results.append(launch(engine, options))

    rows = {}
    print(f"{'engine':26}{'ms a step':>10}{'peak MiB':>10}{'loss':>10}")
    for engine, results in runs.items():
        milliseconds = 1000 * statistics.median(seconds for result in results for seconds in result["seconds"])
        rows[engine] = {"ms": milliseconds, "mib": statistics.median(result["mib"] for result in results)}
        print(f"{engine:26}{milliseconds:10.0f}{rows[engine]['mib']:10.0f}{results[0]['loss']:10.4f}")
    if options.chart:
        draw(rows, f"Llama ({options.model}) on {options.ranks} ranks: shorter is better", options.chart)
    losses = [result["loss"] for engine, results in runs.items() for result in results if engine != "floor"]
    if max(losses, default=0) - min(losses, default=0) > 2e-3:
        sys.exit("the engines' losses disagree")


if __name__ == "__main__":
    main()
