"""Which modules drop their activations in forward, and how they compute them again in backward."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise import _torch
from shardwise.errors import UsageError
from shardwise.planning import cast_on_use, host_random
from shardwise.planning.selectors import Selectors, select_modules

Recompute = bool | float | Selectors | None

_SMALL_BUFFER_BYTES = 2**20


def choose_recomputed(model: nn.Module, unit_modules: list[nn.Module], recompute: Recompute) -> list[nn.Module]:
    if recompute is None or recompute is False:
        return []
    if not isinstance(recompute, int | float):
        return _outermost(select_modules(model, recompute, "recompute"))
    if not 0 <= recompute <= 1:
        raise UsageError(f"recompute={recompute!r}: a fraction of the units must be between 0 and 1")
    # A single layer, such as an embedding or a head, keeps only its input anyway.
    blocks = [module for module in _outermost(unit_modules) if next(module.children(), None) is not None]
    blocks = blocks or unit_modules or [model]
    # The first ones, since the last ones' activations are freed soonest.
    return blocks[: math.ceil(round(recompute * len(blocks), 6))]


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if module not in inner]


class FirstRun:
    """What a block finds besides its inputs. Make this before the block runs, and call `end` after."""

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        # Parameters too, since `functional_call` swaps them for the length of a call.
        tables = [*map(_torch.own_parameters, modules), *map(_torch.own_buffers, modules)]
        self._found = [(table, name, v) for table in tables for name, v in table.items() if not _torch.is_dtensor(v)]
        self._copies = {
            buffer: (_copy(buffer), _torch.version(buffer)) for buffer in block.buffers() if _may_change(buffer)
        }
        self._random: host_random.State | None = host_random.state()

    def end(self) -> None:
        """Drop what has not changed. Small buffers stay, as versions miss BatchNorm's writes and those to `.data`."""
        for buffer, (_, version) in list(self._copies.items()):
            if buffer.nbytes > _SMALL_BUFFER_BYTES and version == _torch.version(buffer):
                del self._copies[buffer]
        if self._random is not None and not host_random.has_moved(self._random):
            self._random = None

    @contextmanager
    def again(self) -> Iterator[None]:
        """For the second run: the first one's state, on copies that are then thrown away."""
        copies = {id(buffer): _copy(saved) for buffer, (saved, _) in self._copies.items()}
        wanted = [(table, name, copies.get(id(value), value)) for table, name, value in self._found if name in table]
        present = [(table, name, table[name]) for table, name, _ in wanted]
        _put(wanted)
        try:
            with nullcontext() if self._random is None else host_random.forked(self._random):
                yield
        finally:
            _put(present)


def _put(values: list[tuple[dict[str, Any], str, Any]]) -> None:
    for table, name, value in values:
        if table[name] is not value:
            table[name] = value


def _may_change(buffer: torch.Tensor) -> bool:
    """A large buffer of integers is a table, a mask or a quantised weight."""
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_inference()
    return is_plain and (buffer.nbytes <= _SMALL_BUFFER_BYTES or buffer.is_floating_point())


def _copy(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.detach().clone().requires_grad_(buffer.requires_grad)


def call_recomputed(
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    second_run: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Any:
    """Call `forward`, keeping only its inputs. Backward calls it again, inside `second_run()`."""
    # Keyword arguments go by position, so that they are saved like the others and cannot clash with checkpoint's.
    values, count, names = [*args, *kwargs.values()], len(args), list(kwargs)
    # A block appends to its key-value cache, so the second run needs the cache as the first one found it.
    caches = {index: value for index, value in enumerate(values) if _is_cache(value)}
    earlier = {index: _snapshot(cache) for index, cache in caches.items()}
    first, casting = [caches], cast_on_use.current()

    def run(*saved: Any) -> Any:
        with nullcontext() if first else second_run(), cast_on_use.switched(casting):
            own = first.pop() if first else _snapshot(earlier)
            inputs = [own.get(index, value) for index, value in enumerate(saved)]
            return forward(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)))

    return checkpoint(run, *(None if i in caches else value for i, value in enumerate(values)), use_reentrant=False)


def _is_cache(value: object) -> bool:
    return any((cls.__module__, cls.__name__) == ("transformers.cache_utils", "Cache") for cls in type(value).__mro__)


def _snapshot(value: Any) -> Any:
    """A copy of a cache's lists and layers that shares their tensors."""
    if type(value) is list:
        return [_snapshot(item) for item in value]
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if any(cls.__module__ == "transformers.cache_utils" for cls in type(value).__mro__):
        value = copy.copy(value)
        vars(value).update(_snapshot(vars(value)))
    return value
