"""Parameters that become sharded in place, so that whoever holds them need not know."""

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise import _torch
from shardwise.comm.control.refcount import Reference
from shardwise.errors import UnsupportedError
from shardwise.tensor import grads
from shardwise.tensor.offloaded import Offloaded
from shardwise.tensor.shard import Shard, Slot
from shardwise.tensor.sharded import ShardedTensor, whole_copy, wrap

_OWN_ATTRIBUTES = ("_shard", "_reference", "_view", "_slot", "_gradient", "_cleared_at", "_had_graph")


class ShardedParameter(ShardedTensor, nn.Parameter):
    _slot: Slot
    _gradient: ShardedTensor | None
    _cleared_at: int | None  # the look that was current
    _had_graph: bool

    grad = _grad = property(grads.read_gradient, grads.write_gradient)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain_twin(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedParameter":
        shard, reference = self._slot.duplicate(memo)
        copy = wrap(type(self), shard, reference, self.shape, self.stride()).requires_grad_(self.requires_grad)
        return _adopt(copy, shard, reference)


def sharded_part(parameter: object) -> ShardedParameter | None:
    """The parameter itself if it is sharded, or the part inside it if it is tensor-parallel too."""
    return parameter if isinstance(parameter, ShardedParameter) else getattr(parameter, "sharded_part", None)


def sharded_parts(parameters: Iterable[object]) -> list[ShardedParameter]:
    return [part for part in map(sharded_part, parameters) if part is not None]


def user_attributes(parameter: ShardedParameter) -> dict[str, Any]:
    attributes = vars(parameter)
    if len(attributes) == len(_OWN_ATTRIBUTES):
        return {}
    return {name: value for name, value in attributes.items() if name not in _OWN_ATTRIBUTES}


def plain_twin(parameter: ShardedParameter, device: torch.device | None = None) -> nn.Parameter:
    twin = nn.Parameter(whole_copy(parameter).to(device), parameter.requires_grad)
    vars(twin).update(user_attributes(parameter))
    return twin


def shard_in_place(parameter: nn.Parameter, shard: Shard, reference: Reference) -> ShardedParameter:
    """Keep the object, with its attributes and hooks, and drop its memory."""
    stride = torch.empty_like(parameter, device="meta").stride()
    offloaded = shard.local.device != shard.sharding.mesh.device
    old = wrap(_sharded_class(type(parameter), offloaded), shard, reference, parameter.shape, stride)
    old.requires_grad_(parameter.requires_grad)
    vars(old).clear()
    _torch.swap_contents(parameter, old)
    if old.requires_grad and _torch.is_in_a_graph(old):
        old.register_hook(functools.partial(_refuse_old_graph, shard.label))  # type: ignore[no-untyped-call]
    assert isinstance(parameter, ShardedParameter)
    return _adopt(parameter, shard, reference)


def _adopt(parameter: Any, shard: Shard, reference: Reference) -> ShardedParameter:
    assert shard.slot is not None
    state = shard, reference, None, shard.slot, None, shard.sharding.barriers.current_sync, False
    vars(parameter).update(zip(_OWN_ATTRIBUTES, state, strict=True))
    shard.slot.belongs_to(parameter)
    if parameter.is_floating_point() or parameter.is_complex():
        _torch.prepend_post_accumulate_hook(parameter, grads.take_gradient)
    return parameter  # type: ignore[no-any-return]


@functools.cache
def _sharded_class(cls: type[nn.Parameter], offloaded: bool) -> type[ShardedParameter]:
    """A subclass of Parameter keeps its methods."""
    sharded = ShardedParameter if cls is nn.Parameter else type(f"Sharded{cls.__name__}", (ShardedParameter, cls), {})
    if offloaded:
        sharded = type(sharded.__name__, (Offloaded, sharded), {})
    _torch.allow_in_foreach(sharded)
    return sharded


def _refuse_old_graph(label: str, gradient: torch.Tensor) -> NoReturn:
    raise UnsupportedError(f"backward reached {label} as it was before shard(). Run the forward pass again")
