"""Reads stored weights as `from_pretrained` does, by transformers' own tables. Only its models get here."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.errors import Mismatch, MismatchError
from shardwise.engine.init.start import Source
from shardwise.errors import ShardwiseError

_Part = tuple[str, str, Source]  # a stored key, the converter's pattern that matched it, and its tensor


def convert(model: Any, wanted: dict[str, torch.Tensor], stored: dict[str, Source]) -> dict[str, Source]:
    """`stored`, under the names and in the shapes that `model` has. Keys that it has no use for keep their names."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    result: dict[str, Source] = {}
    groups: defaultdict[str, list[_Part]] = defaultdict(list)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(key, [], [], model.base_model_prefix, wanted)
        if pattern is None:
            result[name] = stored[key]
        else:
            groups[name].append((key, pattern, stored[key]))
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def run(name: str, get: Callable[[Source], torch.Tensor]) -> dict[str, torch.Tensor]:
        return _run_converter(model, by_pattern[groups[name][0][1]], name, groups[name], get)

    # Fused or split weights, such as experts, are converted whole, one group at a time.
    converted = lru_cache(maxsize=1)(partial(run, get=Source.whole))

    def read(group: str, name: str, start: int, target: torch.Tensor) -> None:
        target.copy_(converted(group)[name].reshape(-1)[start : start + target.numel()])

    for group in groups:
        for name, meta in run(group, lambda part: torch.empty(part.shape, dtype=part.dtype, device="meta")).items():
            result[name] = Source(tuple(meta.shape), meta.dtype, partial(read, group, name))
    return result


def _run_converter(
    model: Any, converter: Any, name: str, parts: list[_Part], get: Callable[[Source], torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, source in parts:
        converter.add_tensor(name, key, pattern, partial(get, source))
    try:
        results = converter.convert(name, model=model, config=model.config)
    except ShardwiseError:
        raise
    except (RuntimeError, ValueError) as error:
        raise MismatchError(f"{name} cannot be made from {parts[0][0]} and its kin: {error}") from error
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def untie(root: nn.Module, model: Any, name: str, key: str) -> torch.Tensor:
    """Give `name` a parameter of its own. Some configs, such as Flan-T5's, tie weights that are stored apart."""
    owner, _, attribute = name.rpartition(".")
    twin: torch.Tensor = copy.deepcopy(getattr(root.get_submodule(owner), attribute))
    setattr(root.get_submodule(owner), attribute, twin)
    model.all_tied_weights_keys.pop(key, None)
    return twin


def worth_reporting(model: Any, mismatch: Mismatch) -> Mismatch:
    """Without what the model expects: new adapters, and buffers that older versions stored."""

    def without(keys: list[str], option: str, *more: str) -> list[str]:
        patterns = [*(getattr(model, f"_keys_to_ignore_on_load_{option}", None) or ()), *more]
        return [key for key in keys if not any(re.search(pattern, key) for pattern in patterns)]

    return Mismatch(
        without(mismatch.missing, "missing", r"\.lora_"),
        without(mismatch.unexpected, "unexpected", r"rotary_emb\.inv_freq", r"\bposition_ids$"),
    )
