"""What the first run of a script leaves for the next: the tensors that it saw, and where `shard` put each model."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import xxhash

from shardwise.comm.device import as_bytes


class Record:
    """A tensor's file is named by its content. So a host's ranks share it, and a frozen weight is stored once."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._index = folder, folder / f"index-{rank}.jsonl"
        lines = self._index.read_text().splitlines() if self._index.exists() else []
        self.entries: dict[str, Any] = dict(map(json.loads, lines))

    def add(self, key: str, value: Any) -> None:
        with self._index.open("a") as index:
            index.write(json.dumps([key, value]) + "\n")

    def store(self, tensor: torch.Tensor) -> str:
        data = as_bytes(tensor.contiguous()).numpy()
        name = xxhash.xxh3_128_hexdigest(data.data)
        if not (path := self._folder / name).exists():
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(data.data)
            partial.rename(path)
        return json.dumps([name, str(tensor.dtype).removeprefix("torch."), tensor.shape])

    def load(self, stored: str) -> torch.Tensor:
        name, dtype, shape = json.loads(stored)
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        with (self._folder / name).open("rb") as file:
            file.readinto(as_bytes(tensor).numpy().data)
        return tensor
