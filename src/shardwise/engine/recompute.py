"""Activation recomputation that leaves a module's class and keys alone."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise import _torch
from shardwise.engine import calls, hooks
from shardwise.engine.weights import GatheredWeight
from shardwise.planning import host_random
from shardwise.planning.recompute import call_recomputed

_SMALL_BUFFER_BYTES = 2**20


def recompute_in_backward(module: nn.Module, entries: list[hooks.Entry] | None = None) -> None:
    """Keep only `module`'s inputs in forward. `entries` are the sharded weights that it computes with."""
    module.forward = _Recomputed(module, vars(module).get("forward"), entries or [])


class _Recomputed:
    """Takes the place of `forward`. It refers to its module weakly, so that deleting the module frees it at once."""

    def __init__(self, module: nn.Module, patched: Callable[..., Any] | None, entries: list[hooks.Entry]) -> None:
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
        before = _note_state(module)
        result = call_recomputed(forward, args, kwargs, partial(_as_before, before, module, self._entries))
        _drop_unchanged(before)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Recomputed":
        return _Recomputed(*copy.deepcopy(self.__reduce__()[1], memo))

    def __reduce__(self) -> Any:
        return _Recomputed, (self._module(), self._patched, self._entries)


@dataclass
class _State:
    """What a block's first run found, besides its inputs."""

    parameters: list[tuple[dict[str, Any], str, Any]]  # which may be stand-ins of the user's, from functional_call
    buffers: list[tuple[dict[str, Any], str, Any]]
    copies: dict[torch.Tensor, tuple[torch.Tensor, int]]  # of buffers, each with the version that was copied
    random: host_random.State | None


@_torch.never_compiled
def _note_state(block: nn.Module) -> _State:
    state = _State([], [], {}, host_random.state())
    for module in block.modules():
        parameters, buffers = _torch.own_parameters(module), _torch.own_buffers(module)
        state.parameters += [(parameters, n, _origin(p)) for n, p in parameters.items() if not _torch.is_dtensor(p)]
        state.buffers += [(buffers, name, buffer) for name, buffer in buffers.items()]
    for _, _, buffer in state.buffers:
        # A large buffer of integers is a table, a mask or a quantised weight.
        if (
            type(buffer) is torch.Tensor
            and not buffer.is_inference()
            and (_is_small(buffer) or buffer.is_floating_point())
        ):
            state.copies[buffer] = _copy(buffer), _torch.version(buffer)
    return state


@_torch.never_compiled
def _drop_unchanged(state: _State) -> None:
    """Small buffers are kept anyway, since versions miss BatchNorm's writes and those through `.data`."""
    for buffer, (_, version) in list(state.copies.items()):
        if not _is_small(buffer) and version == _torch.version(buffer):
            del state.copies[buffer]
    if state.random is not None and not host_random.has_moved(state.random):
        state.random = None


@contextmanager
def _as_before(state: _State, block: nn.Module, entries: list[hooks.Entry]) -> Iterator[None]:
    """For the second run: whole weights again, and the first run's state, on copies that are then thrown away."""
    copies = {buffer: _copy(saved) for buffer, (saved, _) in state.copies.items()}
    swaps = [(table, name, copies.get(buffer, buffer)) for table, name, buffer in state.buffers]
    swaps += [(table, name, p) for table, name, p in state.parameters if _origin(table.get(name)) is not p]
    present = [(table, name, table[name]) for table, name, _ in swaps if name in table]
    _put([swap for swap in swaps if swap[1] in swap[0]])
    depth = len(calls.current.stack)
    calls.current.stack.append(call := calls.ModuleCall(block, -1))
    try:
        hooks.install(call, entries, in_unit=False)
        with nullcontext() if state.random is None else host_random.forked(state.random):
            yield
    finally:
        try:
            calls.unwind_to(depth)
        finally:
            _put(present)


def _put(values: list[tuple[dict[str, Any], str, Any]]) -> None:
    for table, name, value in values:
        table[name] = value


def _origin(parameter: Any) -> Any:
    return parameter._parameter if isinstance(parameter, GatheredWeight) else parameter


def _is_small(buffer: torch.Tensor) -> bool:
    return buffer.numel() * buffer.element_size() <= _SMALL_BUFFER_BYTES


def _copy(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.detach().clone().requires_grad_(buffer.requires_grad)
