"""Elementwise, foreach and fused operators run on this rank's range, with no communication."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise.tensor.gather import gather_and_run, run_on_stand_ins
from shardwise.tensor.operands import Call, lines_up, map_tensors, plain
from shardwise.tensor.sharded import ShardedTensor


def elementwise(call: Call) -> Any:
    written = call.written()
    if (target := _target(call.tensors(), written)) is None:
        return run_on_stand_ins(call) if call.operator.name.endswith("_like") else gather_and_run(call)
    stride = None
    if (memory_format := call.kwargs.get("memory_format")) is not None:
        call = call._replace(kwargs={**call.kwargs, "memory_format": None})
        if memory_format != torch.preserve_format:
            stride = torch.empty(target.shape, device="meta", memory_format=memory_format).stride()
    result = call.run(lambda tensor: _local(tensor, target, call.operator.name))
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    return map_tensors(lambda local: _wrap(local, target, stride), result)


def random_like(call: Call) -> torch.Tensor:
    """Draw the whole tensor, so that the values and the generator are what they would be in one process."""
    target, whole = call.args[0], run_on_stand_ins(call)
    if target._view is not None:
        return whole  # type: ignore[no-any-return]
    sharding, doing = target._shard.sharding, f"running {call.operator.name}"
    sharding.barriers.confirm(doing)
    local = target._shard.own_part(sharding.mesh.broadcast(whole, doing)).to(whole.device, copy=True)
    return target._like(local, whole.stride())  # type: ignore[no-any-return]


def foreach(call: Call) -> Any:
    """One local call for all rows that line up. A row is the tensors at one index of the operator's lists."""
    operator = call.operator
    count = len(call.args[0])
    # Step counters are scalars that each rank keeps whole.
    positions = [
        i for i, value in enumerate(call.args) if _is_column(value) and operator.parameters[i] != "state_steps"
    ]
    columns = [call.args[i] for i in positions]
    written = [call.args[i] for i in positions if i in operator.written]
    kept: list[int] = []
    targets: list[ShardedTensor | None] = []
    local_rows: list[Sequence[torch.Tensor]] = []
    results: list[Any] = [None] * count
    for index, row in enumerate(zip(*columns, strict=True)):
        target = row[0]
        if not (type(target) is not torch.Tensor and target.ndim and _all_line_up(row)):
            if not any(isinstance(tensor, ShardedTensor) for tensor in row):
                target = None
            elif (target := _target(row, [column[index] for column in written])) is None:
                results[index] = gather_and_run(rows_of(call, [index]))
                continue
            local_row = row if target is None else [_local(tensor, target, operator.name) for tensor in row]
        else:
            local_row = [tensor._shard.local for tensor in row]
        if not written or local_row[0].numel() or operator.name.startswith("_fused_adagrad"):
            kept.append(index)
            targets.append(target)
            local_rows.append(local_row)
    if kept:
        args = list(rows_of(call, kept).args)
        for position, column in zip(positions, zip(*local_rows, strict=True), strict=True):
            args[position] = list(column)
        args = [plain(value, operator.name) if isinstance(value, ShardedTensor) else value for value in args]
        outputs = operator.func(*args, **call.kwargs)
        for index, target, output in zip(kept, targets, outputs or (), strict=False):
            results[index] = [output if target is None else _wrap(output, target, None)]
    return None if operator.written else [result[0] for result in results]


def unscale(call: Call) -> None:
    """GradScaler's check. An overflow in any rank's range must make every rank skip the step."""
    foreach(call)
    found, sharding = call.argument("found_inf"), call.sharded()[0]._shard.sharding
    sharding.barriers.confirm("checking gradients for overflow")
    found.copy_(sharding.mesh.exchange(found, "checking gradients for overflow").amax(0))


def rows_of(call: Call, indices: list[int]) -> Call:
    """A foreach call on some of its rows."""
    count = len(call.args[0])
    if len(indices) == count:
        return call

    def select(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == count:
            return [value[index] for index in indices]
        return value[indices] if name == "scalars" else value

    return call._replace(args=tuple(map(select, call.operator.parameters, call.args)))


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def _all_line_up(row: Sequence[Any]) -> bool:
    """The usual case, decided quickly: tensors that were made from one another share their placement object."""
    try:
        placement, shape = row[0]._shard.placement, row[0].shape
        return all(t._shard.placement is placement and t._view is None and t.shape == shape for t in row)
    except AttributeError:
        return False


def _target(tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> ShardedTensor | None:
    """The operand whose ranges the result has, if the operation can be done range by range."""
    for candidate in written[:1] or tensors:
        if (
            isinstance(candidate, ShardedTensor)
            and candidate._view is None
            and all(lines_up(tensor, candidate) for tensor in written[1:])
            and all(_broadcasts_to(tensor.shape, candidate.shape) for tensor in tensors)
        ):
            return candidate
    return None


def _broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    if shape == target:
        return True
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def _local(tensor: torch.Tensor, target: ShardedTensor, name: str) -> torch.Tensor:
    """The elements of `tensor` that meet this rank's range of `target`."""
    if isinstance(tensor, ShardedTensor) and (tensor is target or lines_up(tensor, target)):
        local = tensor._shard.local
        if tensor.ndim:
            return local
        # A scalar stays 0-D, since that decides type promotion. Ranks that do not own it compute on a stand-in.
        return local.view(()) if local.numel() else local.new_ones(())
    whole = plain(tensor, f"{name} got tensors that are sharded differently")
    return target._shard.own_part(whole.expand(target.shape)) if whole.ndim else whole


def _wrap(local: torch.Tensor, target: ShardedTensor, stride: Sequence[int] | None) -> ShardedTensor:
    if not target.ndim:
        local = local.view(1)[: target._shard.local.numel()]
    return target._like(local, stride)
