import copy
from itertools import accumulate, combinations, pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from shardwise.pipeline import balance
from shardwise.pipeline.balance import choose_balance, optimal_split, size_costs, time_costs
from tests.pipeline.models import Apply

CPU = torch.device("cpu")


def test_known_splits():
    assert optimal_split([1, 2, 3, 4, 5, 6], 2) == [4, 2]
    assert optimal_split([0, 0], 2) == [1, 1]
    assert optimal_split([9, 1, 1, 1, 1], 3) == [1, 2, 2]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.data())
def test_no_other_split_has_a_cheaper_costliest_stage(costs, data):
    places = set(range(1, len(costs)))
    forbidden = {place for place in places if data.draw(st.booleans())}
    stages = data.draw(st.integers(1, len(costs) - len(forbidden)))

    def costliest(cuts):
        return max(sum(costs[start:stop]) for start, stop in pairwise([0, *cuts, len(costs)]))

    *cuts, end = accumulate(optimal_split(costs, stages, forbidden))
    assert end == len(costs)
    assert len(set(cuts) & (places - forbidden)) == stages - 1
    assert costliest(cuts) == min(map(costliest, combinations(sorted(places - forbidden), stages - 1)))


def test_layers_that_share_a_weight_stay_together():
    layers = {str(index): nn.Linear(2, 2) for index in range(4)}
    layers["2"].weight = layers["0"].weight
    assert choose_balance([1, 1, 1, 1], layers, 2) == [3, 1]


def test_size_counts_training_state_and_with_a_sample_activations():
    layers = {"a": nn.Linear(2, 3, bias=False), "b": nn.Tanh(), "c": nn.Linear(3, 5, bias=False).requires_grad_(False)}
    assert size_costs(layers, None, CPU) == [4 * 24, 0, 60]
    assert size_costs(layers, torch.ones(10, 2), CPU) == [4 * 24 + 80, 120, 60]


def test_time_covers_forward_and_backward(monkeypatch):
    clock = [0]
    monkeypatch.setattr(balance.time, "perf_counter", lambda: clock[0])

    def taking(forward, backward):
        def run(x):
            clock[0] += forward
            (x := x.clone()).register_hook(lambda _: clock.__setitem__(0, clock[0] + backward))
            return x

        return Apply(run)

    layers = {"a": nn.Linear(2, 2), "b": taking(1, 2), "c": taking(10, 20)}
    assert time_costs(layers, torch.ones(1, 2), CPU) == [0, 3, 30]


def test_measuring_leaves_the_model_the_sample_and_the_random_state_alone():
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.Linear(2, 2), nn.ReLU(inplace=True), nn.BatchNorm1d(2), nn.Dropout()
    )
    sample = torch.randn(4, 2)
    before = copy.deepcopy([model.state_dict(), sample, torch.get_rng_state()])
    time_costs(dict(model.named_children()), sample, CPU)
    assert_close([model.state_dict(), sample, torch.get_rng_state()], before)
    assert all(parameter.grad is None for parameter in model.parameters())
