"""Run a stage's forward pass again during backward, instead of keeping its activations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import _torch

Buffers = list[tuple[nn.Module, str, Tensor]]


def recomputed(layers: nn.Module, function: Callable[..., Any], tensors: list[Tensor]) -> Any:
    """`function(*tensors)`. The second run sees the buffers as the first found them, and does not change them."""
    found = [(m, name, buffer) for m in layers.modules() for name, buffer in m.named_buffers(recurse=False)]
    before = [(_torch.version(buffer), buffer.clone()) for _, _, buffer in found]
    changed: Buffers = []
    result = checkpoint(function, *tensors, use_reentrant=False, context_fn=lambda: (nullcontext(), _using(changed)))
    for (module, name, buffer), (version, copy) in zip(found, before, strict=True):
        edited = getattr(module, name) is not buffer or _torch.version(buffer) != version
        if edited or getattr(module, "track_running_stats", False):  # Normalisation kernels leave the version alone.
            changed.append((module, name, copy))
    return result


@contextmanager
def _using(buffers: Buffers) -> Iterator[None]:
    current = [(module, name, getattr(module, name)) for module, name, _ in buffers]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        yield
    finally:
        for module, name, buffer in current:
            setattr(module, name, buffer)
