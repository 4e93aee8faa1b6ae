"""Time checkpoints beside torch.distributed.checkpoint (DCP), in one run, on the same weights and AdamW state.

    torchrun --standalone --nproc-per-node 2 benchmarks/checkpoint.py [--folder DIR]

DCP gets the model sharded by FSDP2. Both sync their files to the disk. Loads read from the page cache, into a model and
an optimizer that have been trained. A figure is the slowest rank's median over the rounds after the first.
"""

import argparse
import gc
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwise


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)


def trained(shard, width, depth):
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(depth))
    model = nn.Sequential(*layers)
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(1, 4, width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def as_dcp(state):
    return dict(zip(state, get_state_dict(*state.values()), strict=True))


def dcp_load(path, state):
    dcp.load(loaded := as_dcp(state), checkpoint_id=path)
    set_state_dict(*state.values(), model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])


def seconds(action, path):
    gc.collect()  # Or one library would pay for the other's garbage.
    dist.barrier()
    start = time.perf_counter()
    future = action(path)
    took = torch.tensor(time.perf_counter() - start)
    if hasattr(future, "result"):
        future.result()
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    first = dist.get_rank() == 0
    folders = [tempfile.mkdtemp(dir=options.folder) if first else None]
    dist.broadcast_object_list(folders)
    ours, theirs = (trained(shard, options.width, options.depth) for shard in (shardwise.shard, with_fsdp2))
    actions = {
        ("save", "Shardwise"): lambda path: shardwise.save(path / "a", ours),
        ("save", "DCP"): lambda path: dcp.save(as_dcp(theirs), checkpoint_id=path / "a"),
        ("load", "Shardwise"): lambda path: shardwise.load(path / "a", ours),
        ("load", "DCP"): lambda path: dcp_load(path / "a", theirs),
        ("background save's pause", "Shardwise"): lambda path: shardwise.save(path / "b", ours, wait=False),
        ("background save's pause", "DCP"): lambda path: dcp.async_save(as_dcp(theirs), checkpoint_id=path / "b"),
    }
    times = defaultdict(list)
    for number in range(1 + options.rounds):
        for task, library in sorted(actions, key=lambda key: (key[0] != "save", (key[1] == "DCP") == number % 2)):
            times[task, library].append(seconds(actions[task, library], Path(folders[0], str(number), library)))
        if first:
            shutil.rmtree(Path(folders[0], str(number)))
    if first:
        Path(folders[0]).rmdir()
        size = 3 * sum(p.numel() * p.element_size() for p in ours["model"].parameters())
        print(f"{size / 2**20:.0f} MiB on {dist.get_world_size()} ranks, torch {torch.__version__}\n")
        print("| | Shardwise | DCP | ratio | Shardwise, each round | DCP, each round |\n" + "|---" * 6 + "|")
        for task in dict.fromkeys(task for task, _ in actions):
            one, other = (statistics.median(times[task, library][1:]) for library in ("Shardwise", "DCP"))
            each = " | ".join(" ".join(f"{t:.2f}" for t in times[task, library]) for library in ("Shardwise", "DCP"))
            print(f"| {task} | {one:.2f} s | {other:.2f} s | {one / other:.2f} | {each} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
