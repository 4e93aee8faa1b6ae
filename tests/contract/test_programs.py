import pytest

from tests.contract.parity import check, check_all
from tests.contract.programs import PROGRAMS
from tests.ranks import run_ranks
from tests.strict import use_strict_backend


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_one_process(name):
    run_ranks(lambda rank: check(PROGRAMS[name], rank, transport="network"), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "stage", "transport"),
    [
        (3, 3, "strict"),
        (2, 2, "strict"),
        (3, 3, "shared_memory"),
        (2, 2, "network"),
        (2, 1, "shared_memory"),
        (2, 0, "auto"),
        (1, 3, "auto"),
    ],
)
def test_all_programs_match_one_process(world, stage, transport):
    def job(rank):
        if transport == "strict":
            use_strict_backend()
        check_all(PROGRAMS, rank, stage=stage, transport=transport.replace("strict", "network"))

    run_ranks(job, world, seconds=540)
