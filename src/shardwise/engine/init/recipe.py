"""The operations that would have filled a tensor, and their replay.

A `Memory` stands for a storage, and lists every step that wrote it. A `Recipe` is one view of it at one moment, so
views need no steps of their own. Each random step has its own seed, so any tensor can be replayed without the others.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwise import _torch
from shardwise._torch import tree_leaves, tree_map_only

UNINITIALISED = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}


class Step(NamedTuple):
    """One call, with recipes in place of deferred tensors."""

    operator: _torch.Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    default_dtype: torch.dtype
    seed: int | None
    written: tuple["Memory", ...] = ()
    output: int | None = None  # which of its results is the memory, if it makes the memory
    overwrites: bool = False  # what the memory held before does not matter


@dataclass(eq=False)
class Memory:
    nbytes: int
    device: torch.device
    steps: list[Step] = field(default_factory=list)


@dataclass(frozen=True)
class Recipe:
    memory: Memory
    version: int  # the number of steps so far
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def is_uninitialised(self) -> bool:
        steps = self.memory.steps[: self.version]
        return self.shape.numel() > 0 and all(name_of(step.operator) in UNINITIALISED for step in steps)

    def view_of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(
            storage, self.offset, self.shape, self.stride
        )


def name_of(operator: _torch.Operator) -> str:
    return str(operator.overloadpacket.__name__)


class Replay:
    """Makes plain tensors. Those made by one replay share memory as the originals would have."""

    def __init__(self, *, mark_gaps: bool = False) -> None:
        """Elements that nothing wrote are zero, or NaN with `mark_gaps`."""
        self._mark_gaps = mark_gaps
        self._made: dict[tuple[Memory, int], torch.UntypedStorage] = {}

    def __call__(self, recipe: Recipe) -> torch.Tensor:
        with _torch.no_dispatch_modes(), torch.no_grad(), torch.autocast(recipe.memory.device.type, enabled=False):
            return recipe.view_of(self._storage(recipe.memory, recipe.version))

    def _storage(self, memory: Memory, version: int) -> torch.UntypedStorage:
        if (memory, version) in self._made:
            return self._made[memory, version]
        first = next((index for index in reversed(range(version)) if memory.steps[index].overwrites), 0)
        storage = torch.UntypedStorage(memory.nbytes, device=memory.device)
        for index, step in enumerate(memory.steps[first:version], first):
            if index > first:  # The step's other operands may have been computed from the memory as it is now.
                self._made[memory, index] = storage
            storage = self._run(step, memory, storage)
            self._made.pop((memory, index), None)
        self._made[memory, version] = storage
        return storage

    def _run(self, step: Step, memory: Memory, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        def operand(recipe: Recipe) -> torch.Tensor:
            if recipe.memory is memory:
                return recipe.view_of(storage)
            other = self._storage(recipe.memory, recipe.version)
            return recipe.view_of(other.clone() if recipe.memory in step.written else other)

        args, kwargs = tree_map_only(Recipe, operand, (step.args, step.kwargs))
        with _as_recorded(step, memory.device):
            results = step.operator(*args, **kwargs)
        if step.output is None:
            return storage
        result: torch.Tensor = tree_leaves(results)[step.output]
        if name_of(step.operator) in UNINITIALISED:
            result.fill_(math.nan if self._mark_gaps and result.is_floating_point() else 0)
        return result.untyped_storage()


@contextmanager
def _as_recorded(step: Step, device: torch.device) -> Iterator[None]:
    """The step's default dtype and seed. The program's own random numbers are left alone."""
    on_cpu, before = device.type == "cpu", torch.get_default_dtype()
    with torch.random.fork_rng([] if on_cpu else [device], step.seed is not None, device_type=device.type):
        if step.seed is not None:
            (torch.default_generator if on_cpu else torch.get_device_module(device)).manual_seed(step.seed)
        torch.set_default_dtype(step.default_dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)
