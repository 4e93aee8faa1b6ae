"""When a parameter's gradient becomes visible.

Backward leaves gradients in the engine. They are delivered to `.grad` when the ranks next meet, because only then is
it known who used which parameter. So reading `.grad` must meet whenever some rank may have run backward. A rank knows
that of itself, but one that ran no micro-batch does not. Any operation on a gradient meets anyway, so the doubt is only
about None. One meet vouches for the Nones of one loop over the parameters: it lapses when the loop starts again, when
the ranks meet for anything else, and for a gradient that has been cleared since.
"""

from typing import TYPE_CHECKING, Any

import torch

from shardwise import _torch
from shardwise.errors import UnsupportedError
from shardwise.tensor.assign import own_copy
from shardwise.tensor.operands import lines_up
from shardwise.tensor.shard import Shard
from shardwise.tensor.sharded import ShardedTensor, wrap

if TYPE_CHECKING:
    from shardwise.tensor.parameter import ShardedParameter


def read_gradient(parameter: "ShardedParameter") -> ShardedTensor | None:
    sharding = parameter._shard.sharding
    barriers = sharding.barriers
    order, missing = parameter._slot.order, parameter._gradient is None
    if order < sharding.last_read or (missing and order == sharding.last_read):
        barriers.current_sync = None
    sharding.last_read = order
    in_doubt = missing and parameter.requires_grad and barriers.current_sync in (None, parameter._cleared_at)
    if (in_doubt or sharding.group.watchdog.fresh_gradients) and barriers.region is None:
        _sync(barriers)
    return parameter._gradient


@_torch.never_compiled
def _sync(barriers: Any) -> None:
    if not _torch.compiler_is_inspecting():
        barriers.sync_gradients()


def write_gradient(parameter: "ShardedParameter", value: torch.Tensor | None) -> None:
    if value is not None:
        _check(parameter, value)
    shard = parameter._shard
    barriers = shard.sharding.barriers
    if value is not (old := read_gradient(parameter)) and old is not None:
        barriers.note(f"cleared {old._shard.name}", cleared=1)
        parameter._gradient, parameter._cleared_at = None, barriers.current_sync
    if value is None or value is old:
        return
    if isinstance(value, ShardedTensor) and lines_up(value, parameter) and value._shard.slot is None:
        barriers.note(f"gave {value._shard.name} to {shard.name}")
        value._shard.is_gradient = True
        parameter._gradient = value
    elif isinstance(value, ShardedTensor) or barriers.region is not None:
        with barriers.write(f"setting the gradient of {shard.label}"):
            parameter._gradient = _as_gradient(parameter, own_copy(value, parameter))
    else:
        # A plain tensor, from autograd.grad say, is this rank's gradient, and is averaged like any other.
        parameter._slot.contribute(value.detach())
        parameter._cleared_at = barriers.current_sync
        shard.sharding.group.watchdog.fresh_gradients |= not parameter.requires_grad


def _check(parameter: "ShardedParameter", value: torch.Tensor) -> None:
    if (value.shape, value.dtype) != (parameter.shape, parameter.dtype):
        raise UnsupportedError(
            f"the gradient of {parameter._shard.label} must be {parameter.dtype} of shape {tuple(parameter.shape)}, "
            f"not {value.dtype} of shape {tuple(value.shape)}"
        )


def deliver(parameter: "ShardedParameter", local: torch.Tensor) -> None:
    """Add this rank's range of the averaged gradient."""
    if (gradient := parameter._gradient) is not None:
        gradient._shard.local.add_(local.to(gradient._shard.local.device))
    else:
        parameter._gradient = gradient = _as_gradient(parameter, local)
    if parameter._had_graph:
        parameter._had_graph = False
        with torch.enable_grad():
            parameter._gradient = _WithoutGraph.apply(parameter, gradient.detach())  # type: ignore[no-untyped-call]


def _as_gradient(parameter: "ShardedParameter", local: torch.Tensor) -> ShardedTensor:
    weight = parameter._shard
    shard = Shard(weight.sharding, weight.placement, local, f"the gradient of {weight.label}", is_gradient=True)
    return wrap(ShardedTensor, shard, parameter._reference, parameter.shape, parameter.stride())


@_torch.skipped_by_compiler
def take_gradient(parameter: "ShardedParameter") -> None:
    """The one way in for gradients: autograd has just left a plain, whole one in the parameter's real `.grad`."""
    if (gradient := _torch.native_grad.__get__(parameter)) is not None:
        _torch.native_grad.__set__(parameter, None)
        contribute(parameter, gradient)


def contribute(parameter: "ShardedParameter", gradient: torch.Tensor) -> None:
    """Take the result of a backward pass."""
    if gradient.is_sparse:
        raise UnsupportedError(
            f"{parameter._shard.label} got a sparse gradient, which cannot be sharded. Give its layer sparse=False"
        )
    if gradient.requires_grad:
        parameter._had_graph = True
        gradient = gradient.detach()
    parameter._shard.sharding.group.watchdog.fresh_gradients = True
    parameter._slot.contribute(gradient)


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
