"""The plain weights that modules see during forward."""

from typing import Any

import torch

from shardwise import _torch
from shardwise.engine.unit import written_in_forward
from shardwise.tensor.parameter import ShardedParameter, user_attributes
from shardwise.tensor.sharded import unflatten


class GatheredWeight(torch.Tensor):
    """A plain tensor, except that `.grad` is the parameter's, and that a write through `.data` cannot go unnoticed."""

    _parameter: ShardedParameter

    __torch_function__ = _torch.NO_TORCH_FUNCTION
    _is_param = True  # So isinstance(weight, nn.Parameter) holds, which torch.compile needs of a subclass.

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.data_ptr(), value.shape, value.stride()) != (self.data_ptr(), self.shape, self.stride()):
            raise written_in_forward(self._parameter._shard.label)

    @property
    def grad(self) -> torch.Tensor | None:
        return None if _torch.compiler_is_inspecting() else self._parameter.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self._parameter.grad = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


class _StandIn(torch.autograd.Function):
    """Gives the gathered weight's gradient to the sharded parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.offloaded = parameter.is_cpu and not whole.is_cpu
        # Otherwise gradients would pile up until the end of the unit's backward.
        _torch.run_first_in_backward(ctx)
        return _torch.as_subclass(GatheredWeight, whole)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        (gradient,) = gradients
        # Autograd wants a gradient where its parameter says that it is.
        return gradient.cpu() if ctx.offloaded and gradient is not None else gradient, None


_stand_in = _torch.bare_apply(_StandIn)


def stand_in(parameter: ShardedParameter, whole: torch.Tensor, recording: bool) -> torch.Tensor:
    """`whole` is the parameter's row-major view of a gathered buffer."""
    if not parameter.is_contiguous():
        whole = unflatten(whole.view(-1), parameter.shape, parameter.stride())
    if recording and parameter.requires_grad:
        weight = _stand_in(parameter, whole)
    else:
        weight = _torch.as_subclass(GatheredWeight, whole)
    weight._parameter = parameter  # type: ignore[attr-defined]
    if attributes := user_attributes(parameter):
        vars(weight).update(attributes)
    return weight
