"""What a checkpoint needs from a store."""

import random
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from shardwise.checkpoint.errors import CheckpointError
from shardwise.errors import ShardwiseError

T = TypeVar("T")
Chunks = Callable[[], Iterable[bytes | memoryview]]

PARTIAL_NAME = re.compile(r"\.shardwise-[0-9a-f]{16}\.partial")
BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0)


class Folder(ABC):
    """Reading a file that is not there raises FileNotFoundError. Every other failure is a CheckpointError."""

    local = False

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return self.location

    def url(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    def child(self, name: str) -> Self:
        return type(self)(self.url(name))

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def read_into(self, name: str, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset` on, and return how many bytes there were. Any thread may call it."""

    @abstractmethod
    def stream(self, name: str, size: int, chunks: Chunks) -> None:
        """Write a file that appears whole and durable, or not at all. A retry calls `chunks` again."""

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders in this folder: none if it does not exist."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete those of these files that exist."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """For stores in which an empty folder exists."""

    def is_link(self) -> bool:
        return False

    def close(self) -> None:  # noqa: B027
        """Let go of what `read_into` holds."""

    def subfolders(self, pattern: re.Pattern[str]) -> dict[str, list[str]]:
        """The names in each subfolder that matches."""
        return {name: self.child(name).names() for name in self.names() if pattern.fullmatch(name)}

    def exists(self, name: str) -> bool:
        try:
            self.size(name)
        except FileNotFoundError:
            return False
        return True

    def write(self, name: str, data: bytes) -> None:
        self.stream(name, len(data), lambda: [data])

    def upload(self, name: str, source: str | Path) -> None:
        def chunks() -> Iterator[bytes]:
            with open(source, "rb") as file:
                yield from iter(lambda: file.read(8 * 2**20), b"")

        self.stream(name, Path(source).stat().st_size, chunks)


def partial_name() -> str:
    return f".shardwise-{secrets.token_hex(8)}.partial"


def with_retries(verb: str, url: str, action: Callable[[], T]) -> T:
    """Run a request, and run it again after a failure that may pass."""
    delays = iter(BACKOFF_SECONDS)
    while True:
        try:
            return action()
        except ShardwiseError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and verb != "write":
                raise
            delay = None if _is_lasting(error) else next(delays, None)
            if delay is None:
                raise CheckpointError(f"could not {verb} {url}: {type(error).__name__}: {error}") from error
            time.sleep(delay * random.SystemRandom().uniform(0.5, 1))  # Not the training's random numbers.


def _is_lasting(error: Exception) -> bool:
    lasting = isinstance(error, FileNotFoundError | PermissionError | ValueError | NotImplementedError)
    return lasting or type(error).__name__ in ("NoCredentialsError", "ProfileNotFound", "ParamValidationError")
