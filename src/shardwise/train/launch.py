"""Start the ranks through torchrun's launcher, or be one of them."""

import logging
import os
import signal
import sys
import tempfile
import uuid

from shardwise.errors import ShardwiseError, UsageError
from shardwise.train.data.files import Notes, find_files
from shardwise.train.options import Options

_SECONDS_TO_SAVE = 1800  # After a signal. torchrun's own 30 would cut a large model's last checkpoint short.


def launch(options: Options) -> int:
    """Run the job to its end, and return the exit status."""
    find_files([*(options.data or ()), *(options.eval_data or ())], Notes())  # A typo shows before the slow imports.
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if options.nproc not in (None, here):
            raise UsageError(f"--nproc is {options.nproc}, but torchrun started {here} on this host; leave --nproc out")
    elif (ranks := _rank_count(options)) > 1:
        return _start_ranks(options, ranks)

    from shardwise.train.job import run

    return run(options)


def _rank_count(options: Options) -> int:
    import torch

    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    if options.nproc and 0 < gpus < options.nproc:
        raise UsageError(f"--nproc is {options.nproc}, and each rank needs a GPU, of which this host has {gpus}")
    return options.nproc or gpus or 2


def _start_ranks(options: Options, ranks: int) -> int:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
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
            elastic_launch(config, sys.executable)("-P", "-m", "shardwise", "train", *options.as_flags())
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
