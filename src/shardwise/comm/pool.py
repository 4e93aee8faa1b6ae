"""Buffers that are used again and again.

On the CPU the first touch of fresh memory costs several times a copy, and on an accelerator a buffer must not be freed
while another stream uses it. A buffer is leased for as long as any tensor views it, so autograd or the user may keep
one: the pool then simply allocates another.
"""

import threading
from collections.abc import Callable

import torch

from shardwise import _torch

LOOSEST_FIT = 2  # A small request must not take the large buffer that its own unit will want next.


class Pool:
    def __init__(self, allocate: Callable[[int], torch.Tensor]) -> None:
        """`allocate(n)` returns n new bytes."""
        self.nbytes = 0
        self._allocate = allocate
        self._buffers: list[tuple[torch.Tensor, int]] = []  # smallest first, each with its count of holders when free
        self._lock = threading.Lock()

    @classmethod
    def on(cls, device: torch.device, pinned: bool = False) -> "Pool":
        return cls(lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned))

    def lease(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised 1-D tensor that begins at the start of its storage."""
        nbytes = numel * dtype.itemsize
        # What is made under inference_mode could not be written outside it.
        with self._lock, torch.inference_mode(False):
            return self._free_buffer(nbytes)[:nbytes].view(dtype)

    def _free_buffer(self, nbytes: int) -> torch.Tensor:
        for buffer, holders_when_free in self._buffers:
            if nbytes <= buffer.numel() <= LOOSEST_FIT * nbytes and _torch.storage_holders(buffer) == holders_when_free:
                return buffer
        buffer = self._allocate(nbytes)
        buffer.untyped_storage()  # The first such call adds a holder for good, so it must come before the count.
        self._buffers.append((buffer, _torch.storage_holders(buffer)))
        self._buffers.sort(key=lambda entry: entry[0].numel())
        self.nbytes += nbytes
        return buffer
