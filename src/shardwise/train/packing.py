"""Attention over sequences that lie end to end in one row.

One mask for the whole row would cost the square of its length. So each sequence gets the mask that it would get
alone, which is usually none, and a call of its own to the usual kernel. Outside `apart`, nothing changes.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_lengths: ContextVar[list[int] | None] = ContextVar("lengths", default=None)


@contextlib.contextmanager
def apart(lengths: list[int] | None) -> Iterator[None]:
    """Models that are called here take their row to be sequences of these lengths."""
    AttentionMaskInterface.register("sdpa", _make_mask)
    AttentionInterface.register("sdpa", _attend)
    token = _lengths.set(lengths)
    try:
        yield
    finally:
        _lengths.reset(token)


@dataclass(frozen=True)
class _Masks:
    """Takes the mask's place among each layer's arguments, where recomputation finds it again."""

    lengths: list[int]
    masks: list[Tensor | None]


def _make_mask(*args: Any, **kwargs: Any) -> Any:
    if (lengths := _lengths.get()) is None:
        return sdpa_mask(*args, **kwargs)

    def alone(length: int) -> Tensor | None:
        kwargs.update(q_length=length, kv_length=length, attention_mask=None)
        return sdpa_mask(*args, **kwargs)

    return _Masks(lengths, list(map(alone, lengths)))


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    if not isinstance(attention_mask, _Masks):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    pieces = (
        tensor.split(attention_mask.lengths, dim=2) for tensor in (query, key, value)
    )  # [1, heads, tokens, width]
    calls = zip(*pieces, attention_mask.masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *call, **kwargs)[0] for call in calls], dim=1), None
