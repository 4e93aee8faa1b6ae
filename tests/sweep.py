"""Cases that `make test-slow` leaves to `make test-sweep` and `make test-parallel`."""

import os

FULL_SWEEP = bool(os.environ.get("FULL_SWEEP"))


def in_sweep(*cases):
    return cases if FULL_SWEEP else ()
