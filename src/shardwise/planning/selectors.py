"""Selectors, by which users point at modules and parameters: classes, name globs, instances and predicates."""

import difflib
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from shardwise.errors import UsageError

Selector = type[nn.Module] | str | nn.Module | nn.Parameter | Callable[[nn.Module], bool]
Selectors = Selector | Iterable[Selector]


def as_list(selectors: Any) -> list[Any]:
    single = isinstance(selectors, str | nn.Module | nn.Parameter) or not isinstance(selectors, Iterable)
    return [selectors] if single else list(selectors)


def select_modules(model: nn.Module, selectors: Selectors, option: str) -> list[nn.Module]:
    """The modules that any selector matches, in the model's order. A selector that matches nothing is an error."""
    named = list(model.named_modules(remove_duplicate=False))
    chosen: set[nn.Module] = set()
    for selector in as_list(selectors):
        if not (found := _matching_modules(named, selector, option)):
            raise _no_match(named, [name for name, _ in named], selector, option)
        chosen.update(found)
    return [module for module in model.modules() if module in chosen]


def select_parameters(model: nn.Module, selectors: Selectors, option: str) -> set[nn.Parameter]:
    """Parameters that are matched themselves, by name or instance, or that lie in a matched module."""
    modules = list(model.named_modules(remove_duplicate=False))
    named = list(model.named_parameters(remove_duplicate=False))
    chosen: set[nn.Parameter] = set()
    for selector in as_list(selectors):
        found = {p for name, p in named if p is selector or (isinstance(selector, str) and fnmatchcase(name, selector))}
        if not isinstance(selector, nn.Parameter):
            found.update(p for module in _matching_modules(modules, selector, option) for p in module.parameters())
        if not found:
            raise _no_match(modules, [name for name, _ in (*modules, *named)], selector, option)
        chosen |= found
    return chosen


def _matching_modules(named: list[tuple[str, nn.Module]], selector: Any, option: str) -> list[nn.Module]:
    if isinstance(selector, str):
        # A star also matches dots, but "layers.*" means the layers, and not everything inside them too.
        names = {name for name, _ in named if name and fnmatchcase(name, selector)}
        return [module for name, module in named if name in names and names.isdisjoint(_ancestors(name))]
    if isinstance(selector, type):
        return [module for _, module in named if isinstance(module, selector)]
    if isinstance(selector, nn.Module):
        return [module for _, module in named if module is selector]
    if callable(selector):
        return [module for _, module in named if selector(module)]
    raise UsageError(f"{option}= takes module classes, name globs, modules or a predicate, but got {selector!r}")


def _ancestors(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "."]


def _no_match(modules: list[tuple[str, nn.Module]], names: list[str], selector: Any, option: str) -> UsageError:
    classes = sorted({type(module).__name__ for _, module in modules})
    if isinstance(selector, str):
        if selector in classes:
            return UsageError(f"{option}={selector!r} matches no name. To choose by class, pass the class itself")
        what, wanted, candidates = repr(selector), selector, [name for name in names if name]
    else:
        kind = selector if isinstance(selector, type) else type(selector)
        wanted, candidates = kind.__name__, classes
        instance = isinstance(selector, nn.Module | nn.Parameter)
        what = f"<this {wanted}>" if instance else getattr(selector, "__name__", repr(selector))
    near = difflib.get_close_matches(wanted, candidates, n=5, cutoff=0.4) or candidates[:5]
    return UsageError(f"{option}={what} matches nothing in the model. Nearest: {', '.join(near)}")
