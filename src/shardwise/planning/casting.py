"""Casting a module's floating arguments, without hiding what it does to the lists and dicts among them."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise import _torch

CastTo = torch.dtype | Literal["own"]  # A layer's own dtype is looked up at each call, since `.to()` may change it.


class Copy(NamedTuple):
    """A module is `given` a cast or moved copy of the caller's list or dict."""

    original: Any
    given: Any
    as_given: Any

    def write_back(self) -> None:
        """Repeat the module's edits on the original, whose other items stay as they were."""
        original, given, as_given = self
        if isinstance(given, list):
            if list(map(id, given)) != list(map(id, as_given)):
                uncast = dict(zip(map(id, as_given), original, strict=False))
                original[:] = [uncast.get(id(item), item) for item in given]
            return
        for key in as_given.keys() - given.keys():
            original.pop(key, None)
        for key, item in given.items():
            if key not in as_given or item is not as_given[key]:
                original[key] = item


def cast_floats(value: Any, dtype: torch.dtype, copies: list[Copy]) -> Any:
    """Whatever holds nothing to cast is passed on as it is. Lists and dicts that are not go into `copies`."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) is tuple:
        return tuple([cast_floats(item, dtype, copies) for item in value])
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    if not any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in tensors):
        return value
    given: Any
    if type(value) is list:
        given = [cast_floats(item, dtype, copies) for item in value]
    elif type(value) in (dict, OrderedDict, defaultdict):
        given = value.copy()
        given.update({key: cast_floats(item, dtype, copies) for key, item in value.items()})
    else:
        return tree_map_only(torch.Tensor, lambda tensor: cast_floats(tensor, dtype, copies), value)
    copies.append(Copy(value, given, given.copy()))
    return given


def cast_arguments(module: nn.Module, args: Any, kwargs: dict[str, Any], to: CastTo, copies: list[Copy]) -> Any:
    dtype = to if isinstance(to, torch.dtype) else next(module.parameters()).dtype
    return cast_floats(args, dtype, copies), {name: cast_floats(item, dtype, copies) for name, item in kwargs.items()}


def choose_casts(
    model: nn.Module, units: Collection[nn.Module], ignored: Collection[torch.Tensor], compute: torch.dtype
) -> dict[nn.Module, CastTo]:
    """The modules that cast their arguments: units, and layers with weights. BatchNorm takes any dtype."""
    casts: dict[nn.Module, CastTo] = {
        module: compute
        for module in model.modules()
        if (module in units or any(p not in ignored for p in module.parameters(recurse=False)))
        and not _torch.is_batch_norm(module)
    }
    for layer in _layers_in_own_dtype(model, ignored, compute) if ignored else []:
        for inner in layer.modules():
            casts.pop(inner, None)
        casts[layer] = "own"
    return casts


def _layers_in_own_dtype(model: nn.Module, ignored: Collection[torch.Tensor], compute: torch.dtype) -> list[nn.Module]:
    """The outermost layers that have only ignored weights. These are not gathered, and so never cast."""
    own, all_ignored = list(model.parameters(recurse=False)), all(p in ignored for p in model.parameters())
    if own and all_ignored:
        castable = all(p.is_floating_point() and p.dtype != compute for p in own) and not _torch.is_batch_norm(model)
        return [model] if castable else []
    inside = (layer for child in model.children() for layer in _layers_in_own_dtype(child, ignored, compute))
    return list(dict.fromkeys(inside))


def cast_results(layer: nn.Module, dtype: torch.dtype) -> None:
    """For a layer that computes in its own dtype."""
    layer.register_forward_hook(partial(_cast_result, dtype), prepend=True)


def _cast_result(dtype: torch.dtype, layer: nn.Module, args: Any, result: Any) -> Any:
    return cast_floats(result, dtype, [])
