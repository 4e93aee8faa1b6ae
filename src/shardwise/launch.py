"""Start a command's ranks through torchrun's launcher, unless this process is already one of them."""

import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Sequence

from shardwise.errors import ShardwiseError, UsageError


def is_rank(nproc: int | None) -> bool:
    """Whether torchrun started this process. `nproc` is what the user asked for besides."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return False
    if nproc not in (None, here := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        raise UsageError(f"--nproc is {nproc}, but torchrun started {here} on this host; leave --nproc out")
    return True


def device_count() -> int:
    import torch

    from shardwise.comm.device import accelerator

    return 0 if accelerator() is None else torch.accelerator.device_count()


def start_ranks(ranks: int, arguments: Sequence[str]) -> int:
    """Run `shardwise ARGUMENTS` on each of `ranks` new processes, and return the exit status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
            logging.getLogger(name).setLevel(logging.CRITICAL)  # The ranks say what went wrong themselves.
    with tempfile.TemporaryDirectory(prefix="shardwise-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            max_restarts=0,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            logs_specs=DefaultLogsSpecs(log_dir=logs),
        )
        try:
            # -P keeps a `datasets.py` or `shardwise/` in the user's folder from being imported in place of ours.
            elastic_launch(config, sys.executable)("-P", "-m", "shardwise", *arguments)
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as error:
            return _failure_status({rank: failure.exitcode for rank, failure in error.failures.items()})
    return 0


def _failure_status(codes: dict[int, int]) -> int:
    """A rank that was killed could not say so. SIGTERM is how the launcher itself ends the ranks that remain."""
    for rank, code in codes.items():
        if code < 0 and code != -signal.SIGTERM:
            hint = ", which usually means that the host ran out of memory" if code == -signal.SIGKILL else ""
            raise ShardwiseError(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")
    return min((code for code in codes.values() if code > 0), default=128 + signal.SIGTERM)
