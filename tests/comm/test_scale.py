import torch

import shardwise
from tests.models import Layer, mean_square, tower
from tests.ranks import run_ranks


def test_a_steady_step_takes_three_rounds_and_a_bounded_number_of_messages():
    def job(rank):
        model = shardwise.shard(tower(depth=6), units=Layer, transport="network")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        wire, kinds = model.first.weight._shard.home.team.wire, []
        send = wire.send
        wire.send = lambda peer, kind, *args, **fields: kinds.append(kind) or send(peer, kind, *args, **fields)
        for _ in range(3):
            kinds.clear()
            mean_square(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        return kinds.count("post"), kinds.count("decision"), set(kinds) - {"ask", "status"}

    results = run_ranks(job, 6)
    assert [(posts, decisions) for posts, decisions, _ in results] == [(0, 12), (3, 3), *[(3, 0)] * 4]
    assert all(kinds <= {"post", "decision"} for _, _, kinds in results)
