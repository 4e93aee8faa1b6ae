"""Export a model as a folder that Hugging Face's `from_pretrained` opens, from a live model or a checkpoint."""

import json
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from shardwise.checkpoint import background
from shardwise.checkpoint.entries import ModelView
from shardwise.checkpoint.errors import DamagedError
from shardwise.checkpoint.format.manifest import NAME, is_plain_name
from shardwise.checkpoint.format.reader import Reader
from shardwise.checkpoint.format.tensorfile import CODES, Slot, bytes_of, header
from shardwise.checkpoint.format.values import Json, dtype_name
from shardwise.checkpoint.full import full_state_dict
from shardwise.checkpoint.interop.bundles import Bundle, as_text, bundles_of
from shardwise.checkpoint.ranks import group_for, on_every_rank, stage_ranks
from shardwise.checkpoint.shards import check_storable, whole
from shardwise.checkpoint.storage import PARTIAL_NAME, Folder, Location, open_folder
from shardwise.errors import ShardwiseError, UsageError

FILE_BYTES = 5 * 10**9

_SINGLE, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
_PART = re.compile(r"model-\d{5}-of-\d{5}(-[0-9a-f]{8})?\.safetensors")
_TEXTS = ("generation_config.json", "config.json", "adapter_config.json")  # In the order of writing.


def export(model: nn.Module, path: Location) -> None:
    """Write `model` to the folder `path`, a local path or a URL, as safetensors. Every rank calls this.

    A Hugging Face model gets its config and generation config, so that `from_pretrained` opens the folder. A peft
    model gives its adapters. An earlier export stays whole until this one is, and other files are left alone.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"export takes the model and then the path, but was given a {type(model).__name__} first")
    folder, doing = open_folder(path), f"exporting the model to {os.fspath(path).rstrip('/')}"
    background.wait()
    with group_for({"model": model}) as group:
        is_pipeline = stage_ranks(model) is not None
        state: dict[str, torch.Tensor] = {}
        bundles: list[Bundle] = []

        def prepare() -> None:
            view = ModelView(model, full=True)
            if is_pipeline:
                view.state = full_state_dict(model, rank0_only=True)
            state.update({key: value for key, value in view.state.items() if isinstance(value, torch.Tensor)})
            for key, tensor in state.items():
                check_storable(tensor, key)
            found = bundles_of(view)
            bundles.extend(found[1:] or found)

        def write() -> None:
            tensors = (whole(state[key]) for bundle in bundles for key in bundle.weights.values())
            try:
                if group.rank == 0:
                    _write(folder, bundles, lambda key: Slot(key, state[key].dtype, tuple(state[key].shape)), tensors)
            finally:
                for _ in tensors:  # Every rank takes part in every gather, even rank 0 after a failure.
                    pass

        on_every_rank(group, doing, prepare)
        on_every_rank(group, doing, write)


def export_checkpoint(
    reader: Reader, path: Location, *, model: str | None = None, dtype: torch.dtype | None = None, adapters_only: bool
) -> list[Bundle]:
    """Export a saved model, a tensor at a time, with its floating-point weights cast to `dtype`."""
    entry = reader.model_path(model)
    keys = reader.model_keys(entry)
    bundles = _saved_bundles(reader, entry, keys)
    if adapters_only:
        bundles = [bundle for bundle in bundles if bundle.adapter is not None]
        if not bundles:
            raise UsageError(f"{entry} in {reader.folder} has no peft adapter that can be exported")

    def slot(key: str) -> Slot:
        if keys[key] in reader.manifest.differing_keys:
            raise UsageError(f"{keys[key]} differed between the ranks that saved it, so there is no one model")
        record = reader.manifest.tensors[keys[key]]
        return Slot(key, dtype if dtype and record.dtype.is_floating_point else record.dtype, record.shape)

    def read(key: str) -> torch.Tensor:
        saved = reader.read(keys[key])
        cast = saved.to(slot(key).dtype)
        if cast.dtype != saved.dtype and cast.isinf().sum() > saved.isinf().sum():
            raise UsageError(f"{key} has values too large for {dtype_name(cast.dtype)}")
        return cast

    _write(open_folder(path), bundles, slot, (read(key) for bundle in bundles for key in bundle.weights.values()))
    return bundles


def _saved_bundles(reader: Reader, entry: str, keys: dict[str, str]) -> list[Bundle]:
    saved = reader.manifest.entries.get(entry, {}).get("export")
    if not saved:
        return [Bundle({key: key for key in keys})]
    with suppress(TypeError, KeyError, AttributeError):
        bundles = [Bundle(each["weights"], each["texts"], each["adapter"]) for each in saved]
        if all(set(each.weights.values()) <= keys.keys() and each.texts.keys() <= set(_TEXTS) for each in bundles):
            return bundles
    raise DamagedError(f"{reader.folder.url(NAME)} is damaged: it does not say how to export {entry}")


def _write(folder: Folder, bundles: list[Bundle], slot: Callable[[str], Slot], tensors: Iterator[torch.Tensor]) -> None:
    """`tensors` yields the weights of each bundle in turn."""
    if all(bundle.adapter is None for bundle in bundles) and folder.exists("adapter_config.json"):
        raise UsageError(f"{folder} holds an adapter, which from_pretrained would add to this model: choose another")
    for bundle in bundles:
        slots = [slot(key)._replace(name=name) for name, key in bundle.weights.items()]
        if odd := [each for each in slots if dtype_name(each.dtype) not in CODES]:
            raise UsageError(f"{odd[0].name} is {odd[0].dtype}, which safetensors cannot hold")
        if bundle.adapter is None:
            target, stale = folder, _write_model(folder, slots, tensors)
        elif is_plain_name(bundle.adapter):
            target, stale = folder if bundle.adapter == "default" else folder.child(bundle.adapter), []
            _write_file(target, _ADAPTER, slots, tensors)
        else:
            raise UsageError(f"the adapter's name {bundle.adapter!r} cannot be a folder's")
        for name in filter(bundle.texts.__contains__, _TEXTS):
            text = bundle.texts[name]
            target.write(name, (_with_dtype(text, slots) if name == "config.json" else text).encode())
        target.delete([*stale, *filter(PARTIAL_NAME.fullmatch, target.names())])


def _write_model(folder: Folder, slots: list[Slot], tensors: Iterator[torch.Tensor]) -> list[str]:
    """Replace the weights in one step, and return the files that this made stale."""
    groups, before = _split(slots), folder.names()
    old_parts = list(filter(_PART.fullmatch, before))
    if len(groups) == 1:
        _write_file(folder, _SINGLE, slots, tensors)  # `from_pretrained` prefers this to an index.
        return [_INDEX] * (_INDEX in before) + old_parts
    names = [f"model-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
    if not set(names).isdisjoint(old_parts):
        token = secrets.token_hex(4)
        names = [name.replace(".", f"-{token}.") for name in names]
    try:
        for name, group in zip(names, groups, strict=True):
            _write_file(folder, name, group, tensors)
    except BaseException:
        with suppress(ShardwiseError):
            folder.delete(names)
        raise
    weight_map = {each.name: name for name, group in zip(names, groups, strict=True) for each in group}
    index = {"metadata": {"total_size": sum(each.nbytes for each in slots)}, "weight_map": weight_map}
    folder.write(_INDEX, as_text(index).encode())
    if _SINGLE in before:
        folder.delete([_SINGLE])
    return old_parts


def _split(slots: list[Slot]) -> list[list[Slot]]:
    groups: list[list[Slot]] = [[]]
    size = 0
    for each in slots:
        if groups[-1] and size + each.nbytes > FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(each)
        size += each.nbytes
    return groups


def _write_file(folder: Folder, name: str, slots: list[Slot], tensors: Iterator[torch.Tensor]) -> None:
    start = header(slots)
    chunks: Iterator[bytes | memoryview] = chain([start], (bytes_of(next(tensors)) for _ in slots))
    size = len(start) + sum(each.nbytes for each in slots)
    if folder.local:
        folder.stream(name, size, lambda: chunks)
        return
    with tempfile.TemporaryDirectory(prefix="shardwise-") as spool:  # An upload may be retried, and a gather cannot.
        open_folder(spool).stream(name, size, lambda: chunks)
        folder.upload(name, Path(spool, name))


def _with_dtype(text: str, slots: list[Slot]) -> str:
    """`from_pretrained` casts to the config's dtype, so that must be the weights'."""
    dtype = next((dtype_name(each.dtype) for each in slots if each.dtype.is_floating_point), None)

    def update(fields: Json) -> Json:
        return {**fields, "dtype": dtype} if "model_type" in fields and "dtype" in fields else fields

    return as_text({**json.loads(text, object_hook=update), "dtype": dtype}) if dtype else text
