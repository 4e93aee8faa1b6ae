"""AdaScale (Johnson et al., 2020): scale the learning rate by what a larger batch is measured to be worth.

With g_1 .. g_n the micro-batch gradients of all ranks, and S the scale:

    variance = S / (n - 1) * (mean |g_i|^2 - |mean g_i|^2)
    signal   = |mean g_i|^2 - variance / S
    gain     = (variance + signal) / (variance / S + signal)

Hooks see each g_i before it is reduced. Their mean is read from `.grad` at the step, each rank measuring its own piece.
By then the gradients may have been clipped or unscaled, so a small linear *sketch* is taken of both: the ratio of the
two sketches is the factor that was applied.
"""

import math
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from shardwise.comm.group import RankGroup
from shardwise.errors import UnsupportedError, UsageError
from shardwise.tensor.pieces import group_of, piece_of
from shardwise.tensor.sharded import ShardedTensor

_SKETCH = 31  # A prime, so that the sums cut across rows and columns, whose gradients may add up to zero.
_MIN_VARIANCE = 1e-6
_MIN_FIT = 0.999
_KEY = "adascale"
PIPELINE_MARK = "_shardwise_in_pipeline"  # An attribute of the parameters of a pipeline stage.


@dataclass(frozen=True)
class _Averages:
    """One parameter group's moving averages. They are stored in the group, so any checkpoint carries them."""

    signal: float = 1.0
    variance: float = 0.0
    count: int = 0
    weight: float = 0.0  # What the moving average's weights add up to so far.

    def including(self, signal: float, variance: float, smoothing: float, debias: bool) -> "_Averages":
        count, weight = self.count + 1, smoothing * self.weight + 1 - smoothing
        share = (1 - smoothing) / weight if debias else max(1 / count, 1 - smoothing)
        return _Averages(
            (1 - share) * self.signal + share * signal, (1 - share) * self.variance + share * variance, count, weight
        )


class AdaScale(Optimizer):
    """Wraps `optimizer`, and multiplies each group's learning rate by its gain for the length of each step.

    Args:
        scale: How many times larger a step's batch is than the one that the learning rate was tuned for. By default
            the number of ranks times `num_gradients_to_accumulate`.
        smoothing: The moving averages' decay, in [0, 1). By default 1 - n/1000 for n micro-batches a step.
        num_gradients_to_accumulate: Backward passes on each rank for each step.
        debias_ewma: Correct the averages for starting at zero. Otherwise they start as a plain mean.
        process_group: The data-parallel ranks of a model that Shardwise did not shard. By default all ranks.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        scale: float | None = None,
        smoothing: float | None = None,
        num_gradients_to_accumulate: int = 1,
        debias_ewma: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        # Optimizer.__init__ is left out: the groups, the state and the hooks are the wrapped optimizer's.
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, AdaScale):
            raise UsageError(f"AdaScale wraps a torch optimizer, once. It was given a {type(optimizer).__name__}.")
        if smoothing is not None and not 0 <= smoothing < 1:
            raise UsageError(f"smoothing must be at least 0 and less than 1, not {smoothing!r}.")
        self.optimizer = optimizer
        self._meter = _Meter(optimizer, process_group)
        self._smoothing, self._debias = smoothing, debias_ewma
        self._scale = None if scale is None else _checked_scale(scale)
        self.set_num_gradients_to_accumulate(num_gradients_to_accumulate)
        self._meter.reset()

    @property
    def scale(self) -> float:
        return self._scale or float(self._meter.ranks * self._accumulate)

    @property
    def smoothing(self) -> float:
        default = max(1 - self._meter.ranks * self._accumulate / 1000, 0.0)
        return default if self._smoothing is None else self._smoothing

    def gain(self, group: int | None = None) -> float:
        """How many steps of the small batch one step is worth: between 1 and `scale`, and the same on every rank.

        It is for one parameter group, or for all together. Between a step's last backward pass and `step()` it
        includes that step, and every rank must call it. At any other time it is local.
        """
        averages = self._measured() if self._meter.passes >= self._accumulate else self._stored()
        return self._gain(averages if group is None else [averages[group]])

    def set_scale(self, scale: float, update_estimate: bool = True) -> None:
        """Change `scale` between steps. `update_estimate` multiplies the averaged variance by old scale / new scale."""
        scale = _checked_scale(scale)
        self._check_between_steps("set_scale")
        if update_estimate:
            self._store([replace(old, variance=old.variance * self.scale / scale) for old in self._stored()])
        self._scale = scale

    def set_num_gradients_to_accumulate(self, count: int) -> None:
        """Change the accumulation between steps. `scale` and `smoothing` follow it, unless they were given."""
        if type(count) is not int or count < 1:
            raise UsageError(f"num_gradients_to_accumulate must be a whole number, 1 or more, not {count!r}.")
        self._check_between_steps("set_num_gradients_to_accumulate")
        self._accumulate = count

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        averages = self._measured()
        rates = [group["lr"] for group in self.param_groups]
        try:
            for group, rate, average in zip(self.param_groups, rates, averages, strict=True):
                group["lr"] = rate * self._gain([average])
            self.optimizer.step()
        finally:
            for group, rate in zip(self.param_groups, rates, strict=True):
                group["lr"] = rate
        self._store(averages)
        self._meter.reset()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)
        self._meter.reset()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_between_steps("add_param_group")
        self.optimizer.add_param_group(param_group)
        self._meter.reset()

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self._meter.reset()

    def __getattr__(self, name: str) -> Any:
        # Looked up each time, because load_state_dict replaces them. `_optimizer_*` are torch's tables of hooks.
        if name in ("param_groups", "state", "defaults") or name.startswith("_optimizer_"):
            return getattr(self.optimizer, name)
        raise AttributeError(f"'AdaScale' object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        raise UnsupportedError("AdaScale cannot be pickled or copied. Use its state_dict().")

    def _check_between_steps(self, method: str) -> None:
        if self._meter.passes:
            raise UsageError(f"{method} was called after backward. Call it after step() or zero_grad().")

    def _stored(self) -> list[_Averages]:
        return [_Averages(**group.get(_KEY, {})) for group in self.param_groups]

    def _store(self, averages: list[_Averages]) -> None:
        for group, average in zip(self.param_groups, averages, strict=True):
            group[_KEY] = asdict(average)

    def _measured(self) -> list[_Averages]:
        averages = self._stored()
        for index, reading in enumerate(self._meter.read()):
            if reading is not None:
                variance = self.scale * reading.variance_of_mean
                signal = max(reading.square_of_mean - reading.variance_of_mean, 0.0)
                averages[index] = averages[index].including(
                    signal, max(variance, _MIN_VARIANCE), self.smoothing, self._debias
                )
        return averages

    def _gain(self, averages: list[_Averages]) -> float:
        # A group that was never measured, such as a frozen one, says nothing about the others.
        signal = sum(average.signal for average in averages if average.count)
        variance = sum(average.variance for average in averages if average.count)
        return (variance + signal) / (variance / self.scale + signal) if variance else 1.0


def _checked_scale(scale: float) -> float:
    if not 1 <= scale < math.inf:
        raise UsageError(f"scale must be a finite number, 1 or more, not {scale!r}.")
    return float(scale)


@dataclass(frozen=True)
class _Reading:
    square_of_mean: float
    variance_of_mean: float


class _Meter:
    """Measures the gradients of one step, for each parameter group."""

    def __init__(self, optimizer: Optimizer, process_group: dist.ProcessGroup | None) -> None:
        self._optimizer, self._process_group = optimizer, process_group
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._calls: Counter[int] = Counter()
        self._sums: dict[int, Tensor] = {}  # A summary of the micro-batch gradients of each parameter, by its id.
        self._readings: list[_Reading | None] | None = None
        self._own_group: RankGroup | None = None
        self._held = ExitStack()  # The group stays open until this is collected.
        weakref.finalize(self, _remove_hooks, self._hooks)

    @property
    def passes(self) -> int:
        """Backward passes on this rank since the last reset."""
        return max(self._calls.values(), default=0)

    @property
    def ranks(self) -> int:
        if (group := self._sharded_group()) is not None:
            return group.size
        return dist.get_world_size(self._process_group) if dist.is_initialized() else 1

    def reset(self) -> None:
        self._calls.clear()
        self._sums.clear()
        self._readings = None
        for parameter in self._parameters():
            if hasattr(parameter, PIPELINE_MARK):
                raise UnsupportedError("AdaScale cannot measure a pipeline. Use the plain optimizer there.")
            if parameter.requires_grad and parameter not in self._hooks:
                self._hooks[parameter] = parameter.register_hook(partial(_observe, weakref.ref(self), id(parameter)))

    def observe(self, key: int, gradient: Tensor) -> None:
        self._calls[key] += 1
        self._sums[key] = _summary(gradient) + self._sums.get(key, 0)
        self._readings = None

    def read(self) -> list[_Reading | None]:
        """One exchange among the ranks, unless nothing has happened since the last."""
        if self._readings is None:
            groups = [self._summaries(group["params"]) for group in self._optimizer.param_groups]
            size = sum(parameter.numel() for parameter in self._parameters())
            reports = self._group().share("AdaScale", [size, self.passes, groups])
            sizes, passes, summaries = zip(*reports, strict=True)
            if len(set(sizes)) > 1:
                raise UsageError("AdaScale needs every rank to hold the same model. Pass process_group=.")
            totals = torch.tensor(summaries, dtype=torch.float64, device="cpu").sum(0)
            self._readings = [_reading(parts, reduced, sum(passes), len(reports)) for parts, reduced in totals]
        return self._readings

    def _summaries(self, parameters: list[Tensor]) -> list[list[float]]:
        """This rank's share of two summaries: of the micro-batch gradients, and of the reduced gradient."""
        parts, reduced = [], []
        ranks, sharded = self.ranks, self._sharded_group() is not None
        for parameter in parameters:
            # The plain parameters of a sharded model differ by rank, and have no mean.
            if parameter not in self._hooks or (sharded and not isinstance(parameter, ShardedTensor)):
                continue
            if id(parameter) in self._sums:
                parts.append(self._sums[id(parameter)])
            if (gradient := parameter.grad) is None:
                continue
            if (piece := piece_of(gradient)) is None:
                reduced.append(_summary(gradient) / ranks)
            elif piece.primary:
                reduced.append(_summary(piece.data, piece.start))
        return [_total(parts), _total(reduced)]

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _sharded_group(self) -> RankGroup | None:
        return next((group_of(p) for p in self._parameters() if isinstance(p, ShardedTensor)), None)

    def _group(self) -> RankGroup:
        if (group := self._sharded_group()) is not None:
            return group
        if self._own_group is None:
            ranks = None if self._process_group is None else dist.get_process_group_ranks(self._process_group)
            self._own_group = self._held.enter_context(RankGroup.join(ranks))
        return self._own_group


def _observe(meter: "weakref.ref[_Meter]", key: int, gradient: Tensor | None) -> None:
    # The reference is weak so that an AdaScale that is dropped stops measuring.
    if (alive := meter()) is not None and gradient is not None:
        alive.observe(key, gradient)


def _remove_hooks(hooks: dict[Tensor, RemovableHandle]) -> None:
    for hook in hooks.values():
        hook.remove()


def _summary(values: Tensor, start: int = 0) -> Tensor:
    """The squared norm of `values`, then their sketch: the sums of every `_SKETCH`-th element, from each offset.

    `start` is where they lie in the whole tensor, so that the summaries of its pieces add up to its own.
    """
    flat = values.detach().to_dense().reshape(-1)
    dtype = torch.promote_types(flat.dtype, torch.float32)
    even = len(flat) - len(flat) % _SKETCH
    sketch = flat[:even].view(-1, _SKETCH).sum(0, dtype=dtype)
    sketch[: len(flat) - even] += flat[even:]
    square = torch.linalg.vector_norm(flat, dtype=dtype).square()
    return torch.cat([square[None], sketch.real.roll(start)])


def _total(summaries: list[Tensor]) -> list[float]:
    if not summaries:
        return [0.0] * (1 + _SKETCH)
    return torch.stack([summary.to(summaries[0].device) for summary in summaries]).cpu().double().sum(0).tolist()


def _reading(parts: Tensor, reduced: Tensor, count: int, ranks: int) -> _Reading | None:
    """What `count` micro-batch gradients show. None if they are too few, all zero or have overflowed."""
    if count < 2 or parts[0] == 0 or not (parts.isfinite().all() and reduced.isfinite().all()):
        return None
    factor = _factor(parts[1:] / ranks, reduced[1:])
    if factor is None:
        warnings.warn(
            "AdaScale is keeping its last gain: the gradients are not a multiple of what backward produced. Call "
            "gain() before editing them, and clear them with this optimizer's zero_grad().",
            stacklevel=1,
        )
        return None
    square_of_mean = float(reduced[0]) * (ranks / count / factor) ** 2
    return _Reading(square_of_mean, (float(parts[0]) / count - square_of_mean) / (count - 1))


def _factor(before: Tensor, after: Tensor) -> float | None:
    """The number that `before` was multiplied by to give `after`, if there is one."""
    if not before.any() and not after.any():
        return 1.0
    overlap = before @ after
    return float(overlap / (before @ before)) if overlap > _MIN_FIT * before.norm() * after.norm() else None
