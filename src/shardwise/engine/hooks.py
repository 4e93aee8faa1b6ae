"""Module hooks that put plain whole weights in place for the length of a call.

A unit's module does so for everything below it that is in no other unit. Each layer does so for its own weights when
no caller has, which covers methods other than `forward` and recomputation. The hooks find the engine through the
parameters and keep no state, so a deep copy works by itself, and an unpickled model is a plain one.
"""

import itertools
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise import _torch
from shardwise.comm.device import is_accelerator
from shardwise.engine import calls, saved, strays
from shardwise.engine.bucket import Slot
from shardwise.engine.calls import ModuleCall
from shardwise.engine.unit import Gathered, UnitWeights, written_in_forward
from shardwise.engine.weights import stand_in
from shardwise.errors import UnsupportedError
from shardwise.planning.casting import CastTo, Copy, cast_arguments, cast_results, choose_casts
from shardwise.planning.inputs import move_arguments
from shardwise.planning.units import Partition
from shardwise.tensor.parameter import ShardedParameter, sharded_part

Entry = tuple[dict[str, Any], str]  # a module's table of parameters, and a name in it

_keys = itertools.count()
# torch.compile guards on the ids of hooks. With ids of their own, equal blocks would each be compiled anew.
_SCOPE_ID, _CAST_ID, _MOVE_ID = -1, -2, -3


class Scope:
    def __init__(self, entries: list[Entry], is_unit: bool, cast_to: CastTo | None) -> None:
        self.entries, self.is_unit, self.cast_to = entries, is_unit, cast_to
        self.key = next(_keys)

    def attach(self, module: nn.Module, move_inputs: bool = False) -> None:
        if self.cast_to is not None:
            _torch.prepend_forward_pre_hook(module, _CAST_ID, self.cast_inputs, with_kwargs=True)
        if move_inputs:
            _torch.prepend_forward_pre_hook(module, _MOVE_ID, self.move_inputs, with_kwargs=True)
        enter, leave = (self.enter, self.leave) if self.is_unit else (self.enter_layer, self.leave_layer)
        _torch.prepend_forward_pre_hook(module, _SCOPE_ID, enter)
        _torch.add_final_forward_hook(module, _SCOPE_ID, leave)

    def cast_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        copies: list[Copy] = []
        assert self.cast_to is not None
        arguments = cast_arguments(module, args, kwargs, self.cast_to, copies)
        self._write_back(module, copies)
        return arguments

    def move_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        copies: list[Copy] = []
        arguments = move_arguments(args, kwargs, _device_of(module), copies)
        self._write_back(module, copies)
        return arguments

    def _write_back(self, module: nn.Module, copies: list[Copy]) -> None:
        if copies and (self.is_unit or not torch.compiler.is_compiling()):  # A compiled layer's call has no end here.
            self._write_back_at_end(module, copies)

    @_torch.never_compiled
    def _write_back_at_end(self, module: nn.Module, copies: list[Copy]) -> None:
        stack = calls.current.stack
        if not stack or stack[-1].module is not module:
            stack.append(ModuleCall(module, self.key))
        stack[-1].cleanups += [copy.write_back for copy in copies]

    def enter_layer(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():  # A graph break at every layer would undo the compiler's work.
            return
        if not (stack := calls.current.stack) or (
            self.entries and sharded_part(self.entries[0][0].get(self.entries[0][1])) is not None
        ):
            self.enter(module, args)
            return
        if (caller := stack[-1]).module is module:
            caller.reentries += 1
        if caller.streams is not None:
            caller.streams.add_current()

    def leave_layer(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and (stack := calls.current.stack) and stack[-1].module is module:
            self.leave(module, args, output)

    @_torch.never_compiled
    def enter(self, module: nn.Module, args: Any) -> None:
        stack = calls.current.stack
        if stack and stack[0].module is module:
            calls.unwind_abandoned(starting=1)
        if not stack and torch.is_grad_enabled():
            strays.check(module)
        stack.append(call := ModuleCall(module, self.key))
        install(call, self.entries, self.is_unit)

    @_torch.never_compiled
    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        stack = calls.current.stack
        for depth in reversed(range(len(stack))):
            if stack[depth].module is module:
                if stack[depth].reentries:
                    stack[depth].reentries -= 1
                else:
                    calls.unwind_to(depth)
                return


@_torch.never_compiled
def _device_of(module: nn.Module) -> torch.device:
    """Where it computes. An offloaded parameter is not there itself."""
    parameter = next(module.parameters())
    part = sharded_part(parameter)
    return parameter.device if part is None else part._shard.sharding.mesh.device


def install(call: ModuleCall, entries: list[Entry], in_unit: bool) -> None:
    """Put plain weights in place of the sharded ones among `entries`, until the call ends."""
    sharded = [(table, name, p) for table, name in entries if (p := sharded_part(table.get(name))) is not None]
    if not sharded:
        return
    if _torch.in_function_transform():
        raise UnsupportedError(
            "torch.func transforms cannot run through sharded weights. Use torch.autograd.grad, or run the transform "
            "inside `with shardwise.gathered(model):`"
        )
    call.entries = entries
    recording = torch.is_grad_enabled()
    wholes: dict[UnitWeights, Gathered] = {}
    placed: list[tuple[dict[str, Any], str, ShardedParameter, torch.Tensor]] = []
    call.cleanups.append(partial(_restore, placed))
    for table, name, parameter in sharded:
        slot: Slot = parameter._slot  # type: ignore[assignment]
        bucket = slot.bucket
        if (weights := bucket.unit.working) not in wholes:
            wholes[weights] = _hold(call, weights, recording)
        whole = slot.view_in(wholes[weights].flats[bucket])
        if (held := table[name]) is parameter:
            table[name] = stand_in(parameter, whole, recording)
        else:
            table[name] = held.around(partial(stand_in, parameter, whole, recording))
        placed.append((table, name, held, table[name]))
    if recording and saved.push_hooks(in_unit, bucket.sharding.settings.parking):
        call.cleanups.append(_torch.pop_saved_tensor_hooks)


def _hold(call: ModuleCall, weights: UnitWeights, recording: bool) -> Gathered:
    sharding = weights.sharding
    whole = sharding.scheduler.unshard(weights)
    weights.pin(whole)
    call.streams = sharding.mesh.user_streams
    if recording and call.streams is not None and sharding.settings.host_memory is not None:
        # Gradients for the host would arrive on another of autograd's threads, in an order that differs by run.
        torch.autograd.set_multithreading_enabled(False)
    versions = [_torch.version(flat) for flat in whole.flats.values()]
    call.cleanups.append(partial(_release, weights, whole, versions))
    if (
        recording
        and sharding.settings.precision.compute is None
        and torch.is_autocast_enabled(sharding.mesh.device.type)
    ):
        sharding.warn_once(
            "torch.autocast keeps a 16-bit copy of every whole weight until backward. "
            'To avoid that, use shardwise.shard(model, precision="bf16") in its place'
        )
    return whole


def _release(weights: UnitWeights, whole: Gathered, versions: list[int]) -> None:
    if (streams := weights.sharding.mesh.user_streams) is not None:
        streams.join()
    weights.unpin()
    if versions != [_torch.version(flat) for flat in whole.flats.values()]:
        weights.sharding.scheduler.reshard_last()
        if not weights.pins:
            weights.whole = None
        for bucket in whole.flats:
            weights.sharding.transport.undo_stray_writes(bucket.flat)
        raise written_in_forward(f"a weight of {weights.unit.label}")


def _restore(placed: list[tuple[dict[str, Any], str, ShardedParameter, torch.Tensor]]) -> None:
    replaced = None
    for table, name, parameter, weight in placed:
        if table.get(name) is not weight:
            replaced = name
        table[name] = parameter
    if replaced is not None:
        raise written_in_forward(f"a module's {replaced}")


def _refresh_cached_weights(module: nn.Module, args: Any, output: Any) -> None:
    if calls.current.stack:
        calls.current.stack[-1].cleanups.insert(0, partial(_torch.refresh_cached_weights, module))
    else:
        _torch.refresh_cached_weights(module)


def _leave_weights_in_place() -> None:
    """On CUDA, a recurrent layer would move its weights into a buffer of cuDNN's."""


def _keep_parameters(
    table: dict[str, Any], state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    """`load_state_dict(assign=True)` would put plain parameters in place of the sharded ones."""
    sharded = {name: parameter for name, parameter in table.items() if isinstance(parameter, ShardedParameter)}
    if sharded and metadata.pop("assign_to_params_buffers", False):
        for name, parameter in sharded.items():
            value = state.get(prefix + name)
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dtype != parameter.dtype:
                parameter.data = value.to(parameter.device)


def _raise_faults(module: nn.Module, unmatched: Any) -> None:
    """`load_state_dict` catches what `copy_` raises, and would report it as a mismatch of shapes."""
    for parameter in module.parameters(recurse=False):
        if isinstance(parameter, ShardedParameter):
            parameter._shard.sharding.group.watchdog.check()


def _unwind_before_saving(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    calls.unwind_abandoned()


def attach_hooks(
    model: nn.Module,
    partition: Partition,
    compute: torch.dtype | None,
    ignored: Collection[torch.Tensor],
    device: torch.device,
) -> None:
    """Hook every unit, every layer with weights, and every module through which a call could reach a unit."""
    units = set(partition.modules)
    casts = {} if compute is None else choose_casts(model, partition.gathers, ignored, compute)
    for module in model.modules():
        table = _torch.own_parameters(module)
        own: list[Entry] = [(table, name) for name, value in table.items() if sharded_part(value) is not None]
        cast_to = casts.get(module)
        if cast_to == "own" and compute is not None:
            cast_results(module, compute)
        if module in partition.gathers:
            entries = [(_torch.own_parameters(owner), name) for owner, name in partition.gathers[module]]
            scope = Scope(entries, is_unit=True, cast_to=cast_to)
        elif own or cast_to is not None or not units.isdisjoint(module.modules()):
            scope = Scope(own, is_unit=False, cast_to=cast_to)
        else:
            continue
        scope.attach(module, move_inputs=module is model and is_accelerator(device))
        if own:
            _torch.before_load_state_dict(module, partial(_keep_parameters, table))
            module.register_load_state_dict_post_hook(_raise_faults)
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_weights_in_place
            _torch.refresh_cached_weights(module)
            module.register_forward_hook(_refresh_cached_weights, always_call=True)
    model.register_state_dict_pre_hook(_unwind_before_saving)
