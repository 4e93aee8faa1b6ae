"""Two hosts that run one job, and what can be seen of it from outside."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

import shardwise
from tests.hosts import family, kill

TIMEOUT = 5
NAMED = re.compile(r"^error: .*|failed \(exitcode: -9\).*", re.MULTILINE)


class Cluster:
    def __init__(self, hosts, folder, flags):
        self.hosts, self.folder, self.output = hosts, folder, folder / "disk/run"
        self.flags = [*flags, "--output", str(self.output), "--timeout", str(TIMEOUT)]
        self.agents, self.launches = [], 0

    def start(self, *more):
        """As a scheduler does, at first and whenever torchrun itself has given up."""
        self.stop()
        self.launches += 1
        script = Path(shardwise.__file__).with_name("__main__.py")
        for number, host in enumerate(self.hosts, 1):
            torchrun = (
                f"--nnodes 2 --nproc-per-node 1 --max-restarts 1000 --local-addr 10.0.0.{number} --rdzv-id chaos "
                f"--rdzv-backend c10d --rdzv-endpoint 10.0.0.1:{29400 + self.launches} "
                f"--rdzv-conf is_host={int(number == 1)} --start-method forkserver --run-path {script}"
            )
            words = ["ip", "netns", "exec", host, sys.executable, "-m", "tests.chaos.host", *torchrun.split()]
            with open(self.folder / f"{number}.log", "a") as log:
                environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "1000"}
                self.agents.append(
                    subprocess.Popen([*words, "train", *self.flags, *more], stdout=log, stderr=log, env=environment)
                )

    def stop(self):
        for agent in self.agents:
            if agent.poll() is None:
                kill(family(agent))
            agent.wait()
        self.agents = []

    def ranks(self):
        """A rank is a child of its agent's fork server."""
        found = []
        for agent in self.agents:
            with contextlib.suppress(psutil.NoSuchProcess):
                below = [rank for server in psutil.Process(agent.pid).children() for rank in server.children()]
                found += [rank for rank in below if rank.status() != psutil.STATUS_ZOMBIE][:1]
        return found

    def logs(self):
        return [(self.folder / f"{number}.log").read_text(errors="replace") for number in (1, 2)]

    def named_since(self, logs):
        found = (NAMED.search(now, len(before)) for before, now in zip(logs, self.logs(), strict=True))
        return next((match[0] for match in found if match), None)

    def written(self, name):
        with contextlib.suppress(FileNotFoundError):
            return (self.output / name).stat().st_mtime_ns
        return 0

    def is_saving(self):
        with contextlib.suppress(FileNotFoundError, ValueError):
            return not (max((self.output / "checkpoints").iterdir()) / "shardwise-manifest.json").exists()
        return False

    def wait(self, condition, seconds, what, requeue=True):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"no {what} in {seconds} s\n" + "\n---\n".join(
                log[-3000:] for log in self.logs()
            )
            if requeue and any(agent.poll() is not None for agent in self.agents):
                self.start("--steps", "1000000")
            time.sleep(0.003)
        return result
