"""What only shows on accelerators, and that the strict backend catches it. The contract runs in tests/contract."""

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise.comm import activity
from shardwise.comm.device import Ticket
from shardwise.comm.wire import private_gloo
from tests.contract.parity import Program, check
from tests.models import Layer, mean_square, tower
from tests.ranks import run_ranks
from tests.strict import StrictGroup, use_strict_backend


def test_outputs_are_nan_until_waited_for_and_ranks_must_agree():
    def job(rank):
        group = StrictGroup(private_gloo(dist.distributed_c10d._get_default_store(), rank, 2))
        mine, whole = torch.zeros(2), torch.ones(4)
        work = group._reduce_scatter_base(mine, whole)
        assert mine.isnan().all()
        work.wait()
        assert mine.tolist() == [2, 2]

        with pytest.raises(AssertionError, match="same order"):
            (group.allreduce([whole]) if rank else group._reduce_scatter_base(mine, whole)).wait()
        with pytest.raises(AssertionError, match="same order"):
            group.allreduce([torch.ones(1 + rank)]).wait()
        with pytest.raises(AssertionError, match="sizes must be equal"):
            group._allgather_base(torch.ones(5), mine)
        work = group._reduce_scatter_base(mine, whole.fill_(1))
        whole.zero_()
        with pytest.raises(AssertionError, match="changed before it was done"):
            work.wait()

    run_ranks(job, 2)


def test_an_engine_that_did_not_wait_for_a_gather_would_compute_nan():
    def job(rank):
        use_strict_backend()
        model = shardwise.shard(tower(), units=Layer, transport="network")
        with torch.no_grad():
            waited = mean_square(model)
            Ticket.order_before_current_stream = lambda ticket: None
            return waited.isnan().item(), mean_square(model).isnan().item()

    assert run_ranks(job, 2) == [(False, True)] * 2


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
