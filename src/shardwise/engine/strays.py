"""Finds parameters that joined a model after it was sharded. Each rank would train its own copy of them."""

import functools
import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from shardwise import _torch
from shardwise.engine.optimizer import ignored
from shardwise.errors import UnsupportedError
from shardwise.tensor.parameter import sharded_part

_IGNORED = "_shardwise_ignored"  # on the module, so that deep copies have it too

# What was found in each module. Any registration, anywhere, empties this.
_found: weakref.WeakKeyDictionary[nn.Module, list[tuple[str, nn.Parameter]]] = weakref.WeakKeyDictionary()


def mark_ignored(model: nn.Module, parameters: set[nn.Parameter]) -> None:
    for module in model.modules():
        if names := {name for name, parameter in _torch.own_parameters(module).items() if parameter in parameters}:
            vars(module)[_IGNORED] = names
    ignored.update(dict.fromkeys(parameters))
    _watch_registrations()


def check(model: nn.Module) -> None:
    if (strays := _found.get(model)) is None:
        strays = _found[model] = _search(model)
    for name, parameter in strays:
        if parameter.requires_grad and sharded_part(parameter) is None:
            raise UnsupportedError(
                f"{name} was added to the model after shard(), so its gradient would not be averaged. "
                "Add it before shard(), or shard the new module too"
            )


def _search(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    strays, any_sharded = [], False
    for prefix, module in model.named_modules():
        for name, parameter in _torch.own_parameters(module).items():
            if sharded_part(parameter) is not None:
                any_sharded = True
            elif name in vars(module).get(_IGNORED, ()):
                ignored[parameter] = None
            elif issubclass(type(parameter), nn.Parameter) and parameter not in ignored:
                strays.append((f"{prefix}.{name}".lstrip("."), parameter))
    return strays if any_sharded else []


@functools.cache
def _watch_registrations() -> None:
    def forget(*registration: Any) -> None:
        _found.clear()

    register_module_parameter_registration_hook(forget)
    register_module_module_registration_hook(forget)
