"""Run a stage's forward pass again during backward, instead of keeping its activations."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise.planning.recompute import FirstRun, call_recomputed


def recomputed(layers: nn.Module, function: Callable[..., Any], tensors: list[Tensor]) -> Any:
    """`function(*tensors)`. The second run sees the buffers as the first found them, and does not change them."""
    first = FirstRun(layers)
    result = call_recomputed(function, tuple(tensors), {}, first.again)
    first.end()
    return result
