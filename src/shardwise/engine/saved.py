"""How backward gets its weights back: autograd saves a handle in place of a weight, and unpacking it gathers."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardwise import _torch
from shardwise.engine.bucket import Bucket
from shardwise.engine.unit import UnitWeights, pinned_buffers
from shardwise.tensor.parameter import ShardedParameter

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


class _Weight(NamedTuple):
    weights: UnitWeights
    bucket: Bucket
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    parameter: ShardedParameter
    version: int
    dtensor: Any = None  # under tensor parallelism, what was around the weight


class Saver:
    """A pair of saved-tensor hooks. What is not a weight goes on to the hooks that enclose these."""

    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer

    @_torch.skipped_by_compiler
    def pack(self, tensor: torch.Tensor) -> Any:
        parallel = type(tensor) is not torch.Tensor and _torch.is_dtensor(tensor)
        local = _torch.local_tensor(tensor) if parallel else tensor
        found = pinned_buffers.get(_torch.storage_id(local)) if local.layout is torch.strided else None
        if found is not None and (handle := _handle(local, *found)) is not None:
            return handle._replace(dtensor=_torch.dtensor_spec(tensor)) if parallel else handle
        if self._outer is not None:
            return self._outer[0](tensor)
        return tensor.detach(), _torch.version(tensor)  # An output that kept its grad_fn would be a cycle.

    @_torch.skipped_by_compiler
    def unpack(self, packed: Any) -> torch.Tensor:
        # Hooks switch off torch's own check of versions.
        if type(packed) is _Weight:
            _check_version(packed.parameter, packed.version)
            return _gather(packed)
        if self._outer is not None:
            return self._outer[1](packed)
        _check_version(*packed)
        return packed[0]  # type: ignore[no-any-return]


def push_hooks(in_unit: bool, parking: Hooks | None = None) -> bool:
    """Begin to save handles, unless that is being done or would upset a checkpoint. Return whether it began."""
    outer = _torch.saved_tensor_hooks()
    if outer is not None:
        if isinstance(getattr(outer[0], "__self__", None), Saver):
            return False
        # Checkpointing must see the same tensors twice. In the first run, a layer inside a unit does not get here.
        if not in_unit and getattr(outer[0], "__module__", None) == "torch.utils.checkpoint":
            return False
    saver = Saver(outer or parking)
    _torch.push_saved_tensor_hooks(saver.pack, saver.unpack)
    return True


def _handle(tensor: torch.Tensor, weights: UnitWeights, bucket: Bucket) -> _Weight | None:
    offset = int(tensor.storage_offset())
    slot = bucket.slots.get(bisect_right(bucket.offsets, offset) - 1)
    if slot is None or tensor.dtype != bucket.compute_dtype or tensor.is_conj() or tensor.is_neg():
        return None
    if (parameter := slot.parameter()) is None or weights is not bucket.unit.working:
        return None
    return _Weight(weights, bucket, tensor.shape, tensor.stride(), offset, parameter, _torch.version(parameter))


def _gather(weight: _Weight) -> torch.Tensor:
    flat = weight.bucket.sharding.scheduler.unshard(weight.weights).flats[weight.bucket]
    view = flat.as_strided(weight.shape, weight.stride, weight.offset)
    return view if weight.dtensor is None else _torch.make_dtensor(weight.dtensor, view)


def _check_version(tensor: torch.Tensor, version: int) -> None:
    if _torch.version(tensor) != version:
        what = (
            tensor._shard.label if isinstance(tensor, ShardedParameter) else f"a tensor of shape {list(tensor.shape)}"
        )
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"{what} is at version {_torch.version(tensor)}; expected version {version} instead"
        )
