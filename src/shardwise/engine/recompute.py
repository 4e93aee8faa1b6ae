"""Activation recomputation that leaves a module's class and keys alone."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise import _torch
from shardwise.engine import calls, scopes
from shardwise.planning.recompute import call_recomputed


def recompute_in_backward(module: nn.Module, entries: list[scopes.Entry] | None = None) -> None:
    """Keep only `module`'s inputs in forward. `entries` are the sharded weights that it computes with."""
    module.forward = _Recomputed(module, vars(module).get("forward"), entries or [])


class _Recomputed:
    """Takes the place of `forward`. It refers to its module weakly, so that deleting the module frees it at once."""

    def __init__(self, module: nn.Module, patched: Callable[..., Any] | None, entries: list[scopes.Entry]) -> None:
        self._module, self._patched, self._entries = weakref.ref(module), patched, entries

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Also lets `inspect.signature` see the real arguments."""
        module: Any = self._module()
        return self._patched or type(module).forward.__get__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, forward = self._module(), self.__wrapped__
        assert module is not None
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return call_recomputed(forward, args, kwargs, partial(_as_before, module, self._entries))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Recomputed":
        return _Recomputed(*copy.deepcopy(self.__reduce__()[1], memo))

    def __reduce__(self) -> Any:
        return _Recomputed, (self._module(), self._patched, self._entries)


@contextmanager
def _as_before(module: nn.Module, entries: list[scopes.Entry]) -> Iterator[None]:
    """For the second run: whole weights again, and running statistics that are not updated twice."""
    norms = [child for child in module.modules() if getattr(child, "track_running_stats", False)]
    tables = [(_torch.own_buffers(norm), dict(_torch.own_buffers(norm))) for norm in norms]
    for table, buffers in tables:
        table.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
    depth = len(calls.current.stack)
    calls.current.stack.append(call := calls.ModuleCall(module, -1))
    try:
        scopes.install(call, entries, in_unit=False)
        yield
    finally:
        calls.unwind_to(depth)
        for table, buffers in tables:
            table.update(buffers)
