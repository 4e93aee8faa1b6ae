"""Where a model's first values come from: stored weights, a recorded initialisation, or rank 0's own tensors."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from shardwise.comm.group import RankGroup
from shardwise.comm.mesh import Mesh
from shardwise.engine.bucket import Bucket
from shardwise.engine.init.build import fill_from_first_rank
from shardwise.engine.init.deferred import DeferredTensor, become
from shardwise.engine.init.recipe import Replay
from shardwise.errors import UsageError
from shardwise.planning.precision import exempt_parameters


class Source(NamedTuple):
    """A stored tensor. `read(start, target)` fills the 1-D `target` from that element on, in row-major order."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, torch.Tensor], None]

    def whole(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        result = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        self.read(0, result.view(-1))
        return result


Sources = Mapping[torch.Tensor, Source]  # by parameter or buffer


def check_values_exist(model: nn.Module, sources: Sources) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor in sources:
            continue
        if tensor.is_meta:
            raise UsageError(
                f"{name} is on the meta device, so it has no values to start from. "
                "Build the model inside `with shardwise.deferred_init():` in place of the meta device"
            )
        if isinstance(tensor, DeferredTensor) and tensor.recipe().is_uninitialised():
            raise _uninitialised(name, "is never initialised")


def find_exempt(model: nn.Module, compute: torch.dtype | None, sources: Sources, group: RankGroup) -> set[nn.Parameter]:
    """The parameters that mixed precision leaves alone. That depends on their first values, so on rank 0's."""

    def first_values(parameter: torch.Tensor, count: int) -> torch.Tensor:
        if (source := sources.get(parameter)) is not None:
            source.read(0, values := torch.empty(count, dtype=parameter.dtype, device="cpu"))
            return values
        whole = Replay()(parameter.recipe()) if isinstance(parameter, DeferredTensor) else parameter.detach()
        return whole.reshape(-1)[:count]

    if compute is None:
        return set()
    exempt = exempt_parameters(model, compute, first_values) if group.rank == 0 else set()
    names = group.share("running shard()", [name for name, p in model.named_parameters() if p in exempt])[0]
    return set(map(dict(model.named_parameters()).__getitem__, names))


def fill_unsharded(model: nn.Module, ignored: Collection[nn.Parameter], sources: Sources) -> None:
    """Buffers and ignored parameters, which each rank holds whole."""
    for tensor in (*model.buffers(), *ignored):
        if (source := sources.get(tensor)) is None:
            if isinstance(tensor, DeferredTensor):
                become(tensor, Replay()(tensor.recipe()))
        elif _is_empty(tensor):
            become(tensor, source.whole(tensor.dtype))
        else:
            tensor.copy_(source.whole())


def fill_bucket(sources: Sources, bucket: Bucket, parameters: list[nn.Parameter]) -> None:
    """A `build.Fill`. Stored weights need no messages: each rank reads its own ranges."""
    if not any(parameter in sources or _is_empty(parameter) for parameter in parameters):
        fill_from_first_rank(bucket, parameters)
        return
    mesh = bucket.mesh
    for slot, parameter in zip(bucket.slots.values(), parameters, strict=True):
        start, stop = slot.placement.span(mesh.index)
        if parameter not in sources:
            slot.local.copy_(_from_first_rank(parameter, slot.label, mesh).view(-1)[start:stop])
        elif stop > start:
            sources[parameter].read(start, slot.local)
        if isinstance(parameter, DeferredTensor):
            become(parameter, torch.empty_like(parameter, device="meta"))


def _from_first_rank(parameter: torch.Tensor, name: str, mesh: Mesh) -> torch.Tensor:
    if mesh.group.rank != 0:
        value = torch.empty(parameter.shape, dtype=parameter.dtype, device=mesh.device)
    elif isinstance(parameter, DeferredTensor):
        value = Replay(mark_gaps=True)(parameter.recipe())
    else:
        value = parameter.detach()
    value = mesh.broadcast(value, f"initialising {name}")
    if isinstance(parameter, DeferredTensor) and value.isnan().any():
        raise _uninitialised(name, "is NaN or uninitialised in places")
    return value


def _is_empty(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, DeferredTensor)


def _uninitialised(name: str, problem: str) -> UsageError:
    return UsageError(f"{name} {problem}. Give it a value in the constructor, or supply it with weights=")
