"""Seeded property tests: random modules, routes and options against one process."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.contract.parity import Program, check
from tests.contract.programs import clip
from tests.models import WIDTH, inputs
from tests.ranks import run_ranks

STEPS, MOST_RANKS, DEPTH = 3, 4, 4


class Node(nn.Module):
    def __init__(self, hidden, frozen, nested):
        super().__init__()
        self.into, self.out = nn.Linear(WIDTH, hidden).requires_grad_(not frozen), nn.Linear(hidden, WIDTH)
        self.child = Node(hidden + 1, False, False) if nested else None

    def forward(self, x):
        y = self.out(self.into(x).tanh())
        return x + (y if self.child is None else self.child(y))


VISITS = {
    "call": lambda node, x: node(x),
    "bypass": lambda node, x: node.forward(x),
    "read": lambda node, x: x * node.out.bias.cos(),
    "recompute": lambda node, x: checkpoint(node, x, use_reentrant=False),
    "reenter": lambda node, x: checkpoint(node, x, use_reentrant=True),
    "no_grad": lambda node, x: x + torch.no_grad()(node)(x),
}

routes = st.lists(st.tuples(st.integers(0, DEPTH - 1), st.sampled_from(list(VISITS))), min_size=1, max_size=5)
micro_batches = st.lists(routes, max_size=2)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    world=st.integers(2, MOST_RANKS),
    nodes=st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans()), min_size=DEPTH, max_size=DEPTH),
    tied=st.booleans(),
    work=st.lists(micro_batches, min_size=STEPS * MOST_RANKS, max_size=STEPS * MOST_RANKS),
    options=st.fixed_dictionaries(
        {
            "units": st.sampled_from([Node, nn.Linear, 40, None]),
            "stage": st.sampled_from([3, 3, 2, 1, 0]),
            "prefetch": st.integers(0, 3),
            "transport": st.sampled_from(["network", "shared_memory"]),
        }
    ),
)
def test_random_program_matches_one_process(world, nodes, tied, work, options):
    class Graph(nn.Module):
        def __init__(self):
            super().__init__()
            self.nodes = nn.ModuleList(Node(*node) for node in nodes)
            if tied:
                self.nodes[3].out.bias = self.nodes[0].out.bias

        def forward(self, x, route):
            for index, visit in route:
                x = VISITS[visit](self.nodes[index], x)
            return x

    def passes(run):
        for route in work[run.step * MOST_RANKS + run.rank]:
            run.model(inputs().requires_grad_(), route).square().mean().backward()

    program = Program(Graph, work=passes, update=clip, options=options, steps=STEPS)
    run_ranks(lambda rank: check(program, rank), world)
