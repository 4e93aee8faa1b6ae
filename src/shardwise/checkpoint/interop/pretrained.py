"""`weights=`: finds stored weights, and matches them with a model's tensors before anything is read."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise import _torch
from shardwise.checkpoint.errors import Mismatch, MismatchError
from shardwise.checkpoint.format.manifest import NAME
from shardwise.checkpoint.format.reader import Reader
from shardwise.checkpoint.format.regions import Region
from shardwise.checkpoint.interop import pretrained_names
from shardwise.checkpoint.interop.safetensors_reader import INDEX, SINGLE, files_in, read_header
from shardwise.checkpoint.locate import open_checkpoint
from shardwise.checkpoint.storage import open_folder
from shardwise.engine.init.start import Source, Sources
from shardwise.errors import UsageError

Weights = str | os.PathLike[str] | None

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# What wrappers and peft add to a name.
_WRAPPING = re.compile(rf"\b({'|'.join(_torch.WRAPPER_CHILDREN)}|base_layer|original_module|modules_to_save\.\w+)\.")
_COMPARED_AT_ONCE = 1 << 20


@contextmanager
def open_weights(weights: Weights, model: nn.Module, *, warn: bool) -> Iterator[Sources]:
    """The source of each of `model`'s tensors that is stored. With `warn`, say what does not match."""
    if weights is None:
        yield {}
        return
    if not isinstance(weights, str | os.PathLike):
        raise UsageError(f"weights= takes a path or a hub name, not {type(weights).__name__}. See load_state_dict")
    with ExitStack() as files:
        sources, mismatch = _match(model, _open(os.path.expanduser(weights), files), str(weights))
        if mismatch and warn:
            kept = " What is missing keeps the model's own initialisation." if mismatch.missing else ""
            warnings.warn(f"weights={str(weights)!r}: {mismatch}.{kept}", stacklevel=5)
        yield sources


def _open(path: str, files: ExitStack) -> dict[str, Source]:
    if "://" not in path and not os.path.exists(path):
        path = _download(path)
    parent, _, name = path.rpartition("/")
    one_file = os.path.isfile(path) or ("://" in path and name.endswith((".safetensors", INDEX, NAME)))
    folder = open_folder((parent or os.path.dirname(path) or ".") if one_file else path)
    files.callback(folder.close)
    if one_file and name != NAME:
        names = files_in(folder, name) if name.endswith(".index.json") else [name]
    elif not one_file and folder.exists(SINGLE):
        names = [SINGLE]
    elif not one_file and folder.exists(INDEX):
        names = files_in(folder, INDEX)
    elif not one_file and folder.exists("config.json"):
        raise UsageError(f"{folder} has no {SINGLE}. Pickled weights are not read: save them again as safetensors")
    else:
        return _from_checkpoint(files.enter_context(open_checkpoint(path)))
    return {key: source for file in names for key, source in read_header(folder, file).items()}


def _download(name: str) -> str:
    """Only the weights that `from_pretrained` would take. Returns their folder."""
    problem = f"weights={name!r} is not a file or a folder"
    if not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".json")):
        raise UsageError(problem)
    try:
        import huggingface_hub as hub
    except ImportError:
        raise UsageError(f"{problem}. For hub names, pip install huggingface_hub") from None
    try:
        try:
            return os.path.dirname(hub.hf_hub_download(name, SINGLE))
        except hub.errors.EntryNotFoundError:
            folder = os.path.dirname(hub.hf_hub_download(name, INDEX))
        files = files_in(open_folder(folder), INDEX)
        hub.snapshot_download(name, revision=os.path.basename(folder), allow_patterns=files)
        return folder
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"{problem}, and the hub gave no safetensors under that name: {reason}") from None


def _from_checkpoint(reader: Reader) -> dict[str, Source]:
    def read(key: str, start: int, target: torch.Tensor) -> None:
        reader.read_into(key, Region(start, start + target.numel()), target)

    keys, records = reader.model_keys(), reader.manifest.tensors
    by_key = {key: Source(tuple(records[key].shape), records[key].dtype, partial(read, key)) for key in keys.values()}
    return {name: by_key[key] for name, key in keys.items()}


def _match(model: nn.Module, stored: dict[str, Source], origin: str) -> tuple[Sources, Mismatch]:
    tensors = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)}
    prefix, inner = _transformers_model(model)
    keys = {name: _WRAPPING.sub("", name.removeprefix(prefix)) for name in tensors}
    if inner is not None:
        stored = pretrained_names.convert(
            inner, {keys[n]: t for n, t in tensors.items() if n.startswith(prefix)}, stored
        )
    # A checkpoint of this very model has its full names.
    keys = {name: name if name in stored else key for name, key in keys.items()}
    found = {name: stored[key] for name, key in keys.items() if key in stored}
    if not found:
        examples = f"It has {next(iter(stored), 'no tensors')}, and the model has {next(iter(tensors), 'none')}"
        raise MismatchError(f"no name in {origin} is one of the model's. {examples}")
    shapes = {name: (source.shape, tuple(tensors[name].shape)) for name, source in found.items()}
    if wrong := {name: f"stored as {a}, but {b} in the model" for name, (a, b) in shapes.items() if a != b}:
        raise MismatchError(f"{origin} does not fit the model: {Mismatch(incompatible=wrong)}")

    sources: dict[torch.Tensor, Source] = {}
    for name, source in found.items():
        if not _same_values(sources.setdefault(tensors[name], source), source):
            if inner is None:
                raise MismatchError(f"{name} is tied to another weight, but {origin} has different values for the two")
            sources[pretrained_names.untie(model, inner, name, keys[name])] = source
    missing = [name for name, tensor in tensors.items() if tensor not in sources]
    mismatch = Mismatch(missing, sorted(stored.keys() - keys.values()))
    return sources, mismatch if inner is None else pretrained_names.worth_reporting(inner, mismatch)


def _transformers_model(model: nn.Module) -> tuple[str, Any]:
    """The outermost Hugging Face model, if there is exactly one, and the prefix of its names."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return "", None
    found = [(f"{n}." if n else "", m) for n, m in model.named_modules() if isinstance(m, library.PreTrainedModel)]
    return found[0] if found and all(prefix.startswith(found[0][0]) for prefix, _ in found) else ("", None)


def _same_values(first: Source, second: Source) -> bool:
    if first is second:
        return True
    numel = torch.Size(first.shape).numel()
    for start in range(0, numel, _COMPARED_AT_ONCE):
        ours, theirs = torch.empty(2, min(_COMPARED_AT_ONCE, numel - start), dtype=first.dtype, device="cpu")
        first.read(start, ours)
        second.read(start, theirs)
        if not torch.equal(ours, theirs):
            return False
    return True
