"""State that differs by rank, and groups of ranks that save by themselves."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise.checkpoint.errors import MismatchError
from tests.checkpoint.common import Net, assert_same, contents, data_files
from tests.ranks import run_ranks


class Cursor:
    def __init__(self, order=None):
        self.order = order

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


@pytest.mark.parametrize("wait", [True, False])
def test_each_rank_gets_its_own_copy_back_whichever_ranks_were_alike(tmp_path, wait):
    long, short, empty = torch.arange(5000), torch.arange(7), torch.arange(0)
    cases = [(long, long, long), (long, -long, -long), (short, long, long), (empty, long, long), (long, short, long)]

    def job(rank):
        state = {str(number): Cursor(case[rank]) for number, case in enumerate(cases)}
        shardwise.save(tmp_path, state, wait=wait)
        shardwise.load(tmp_path, live := {name: Cursor() for name in state})
        assert_same([cursor.order for cursor in live.values()], [case[rank] for case in cases])

    run_ranks(job, 3)


def test_an_objects_arrays_and_aliases_of_buffers_are_each_ranks_own(tmp_path):
    def job(rank):
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(rank + 1)
        own = [np.random.RandomState(rank).get_state(), model.running_mean, model.running_mean.detach()]
        shardwise.save(tmp_path, {"model": model, "cursor": Cursor(own)})
        shardwise.load(tmp_path, live := {"cursor": Cursor()})
        assert_same(live["cursor"].order, own)

    run_ranks(job, 2)
    shardwise.load(tmp_path, live := {"model": nn.BatchNorm1d(2)})
    assert live["model"].running_mean.tolist() == [1, 1]


class Counting(torch.optim.Adam):
    """It keeps a Python number for each parameter, too."""

    def step(self):
        super().step()
        for parameter, state in self.state.items():
            state["uses"] = state.get("uses", 0) + (parameter.grad is not None)


@pytest.mark.parametrize(("uses", "widths"), [((0, 3), (4, 4)), ((3, 0), (4, 4)), ((1, 2), (4, 5))])
def test_each_ranks_expert_gets_its_own_optimizer_state_back(tmp_path, uses, widths):
    def job(rank):
        def start(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, widths[rank]))
            shardwise.shard(model, ignore=model[1])
            return {"model": model, "optimizer": Counting(model.parameters())}

        def step(state, use):
            state["optimizer"].zero_grad()
            (state["model"] if use else state["model"][0])(torch.ones(4)).square().sum().backward()
            state["optimizer"].step()

        saved, live = start(0), start(1)
        for number in range(3):
            step(saved, number < uses[rank])
        step(live, use=True)
        shardwise.save(tmp_path, saved)
        shardwise.load(tmp_path, live)
        assert_same(*(shardwise.full_state_dict(state["optimizer"]) for state in (live, saved)))

    run_ranks(job, 2)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(MismatchError, match=r"optimizer/state/1\.weight \(it differed between the ranks"):
        shardwise.load(tmp_path, {"model": model, "optimizer": Counting(model.parameters())})


def expert(rank):
    """Rank 1's is wider, and has no state for its bias."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1 + rank))
    shardwise.shard(model, ignore=model[1])
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.5)}


def test_the_format_1_fixture_of_experts_opens():
    def job(rank):
        shardwise.load(Path(__file__).parent / "fixtures" / "format1-experts", state := expert(rank))
        layer = state["model"][1]
        return layer.weight.detach(), [state["optimizer"].state.get(parameter) for parameter in layer.parameters()]

    momenta = [{"momentum_buffer": torch.full(shape, value)} for shape, value in [((1, 2), 3.0), ((1,), 4.0)]]
    first = torch.full((1, 2), 1.0), momenta
    second = torch.full((2, 2), 2.0), [{"momentum_buffer": torch.full((2, 2), 5.0)}, None]
    assert_same(run_ranks(job, 2), [first, second])


def test_groups_that_save_to_one_path_leave_it_whole_and_are_told(tmp_path):
    def job(rank):
        model = shardwise.shard(Net(0), mesh=[dist.new_group([0]), dist.new_group([1])][rank])
        checkpoints = shardwise.Checkpoints(tmp_path / "run", keep=2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(8):
                dist.barrier()
                shardwise.save(tmp_path / "one", {"model": model})
                checkpoints.save(step, {"model": model})
                dist.barrier()
                for path in (tmp_path / "one", checkpoints.path(step)):
                    shardwise.load(path, {"model": model})
        for _ in range(2):
            shardwise.save(tmp_path / str(rank), {"model": model})
        return ["both save to" in str(warning.message) for warning in caught]

    first, second = run_ranks(job, 2)
    assert first + second == [True] * 16
    shardwise.load(tmp_path / "one", live := {"model": Net(1)})
    assert_same(contents(live), contents({"model": Net(0)}))
    assert len(data_files(tmp_path / "0")) == len(data_files(tmp_path / "1")) == 1


def test_a_save_after_the_process_group_has_gone_says_so(tmp_path):
    def job(rank):
        model = shardwise.shard(Net(0))
        dist.destroy_process_group()
        with pytest.raises(shardwise.ShardwiseError, match="before destroy_process_group"):
            shardwise.save(tmp_path, {"model": model})

    run_ranks(job, 2)
