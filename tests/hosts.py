"""Real processes, and two hosts to start them on."""

import contextlib
import os
import shutil
import subprocess

import psutil
import pytest


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def started(*arguments, **more):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, arguments)), start_new_session=True, **output, **more) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill(family(process))


def ip(words, check=True):
    return subprocess.run(["ip", *words.split()], check=check, capture_output=True, text=True)


@pytest.fixture
def hosts():
    """Two network namespaces, 10.0.0.1 and 10.0.0.2, joined by a cable and to nothing else."""
    if not shutil.which("ip") or os.geteuid() != 0:
        pytest.skip("network namespaces need root and iproute2")
    names = [f"shardwise-{os.getpid()}-{number}" for number in (1, 2)]

    with contextlib.ExitStack() as stack:
        for name in names:
            if (made := ip(f"netns add {name}", check=False)).returncode:
                pytest.skip(f"cannot make a network namespace: {made.stderr.strip()}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for words in (f"address add 10.0.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield names
