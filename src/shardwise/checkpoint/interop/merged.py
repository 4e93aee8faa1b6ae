"""A peft model as `merge_and_unload` would leave it, computed a layer at a time. The model itself is not changed."""

import copy
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import nn

from shardwise import _torch
from shardwise.checkpoint.entries import unwrap
from shardwise.checkpoint.full import wholes
from shardwise.checkpoint.interop.hub_classes import base_of, is_transformers_model
from shardwise.errors import UnsupportedError


class Merged:
    """`outline` is the model without adapters. It has the real tensors, but blanks for those that `read` computes."""

    def __init__(self, model: nn.Module) -> None:
        _check_mergeable(unwrap(model))
        self._layer_of: dict[torch.Tensor, nn.Module] = {}
        self._names: dict[torch.Tensor, str] = {}
        self.outline = self._outline(base_of(model))
        vars(self.outline).pop("peft_config", None)
        if is_transformers_model(self.outline):
            _describe_in_config(self.outline)

    def computes(self, tensor: torch.Tensor) -> bool:
        return tensor in self._layer_of

    def read(self, tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The whole value of each of the outline's tensors."""
        runs = [(layer, list(run)) for layer, run in groupby(tensors, self._layer_of.get)]
        values = wholes([each for layer, run in runs for each in (run if layer is None else layer.parameters())])
        for layer, run in runs:
            if layer is None:
                yield from (next(values) for _ in run)
            else:
                state = _unloaded(layer, values, merge=True).state_dict()
                yield from (state[self._names[blank]].to(blank.dtype) for blank in run)

    def _outline(self, module: nn.Module) -> nn.Module:
        if not _is_adapted(module):
            own = _torch.own_modules(module)
            children = {name: None if each is None else self._outline(each) for name, each in own.items()}
            return _torch.module_with(module, _torch.own_parameters(module), _torch.own_buffers(module), children)
        blanks = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in module.parameters())
        blank: nn.Module = _unloaded(module, blanks, merge=False)
        for name, tensor in blank.state_dict(keep_vars=True).items():
            self._layer_of[tensor], self._names[tensor] = module, name
        return blank


def _is_adapted(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    is_tuner = tuners is not None and isinstance(module, tuners.BaseTunerLayer)
    return is_tuner or hasattr(type(module), "unload_and_optionally_merge_module")


@torch.no_grad()
def _unloaded(layer: nn.Module, values: Iterator[torch.Tensor], *, merge: bool) -> Any:
    """What peft's own code makes of a copy of `layer` that has the next `values` as its parameters."""
    twin: Any = copy.deepcopy(layer, {id(each): nn.Parameter(next(values), False) for each in layer.parameters()})
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
    if merge:
        twin.merge()
    return twin.get_base_layer()


def _check_mergeable(model: nn.Module) -> None:
    for config in (getattr(model, "peft_config", None) or {}).values():
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise UnsupportedError(
                f"a {config.peft_type.value} adapter is no change of the weights, so it cannot be merged into them. "
                "Leave merge_lora= out"
            )


def _describe_in_config(outline: Any) -> None:
    """An adapter on either of two tied weights parts them, and `from_pretrained` must not tie them again."""
    outline.config = copy.deepcopy(outline.config)
    for target, source in (outline.all_tied_weights_keys or {}).items():
        if outline.get_parameter_or_buffer(target) is not outline.get_parameter_or_buffer(source):
            outline.config.tie_word_embeddings = outline.config.get_text_config().tie_word_embeddings = False
