"""A folder of a mounted file system."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.storage.folder import Chunks, Folder, partial_name

_MOST_OPEN_FILES = 128


class LocalFolder(Folder):
    local = True

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._path = Path(location)
        # Files stay open, so that a reader outlives another process's pruning them.
        self._open: dict[str, int] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._open)

    def size(self, name: str) -> int:
        with self._reading(name):
            return (self._path / name).stat().st_size

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return (self._path / name).read_bytes()

    def read_into(self, name: str, offset: int, buffer: memoryview) -> int:
        done = 0
        with self._reading(name), self._descriptor(name) as descriptor:
            while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
                done += count
        return done

    def stream(self, name: str, size: int, chunks: Chunks) -> None:
        partial = self._path / partial_name()
        try:
            _make_folder(self._path)
            with open(partial, "xb") as file:
                for chunk in chunks():
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self._path / name)
            _sync_folder(self._path)
        except OSError as error:
            raise CheckpointError(f"could not write {self.url(name)}: {error.strerror or error}") from error
        finally:
            with suppress(OSError):
                partial.unlink()

    def names(self) -> list[str]:
        try:
            with self._reading(""):
                return sorted(os.listdir(self._path))
        except FileNotFoundError:
            return []

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                (self._path / name).unlink(missing_ok=True)
            except OSError as error:
                raise CheckpointError(f"could not delete {self.url(name)}: {error.strerror}") from error

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self._path.rmdir()

    def is_link(self) -> bool:
        return self._path.is_symlink()

    def close(self) -> None:
        _close_all(self._open)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(self.url(name)) from None
        except OSError as error:
            raise CheckpointError(f"could not read {self.url(name)}: {error.strerror or error}") from error

    @contextmanager
    def _descriptor(self, name: str) -> Iterator[int]:
        with self._lock:
            descriptor = self._open[name] if name in self._open else os.open(self._path / name, os.O_RDONLY)
            kept = name in self._open or len(self._open) < _MOST_OPEN_FILES
            if kept:
                self._open[name] = descriptor
        try:
            yield descriptor
        finally:
            if not kept:
                os.close(descriptor)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    """Make the folder's names survive a power cut, on file systems that can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
