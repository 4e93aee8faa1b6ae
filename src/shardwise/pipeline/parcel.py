"""What passes between stages: nested values, taken apart into a JSON outline and a list of tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import UsageError


class Parcel(NamedTuple):
    outline: Any
    tensors: list[Tensor]

    def unpack(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """Rebuild the value, around other tensors if they are given."""
        return _rebuild(self.outline, self.tensors if tensors is None else tensors)


def pack(value: Any) -> Parcel:
    """Take `value` apart. A tensor that occurs twice is listed once."""
    tensors: list[Tensor] = []
    return Parcel(_outline(value, tensors), tensors)


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        index = next((i for i, seen in enumerate(tensors) if seen is value), len(tensors))
        if index == len(tensors):
            tensors.append(value)
        return ["tensor", index]
    if type(value) in (tuple, list):
        return [type(value).__name__, [_outline(item, tensors) for item in value]]
    if type(value) is dict:
        return ["dict", [_outline(item, tensors) for item in value.items()]]
    kind = "sparse or nested tensor" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(
        f"A {kind} cannot pass through a pipeline. Use dense tensors, numbers, strings and None, "
        "in plain tuples, lists and dicts."
    )


def _rebuild(outline: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(outline, list):
        return outline
    kind, content = outline
    if kind == "tensor":
        return tensors[content]
    return _CONTAINERS[kind](_rebuild(item, tensors) for item in content)


_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}

# Sent in place of a micro-batch or of its gradients.
FAILED = pack("failed")
END = pack("end")
