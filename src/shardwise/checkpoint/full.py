"""Whole, plain state dicts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer


def full_state_dict(model_or_optimizer: nn.Module | Optimizer, *, rank0_only: bool = False) -> dict[str, Any]:
    """Return the state dict in torch's own layout, as plain CPU tensors that share no memory with the original."""
    keep = not (rank0_only and dist.is_initialized() and dist.get_rank() != 0)

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            tensor = whole(value)
            return tensor.to("cpu", copy=True) if keep else None
        if isinstance(value, dict):
            return {key: copy(item) for key, item in value.items()}
        return type(value)(map(copy, value)) if type(value) in (list, tuple) else value

    state: dict[str, Any] = copy(model_or_optimizer.state_dict())
    return state if keep else {}


def whole(tensor: Any) -> torch.Tensor:
    result: torch.Tensor = tensor.full() if hasattr(tensor, "full") else tensor.detach()
    return result
