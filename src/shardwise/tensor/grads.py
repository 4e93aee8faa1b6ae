"""`.grad` of a sharded parameter.

Backward leaves gradients in the engine. They reach `.grad` at the next barrier, because only then is it known which
ranks used which parameter. So reading `.grad` syncs with the other ranks if this one has run backward. It also syncs
before returning None, since another rank may have used the parameter, but only once for each loop over the parameters.
"""

from typing import Any

import torch

from shardwise import _torch
from shardwise.comm.control.barrier import Barriers
from shardwise.errors import UnsupportedError
from shardwise.tensor.assign import own_copy
from shardwise.tensor.operands import lines_up
from shardwise.tensor.shard import Slot
from shardwise.tensor.sharded import ShardedTensor, wrap_like

Parameter = Any  # a ManagedParameter, whose class is built from these functions


def read_gradient(parameter: Parameter) -> torch.Tensor | None:
    slot: Slot = parameter._slot
    if _torch.graph_task() >= 0 and _is_written_by_hand(slot):
        slot.hold_local_gradient()
        if slot.local_gradient is None and parameter._gradient is not None:
            slot.local_gradient = slot.zeros()
        return slot.local_gradient
    sharding, missing = slot.sharding, parameter._gradient is None
    barriers = sharding.barriers
    if slot.order < sharding.last_read or (missing and slot.order == sharding.last_read):
        barriers.current_sync = None  # A new loop has begun.
    sharding.last_read = slot.order
    in_doubt = missing and barriers.current_sync in (None, slot.cleared_at) and parameter.requires_grad
    if (in_doubt or sharding.group.watchdog.fresh_gradients) and barriers.region is None:
        _sync(barriers)
    return parameter._gradient  # type: ignore[no-any-return]


def _is_written_by_hand(slot: Slot) -> bool:
    """A custom Function's backward may add to `.grad`. There it is this rank's own, and is averaged afterwards."""
    return _torch.custom_backward_frame() is not None and slot.sharding.barriers.region is None


@_torch.never_compiled
def _sync(barriers: Barriers) -> None:
    if not _torch.compiler_is_inspecting():
        barriers.sync_gradients()


def write_gradient(parameter: Parameter, value: torch.Tensor | None) -> None:
    slot: Slot = parameter._slot
    if value is not None:
        _check(parameter, value)
    if _torch.graph_task() >= 0 and _is_written_by_hand(slot):
        slot.hold_local_gradient()
        slot.local_gradient = value
        if value is not None:
            return
    elif parameter._gradient is None or slot.sharding.group.watchdog.fresh_gradients:
        read_gradient(parameter)
    barriers, old = slot.sharding.barriers, parameter._gradient
    if value is not old and old is not None:
        barriers.cleared.append(old._shard.name)
        parameter._gradient, slot.cleared_at = None, barriers.current_sync
    if value is None or value is old:
        return
    weight = parameter._inner
    if isinstance(value, ShardedTensor) and lines_up(value, weight) and value._shard.slot is None:
        barriers.note(f"gave {value._shard.name} to {weight._shard.name}")
        value._shard.is_gradient = True
        parameter._gradient = value
    elif isinstance(value, ShardedTensor) or barriers.region is not None:
        with barriers.write(f"setting the gradient of {slot.label}"):
            own = own_copy(value, weight).to(weight.device, parameter.grad_dtype)
            parameter._gradient = wrap_like([weight], [own], gradients=True)[0]
    else:
        # A plain tensor, from autograd.grad say, is this rank's gradient, and is averaged like any other.
        slot.engine.take(slot, value.detach(), owned=False)
        slot.cleared_at = barriers.current_sync
        slot.sharding.group.watchdog.fresh_gradients |= not parameter.requires_grad


def _check(parameter: Parameter, value: torch.Tensor) -> None:
    if value.shape != parameter.shape or value.dtype not in (parameter.grad_dtype, parameter._slot.computes_in()):
        raise UnsupportedError(
            f"the gradient of {parameter._slot.label} must be {parameter.grad_dtype} of shape "
            f"{tuple(parameter.shape)}, not {value.dtype} of shape {tuple(value.shape)}"
        )


def deliver(parameters: list[Parameter], parts: list[torch.Tensor]) -> None:
    """Add this rank's range of each averaged gradient."""
    first = []
    for parameter, local in zip(parameters, parts, strict=True):
        if (gradient := parameter._gradient) is not None:
            gradient._shard.local.add_(local.to(gradient._shard.local.device))
        else:
            first.append((parameter, parameter._inner, local))
    if first:
        owners, weights, locals_ = zip(*first, strict=True)
        for parameter, gradient in zip(owners, wrap_like(weights, locals_, gradients=True), strict=True):
            parameter._gradient = gradient
    for parameter in parameters:
        if parameter._slot.had_graph:
            parameter._slot.had_graph = False
            with torch.enable_grad():
                parameter._gradient = _WithoutGraph.apply(parameter, parameter._gradient.detach())  # type: ignore[no-untyped-call]


@_torch.skipped_by_compiler
def take_gradient(leaf: torch.Tensor, slot: Slot | None = None, convert: Any = None) -> None:
    """The way in for gradients: autograd has just left a plain, whole one in the leaf's native `.grad`."""
    with _torch.no_torch_functions():
        if (gradient := _torch.native_grad.__get__(leaf)) is None:
            return
        _torch.native_grad.__set__(leaf, None)
    slot = slot or leaf._slot  # type: ignore[attr-defined]
    if gradient.is_sparse:
        raise UnsupportedError(
            f"{slot.label} got a sparse gradient, which cannot be sharded. Give its layer sparse=False"
        )
    if gradient.requires_grad:
        slot.had_graph, gradient = True, gradient.detach()
    slot.sharding.group.watchdog.fresh_gradients = True
    slot.engine.take(slot, convert(gradient) if convert else gradient, owned=True)


class _WithoutGraph(torch.autograd.Function):
    """After `backward(create_graph=True)`: differentiating `.grad` must not silently give nothing."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise UnsupportedError(
            ".grad is an average over ranks and has no graph. For higher derivatives, use "
            "torch.autograd.grad(loss, parameters, create_graph=True)"
        )
