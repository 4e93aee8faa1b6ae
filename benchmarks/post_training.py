"""Time sampling and Muon's step on a sharded model, each beside the plain model in the same run.

    torchrun --standalone --nproc-per-node 2 benchmarks/post_training.py [MODEL]

Every rank runs the plain model too, so that both have the same share of the machine. Rounds alternate between the two.
A figure is the slowest rank's median over the rounds after the first.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import shardwise


def compare(what, plain, sharded, rounds):
    seconds = {plain: [], sharded: []}
    for _ in range(rounds + 1):
        for action, times in seconds.items():
            dist.barrier()
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
    medians = torch.tensor([statistics.median(times[1:]) for times in seconds.values()])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{what}: plain {medians[0]:.2f} s, sharded {medians[1]:.2f} s, ratio {medians[1] / medians[0]:.2f}")


def sampling(load, tokens, rounds):
    models = [load(), shardwise.shard(load(), stage=3, memory="8GB", transport="network")]
    prompt, samples = torch.arange(100, 116)[None], [None, None]

    def sample(index):
        model = models[index].to(device := next(models[1].parameters()).device)
        with torch.no_grad():  # As after a step, every unit must be gathered anew.
            torch._foreach_mul_(list(model.parameters()), 1)
        samples[index] = model.generate(
            prompt.to(device), min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False
        )

    compare(f"sampling {tokens} tokens", lambda: sample(0), lambda: sample(1), rounds)
    assert torch.equal(*samples)


def muon(load, blocks, rounds):
    sharded = shardwise.shard(load(), transport="network")
    device, steps = next(sharded.parameters()).device, []
    for model in (load().to(device), sharded):
        batch = torch.arange(100, 164, device=device)[None]
        model(input_ids=batch, labels=batch).loss.backward()
        matrices = [p for p in model.model.layers[:blocks].parameters() if p.ndim == 2]
        steps.append(torch.optim.Muon(matrices, lr=1e-4).step)
    assert matrices[0].grad is not None  # Reading one delivers them, ahead of the barriers below.

    def synchronised(step):
        return lambda: (step(), matrices[0].new_zeros(()).item())

    compare(f"Muon's step on {len(matrices)} matrices", *map(synchronised, steps), rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--blocks", type=int, help="give Muon only so many: it works in bf16, which is slow on many CPUs"
    )
    options = parser.parse_args()

    def load():
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    sampling(load, options.tokens, options.rounds)
    muon(load, options.blocks, options.rounds)
