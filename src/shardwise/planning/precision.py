"""The dtypes in which a model computes and communicates."""

from dataclasses import dataclass
from typing import Literal

import torch

from shardwise.errors import UsageError

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, kw_only=True)
class Precision:
    """Mixed precision. The stored weights, their gradients and the optimizer keep their own dtype.

    Attributes:
        compute: Weights are gathered in this dtype, and floating inputs are cast to it. Default: the stored dtype.
        reduce: Gradients are summed over ranks in this dtype. Default: float32, or the stored dtype if wider.
        buffers: Floating buffers are converted to this dtype. Default: they are left alone.

    BatchNorm's weights and statistics are exempt.
    """

    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None
    buffers: torch.dtype | None = None

    def __post_init__(self) -> None:
        for name, dtype in vars(self).items():
            if dtype is not None and dtype not in _FLOATS:
                raise UsageError(f"Precision({name}={dtype!r}): expected one of {', '.join(map(str, _FLOATS))}")


PrecisionLike = Precision | Literal["bf16", "fp16"] | None


def resolve_precision(precision: PrecisionLike | str) -> Precision:
    if precision is None or isinstance(precision, Precision):
        return precision or Precision()
    if precision not in ("bf16", "fp16"):
        raise UsageError(f'precision={precision!r}: expected "bf16", "fp16" or a shardwise.Precision')
    return Precision(compute=torch.bfloat16 if precision == "bf16" else torch.float16)


def compute_dtype(precision: Precision, stored: torch.dtype, exempt: bool) -> torch.dtype:
    return precision.compute if precision.compute is not None and stored in _FLOATS and not exempt else stored


def reduce_dtype(precision: Precision, stored: torch.dtype, exempt: bool) -> torch.dtype:
    if stored not in _FLOATS:
        return stored
    if precision.reduce is not None and not exempt:
        return precision.reduce
    return torch.promote_types(stored, torch.float32)
