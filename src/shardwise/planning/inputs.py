"""Moving a model's own inputs to its device, as FSDP's root does."""

import dataclasses
import operator
from collections.abc import MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from shardwise.containers import parts_of, rebuilt
from shardwise.planning.casting import Copy


def move_arguments(args: Any, kwargs: dict[str, Any], device: torch.device, copies: list[Copy]) -> Any:
    return moved(args, device, copies), {name: moved(value, device, copies) for name, value in kwargs.items()}


def moved(value: Any, device: torch.device, copies: list[Copy]) -> Any:
    """Whatever holds nothing to move is passed on as it is. Containers that the model could edit go into `copies`."""
    if isinstance(value, torch.Tensor):
        if value.device == device or value.is_meta:
            return value
        # CUDA has read pageable memory by the time it returns. Pinned memory it reads later, when it may have changed.
        safe = not torch.compiler.is_compiling() and value.is_cpu and not value.is_pinned()
        return value.to(device, non_blocking=safe)
    if isinstance(value, PackedSequence):
        return value.to(device=device)  # type: ignore[call-arg]  # Its batch sizes must stay on the CPU.
    if not (parts := parts_of(value)):
        return value
    if all(map(operator.is_, parts, given := [moved(part, device, copies) for part in parts])):
        return value
    result = rebuilt(value, given)
    if isinstance(value, list):
        copies.append(Copy(value, result, list(result)))
    elif isinstance(value, MutableMapping):
        copies.append(Copy(value, result, dict(result)))
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        copies.append(Copy(vars(value), vars(result), dict(vars(result))))
    return result
