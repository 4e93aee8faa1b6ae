"""Which modules drop their activations in forward, and compute them again in backward."""

import math

from torch import nn

from shardwise.errors import UsageError
from shardwise.planning.selectors import Selectors, select_modules

Recompute = bool | float | Selectors | None


def choose_recomputed(model: nn.Module, unit_modules: list[nn.Module], recompute: Recompute) -> list[nn.Module]:
    if recompute is None or recompute is False:
        return []
    if not isinstance(recompute, int | float):
        return _outermost(select_modules(model, recompute, "recompute"))
    if not 0 <= recompute <= 1:
        raise UsageError(f"recompute={recompute!r}: a fraction of the units must be between 0 and 1")
    # A single layer, such as an embedding or a head, keeps only its input anyway.
    blocks = [module for module in _outermost(unit_modules) if next(module.children(), None) is not None]
    blocks = blocks or unit_modules or [model]
    # The first ones, since the last ones' activations are freed soonest.
    return blocks[: math.ceil(round(recompute * len(blocks), 6))]


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if module not in inner]
