"""The strict backend catches what it is there to catch. The contract runs on it in tests/contract."""

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise.comm.device import Ticket
from shardwise.comm.wire import private_gloo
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
