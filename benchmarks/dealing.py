"""How evenly `Loader` loads the ranks: the busiest rank's tokens over the mean, with log-normal lengths.

python benchmarks/dealing.py
"""

import os

import torch

import shardwise

BATCH, BATCHES, RANKS = 64, 1000, 4


def imbalance(lengths: list[int], by_cost: bool) -> torch.Tensor:
    loads = []
    for rank in range(RANKS):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
        loads.append(list(shardwise.Loader(lengths, BATCH, collate=sum, device="cpu", cost=float if by_cost else None)))
    table = torch.tensor(loads, dtype=torch.float64)
    return table.amax(0) / table.mean(0)


if __name__ == "__main__":
    torch.manual_seed(0)
    for sigma in (0.5, 1.0, 1.5):
        lengths = torch.empty(BATCH * BATCHES).log_normal_(6, sigma).ceil().long().tolist()
        batches = torch.tensor(lengths).view(BATCHES, BATCH)
        hopeless = (batches.amax(1) > 1.03 * batches.sum(1) / RANKS).double().mean()
        print(f"sigma {sigma}: in {hopeless:.1%} of batches one sample alone is above 1.03")
        for by_cost in (False, True):
            ratios = imbalance(lengths, by_cost)
            print(
                f"sigma {sigma}, {'by cost' if by_cost else 'by count'}: mean {ratios.mean():.3f}, "
                f"worst {ratios.max():.3f}, {(ratios > 1.03).double().mean():.1%} of batches above 1.03"
            )
