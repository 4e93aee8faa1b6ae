import random

import pytest

from shardwise.comm.control.tree import Rounds
from tests.comm.network import Network


@pytest.mark.parametrize("size", [1, 2, 6, 23])
def test_every_rank_sees_the_same_rounds_however_they_withdraw(size):
    chance, network = random.Random(size), Network(size)
    rounds = [Rounds(control, lambda a, b: a + b) for control in network.channels]
    posted, withdrawing, seen = {}, set(), [[] for _ in range(size)]
    withdrawals = 0
    for tick in range(400_000):
        rank = chance.randrange(size)
        if rank in posted and not rounds[rank].pending:
            value = posted.pop(rank)
            withdrawing.discard(rank)
            if (decision := rounds[rank].decision) is None:
                withdrawals += 1
            else:
                assert value[0] in decision and len(decision) == size  # Never a value that was taken back.
                seen[rank].append(decision)
        elif rank not in posted and len(seen[rank]) < 30:
            posted[rank] = [[rank, tick]]
            rounds[rank].post(posted[rank])
        elif rank in posted and rank not in withdrawing and chance.random() < 0.3 / size:
            withdrawing.add(rank)
            rounds[rank].withdraw()
        network.deliver_one(chance)
        if all(len(decisions) == 30 for decisions in seen):
            break
    assert all(decisions == seen[0] and len(decisions) == 30 for decisions in seen)
    assert withdrawals or size == 1
