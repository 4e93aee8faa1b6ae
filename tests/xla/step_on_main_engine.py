"""Resume a checkpoint on two sharded ranks, train on the second batch, and save. It runs in the main environment."""

import sys
from functools import partial

import shardwise
from tests.ranks import run_ranks
from tests.xla.models import Transformer, adamw, batches, train


def job(source, destination, rank):
    model = shardwise.shard(Transformer())
    state = {"model": model, "optimizer": adamw(model)}
    shardwise.load(source, state)
    train(*state.values(), [batches()[1][rank::2]])
    shardwise.save(destination, state)


if __name__ == "__main__":
    run_ranks(partial(job, *sys.argv[1:]), 2)
