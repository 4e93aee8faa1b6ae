"""`gathered` and `no_sync`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from shardwise import _torch
from shardwise.engine.bucket import Slot
from shardwise.engine.optimizer import ignored
from shardwise.engine.sharding import Sharding
from shardwise.errors import UnsupportedError, UsageError
from shardwise.tensor import grads
from shardwise.tensor.operands import fingerprint
from shardwise.tensor.parameter import ShardedParameter, plain_twin, sharded_parts


def shardings_in(model: nn.Module) -> list[Sharding]:
    if not isinstance(model, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
    shardings = (part._shard.sharding for part in sharded_parts(model.parameters()))
    return [sharding for sharding in dict.fromkeys(shardings) if isinstance(sharding, Sharding)]


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Keep the gradients of backward passes on this rank until they are next needed.

    This trades memory for traffic: each rank holds whole gradients meanwhile. It never changes results, beyond
    rounding, and ranks need not agree on it.
    """
    shardings = shardings_in(model)
    for sharding in shardings:
        sharding.no_sync_depth += 1
    try:
        yield
    finally:
        for sharding in shardings:
            sharding.no_sync_depth -= 1


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Give `module` and its children plain, whole parameters for the length of the block.

    Any rank may do so alone, to read. Edits are written back at the end, which is a write: every rank must make the
    same ones. Gradients of backward passes inside the block go to the sharded parameters.
    """
    if shardings_in(module) and any(hasattr(parameter, "sharded_part") for parameter in module.parameters()):
        raise UnsupportedError("gathered() cannot undo tensor parallelism. Use shardwise.full_state_dict(model)")
    places = [
        (owner, name, parameter)
        for owner in module.modules()
        for name, parameter in _torch.own_parameters(owner).items()
        if isinstance(parameter, ShardedParameter)
    ]
    twins = {parameter: _lend(parameter) for parameter in dict.fromkeys(parameter for _, _, parameter in places)}
    before = {parameter: fingerprint([twin]) for parameter, twin in twins.items()}
    with ExitStack() as afterwards:
        results: list[tuple[ShardedParameter, torch.Tensor]] = []
        afterwards.callback(_write_back, results, before)
        for owner, name, parameter in places:
            unit = _slot(parameter).bucket.unit
            unit.lent += 1
            _torch.own_parameters(owner)[name] = twins[parameter]
            afterwards.callback(_take_back, owner, name, parameter, results)
        yield


def _slot(parameter: ShardedParameter) -> Slot:
    assert isinstance(parameter._slot, Slot)
    return parameter._slot


def _lend(parameter: ShardedParameter) -> nn.Parameter:
    twin = plain_twin(parameter, parameter._shard.sharding.mesh.device)
    ignored[twin] = None
    if twin.is_floating_point() or twin.is_complex():
        _torch.prepend_post_accumulate_hook(twin, partial(_pass_gradient_on, parameter))
    return twin


def _pass_gradient_on(parameter: ShardedParameter, twin: nn.Parameter) -> None:
    gradient, twin.grad = twin.grad, None
    if gradient is not None:
        grads.contribute(parameter, gradient)


def _take_back(
    owner: nn.Module, name: str, parameter: ShardedParameter, results: list[tuple[ShardedParameter, torch.Tensor]]
) -> None:
    _slot(parameter).bucket.unit.lent -= 1
    table = _torch.own_parameters(owner)
    if (value := table.get(name)) is not None:
        results.insert(0, (parameter, value))
        table[name] = parameter
    _torch.refresh_cached_weights(owner)


def _write_back(results: list[tuple[ShardedParameter, torch.Tensor]], before: dict[ShardedParameter, str]) -> None:
    """Contents are compared because edits through `.data` or numpy leave no other trace."""
    for parameter, value in results:
        if (now := fingerprint([value])) != before[parameter]:
            before[parameter] = now
            if (value.shape, value.dtype) == (parameter.shape, parameter.dtype):
                with torch.no_grad():
                    parameter.copy_(value)
            else:
                parameter.data = value.detach().to(parameter.device)
        parameter.requires_grad_(value.requires_grad)
