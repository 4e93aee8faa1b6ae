"""Where the tests of this folder run. Each test is written once, so the `gpu` ones are the simulated ones."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from tests import simulated
from tests.cards import CARDS
from tests.ranks import rank_outcomes, run_ranks


@dataclass(frozen=True)
class Setup:
    kind: str
    world: int
    shared: bool = False  # The ranks share a card, which NCCL refuses, so the script starts Gloo.
    as_hosts: bool = False  # Or each claims a host of its own, and NCCL connects them through sockets.

    def device(self, rank):
        return torch.device(self.kind, 0 if self.shared else rank)

    def run(self, job, *, world=None, may_use=(), seconds=300):
        """Run `job(rank)` as torchrun would: with no device chosen and no process group.

        The simulator must find no race, and a rank may use only its own device and those in `may_use`.
        """

        def checked(rank):
            result = job(rank)
            allowed = {str(self.device(index)) for index in (rank, *may_use)}
            strays = [use for use in simulated.found("device") if use.text not in allowed]
            assert not (faults := simulated.found("race") + strays), "\n".join(map(str, faults))
            return result

        return run_ranks(self._on_device(checked, world), world or self.world, seconds=seconds, backend=None)

    def outcomes(self, job):
        return rank_outcomes(self._on_device(job, None), self.world, backend=None)

    def _on_device(self, job, world):
        if self.kind == "sim":
            simulated.build()
        elif not self.shared and (world or self.world) > len(CARDS):
            pytest.skip(f"it needs {world or self.world} cards")

        def on_device(rank):
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            if self.kind == "sim":
                simulated.install()
            else:
                os.environ["CUDA_VISIBLE_DEVICES"] = CARDS[0] if self.shared else ",".join(CARDS)
            if self.as_hosts:
                os.environ.update(NCCL_HOSTID=f"host{rank}", GROUP_RANK=str(rank), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
            elif self.shared:
                dist.init_process_group("gloo")
            return job(rank)

        return on_device


@contextmanager
def host_waits():
    """Yields a list that, after the block, holds each wait of the host for a simulated device."""
    waits, before = [], len(simulated.found("wait"))
    yield waits
    waits += map(str, simulated.found("wait")[before:])


SIMULATED = Setup("sim", 2)
needs_compiler = pytest.mark.skipif(simulated.COMPILER is None, reason=simulated.NO_COMPILER)
_on_cuda = [pytest.mark.gpu, pytest.mark.skipif(not CARDS, reason="no CUDA device")]

SETUPS = [
    pytest.param(SIMULATED, id="simulated", marks=needs_compiler),
    pytest.param(Setup("cuda", 1), id="one-card", marks=_on_cuda),
    pytest.param(Setup("cuda", 2, shared=True), id="shared-card", marks=_on_cuda),
    pytest.param(Setup("cuda", 2, shared=True, as_hosts=True), id="shared-nccl", marks=_on_cuda),
    pytest.param(Setup("cuda", 2), id="two-cards", marks=_on_cuda),
]
