"""Throughput of each pipeline schedule, beside one stage and beside torch's own pipeline stages.

    torchrun --standalone --nproc-per-node 2 benchmarks/pipeline.py

Every rank has one thread. The contenders take turns, and each one's median round is reported.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from shardwise.pipeline import Pipeline

loss_fn = nn.functional.mse_loss


def build_model(args):
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(args.width, 4, 4 * args.width, 0, batch_first=True) for _ in range(args.layers)
    ]
    return nn.Sequential(*layers)


def loop(model, forward_backward):
    optimizer = torch.optim.AdamW(model.parameters())

    def train(batches):
        for inputs, targets in batches:
            optimizer.zero_grad()
            forward_backward(inputs, targets)
            optimizer.step()

    return train


def one_stage(args, chunks):
    """Plain PyTorch on rank 0, while the other ranks rest."""
    model = build_model(args)

    def forward_backward(inputs, targets):
        for part, wanted in zip(inputs.chunk(chunks), targets.chunk(chunks), strict=True):
            (loss_fn(model(part), wanted) / chunks).backward()

    return loop(model, forward_backward) if dist.get_rank() == 0 else lambda _: None


def torch_1f1b(args):
    rank, world = dist.get_rank(), dist.get_world_size()
    layers = build_model(args)[rank * args.layers // world : (rank + 1) * args.layers // world]
    schedule = Schedule1F1B(PipelineStage(layers, rank, world, torch.device("cpu")), args.chunks, loss_fn)
    return loop(layers, lambda inputs, targets: schedule.step(*([inputs] if rank == 0 else []), target=targets))


def ours(args, schedule):
    pipeline = Pipeline(build_model(args), loss_fn=loss_fn, chunks=args.chunks, schedule=schedule, device="cpu")
    optimizer = torch.optim.AdamW(pipeline.parameters())
    return lambda batches: pipeline.fit(batches, optimizer)


def seconds(train, batches):
    dist.barrier()
    start = time.perf_counter()
    train(batches)
    dist.barrier()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {
        "layers": 4,
        "width": 256,
        "length": 64,
        "rows": 32,
        "chunks": 8,
        "steps": 4,
        "rounds": 5,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")

    contenders = {"one stage": one_stage(args, args.chunks), "one stage, whole batch": one_stage(args, 1)}
    contenders |= {schedule: ours(args, schedule) for schedule in ("gpipe", "1f1b", "async")}
    contenders["torch's 1f1b"] = torch_1f1b(args)
    batches = [tuple(torch.randn(2, args.rows, args.length, args.width)) for _ in range(args.steps)]
    for train in contenders.values():
        train(batches[:1])
    rounds = [{name: seconds(train, batches) for name, train in contenders.items()} for _ in range(args.rounds)]

    rates = {name: args.rows * args.steps / statistics.median(r[name] for r in rounds) for name in contenders}
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} stages, torch {torch.__version__}, {vars(args)}")
        for name, rate in rates.items():
            print(f"{name:<24}{rate:8.1f} rows/s {rate / rates['one stage']:6.2f}x")


if __name__ == "__main__":
    main()
