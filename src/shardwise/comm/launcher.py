"""Who started this process. What srun and mpirun say is put into torchrun's variables, which other libraries read."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from shardwise.errors import UsageError

_PORTS = range(20000, 30000)  # Below those that Linux hands out by itself.


class _Task(NamedTuple):
    launcher: str
    rank: int
    world: int
    local_rank: int
    local_world: int
    job: str  # equal for the tasks of one launch
    first_host: str | None = None


def is_launched() -> bool:
    """Whether this process is a rank of a launcher's. From then on RANK, WORLD_SIZE and their kin are set."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return True
    # mpirun goes first: inside an allocation, Slurm's variables describe its daemons.
    task = _open_mpi(os.environ) or _hydra(os.environ) or _slurm(os.environ)
    if task is None or task.world < 2:
        return False
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if task.local_world == task.world else task.first_host)
    if host is None:
        raise UsageError(f"{task.launcher} does not say where rank 0 is. Set MASTER_ADDR to its host, for every rank")
    os.environ.update(RANK=str(task.rank), WORLD_SIZE=str(task.world), MASTER_ADDR=host)
    os.environ.update(LOCAL_RANK=str(task.local_rank), LOCAL_WORLD_SIZE=str(task.local_world))
    os.environ.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(task.job.encode()) % len(_PORTS)]))
    return True


def rank_and_world() -> tuple[int, int]:
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched() else (0, 1)


def local_rank() -> int:
    is_launched()
    return int(os.environ.get("LOCAL_RANK", 0))


def _open_mpi(variables: Mapping[str, str]) -> _Task | None:
    if "OMPI_COMM_WORLD_RANK" not in variables:
        return None
    numbers = (int(variables[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    rank, world, local, neighbours = numbers
    # mpirun's own address, as in "123.0;tcp://10.0.0.1,10.1.0.1:4567". Rank 0 is usually on its host.
    address = variables.get("OMPI_MCA_orte_hnp_uri", "")
    hosts = [host for host in re.findall(r"(?:tcp://|,)(\d+(?:\.\d+){3})", address) if not host.startswith("127.")]
    own = {each.address for found in psutil.net_if_addrs().values() for each in found if each.family == socket.AF_INET}
    first = hosts[0] if hosts and (rank > 0 or hosts[0] in own) else None
    return _Task("mpirun", rank, world, local, neighbours, address + variables.get("PMIX_NAMESPACE", ""), first)


def _hydra(variables: Mapping[str, str]) -> _Task | None:
    """The mpirun of MPICH and Intel MPI."""
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if not all(name in variables for name in names):
        return None
    rank, world, local, neighbours = (int(variables[name]) for name in names)
    return _Task("mpirun", rank, world, local, neighbours, variables.get("SLURM_JOB_ID", ""))


def _slurm(variables: Mapping[str, str]) -> _Task | None:
    """A batch script and an interactive shell have the job's variables too, but are not among a step's tasks."""
    if "SLURM_STEP_NUM_TASKS" not in variables or "SLURM_PTY_PORT" in variables:
        return None
    rank, world, local = (int(variables[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])  # as in "8(x3),4"
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", variables["SLURM_STEP_NODELIST"])  # as in "gpu[07-09,12],big1"
    job = f"{variables['SLURM_JOB_ID']}.{variables.get('SLURM_STEP_ID')}"
    return _Task("srun", rank, world, local, by_node[int(variables["SLURM_NODEID"])], job, hosts.partition(",")[0])
