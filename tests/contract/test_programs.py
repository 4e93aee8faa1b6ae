import pytest

from shardwise.comm import channel
from tests.contract.parity import check, check_all
from tests.contract.programs import PROGRAMS
from tests.ranks import run_ranks


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_one_process(name):
    run_ranks(lambda rank: check(PROGRAMS[name], rank, transport="network"), 2)


@pytest.mark.parametrize(
    ("world", "stage", "transport"),
    [
        (3, 3, "network"),
        (3, 3, "shared_memory"),
        (2, 2, "network"),
        (2, 1, "shared_memory"),
        (2, 0, "auto"),
        (1, 3, "auto"),
    ],
)
def test_all_programs_match_one_process(world, stage, transport):
    run_ranks(lambda rank: check_all(PROGRAMS, rank, stage=stage, transport=transport), world, seconds=280)


def test_all_programs_match_through_native_collectives():
    def job(rank):
        channel.PairwiseChannel = channel.Channel
        check_all(PROGRAMS, rank, transport="network")

    run_ranks(job, 2, seconds=280)
