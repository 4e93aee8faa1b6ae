"""The user's collectives that hold up a stream and let the host go on. The simulated device's do not."""

import torch
import torch.distributed as dist

import shardwise
from shardwise.comm.control import activity
from tests.contract.parity import Program, check
from tests.models import mean_square
from tests.ranks import run_ranks


def test_no_tape_runs_behind_a_collective_that_only_some_ranks_have_queued():
    """NCCL lets the host go on. Rank 1 then waits to step, but its stream cannot serve rank 0's second micro-batch."""

    def work(run):
        for _ in range(2 - run.rank):
            mean_square(run.model).backward()
        if run.sharded:
            run.queued = dist.all_reduce(torch.ones(1), async_op=True)

    def reduced_on_tapes(run):
        return run.sharded and shardwise.report(run.model).reduced_bytes

    def job(rank):
        activity.HOST_BACKENDS.clear()
        found = []
        for program in Program(), Program(work=work, slow_paths={"mailbox"}):
            program.finally_ = lambda run: found.append(reduced_on_tapes(run))
            check(program, rank, transport="network")
        one_micro_batch, uneven = filter(None, found)
        assert uneven == one_micro_batch

    run_ranks(job, 2)
