"""What one rank has to save, and how the ranks' accounts of it merge into one checkpoint."""

import secrets
from collections.abc import Hashable, Mapping
from datetime import UTC, datetime
from typing import Any

import torch

from shardwise.checkpoint import random_state
from shardwise.checkpoint.bundles import stored_bundles
from shardwise.checkpoint.entries import ModelView, OptimizerView, find_entries, kind_of, unwrap
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.manifest import Manifest, TensorRecord, checksum
from shardwise.checkpoint.regions import Region, tiles
from shardwise.checkpoint.shards import Shard, check_storable, identity, is_distributed, local_part, shards_of
from shardwise.checkpoint.tensorfile import Payload, bytes_of
from shardwise.checkpoint.values import Json, dtype_name, dtype_named, encode, leaves
from shardwise.errors import UsageError
from shardwise.tensor import ShardedTensor, pieces


class Snapshot:
    """One rank's state, as JSON and aliases of its tensors. Nothing is copied."""

    def __init__(self, state: Mapping[str, Any], *, first_rank: bool) -> None:
        self._first_rank = first_rank
        self._live = find_entries(state)
        self._models = {path: ModelView(value) for path, value in self._live.items() if kind_of(value) == "model"}
        self._tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[Hashable, str] = {}
        self._aliases: list[torch.Tensor] = []  # Kept alive, or their identities could be reused.
        self._shards: dict[str, list[Shard]] = {}
        self._may_differ = {id(p) for view in self._models.values() for p in view.unsharded_parameters()}
        # Models go first, so that a weight is stored under its model's name wherever else it appears.
        paths = [*self._models, *(path for path in self._live if path not in self._models)]
        self._entries = {path: self._entry(path, self._live[path]) for path in paths}
        self._state = encode(state, "", self._entry_or_tensor)

    def describe(self, doing: str) -> Json:
        with pieces.together(doing, [local_part(tensor) for tensor in self._tensors.values()], edits=False):
            self._shards = {key: shards_of(tensor) for key, tensor in self._tensors.items()}
        return {
            "token": secrets.token_hex(8),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "state": self._state,
            "entries": self._entries,
            "tensors": {key: self._describe_tensor(key, tensor) for key, tensor in self._tensors.items()},
            "random": random_state.capture(),
        }

    def payloads(self, duties: list[tuple[str, Region]]) -> list[Payload]:
        payloads = []
        for stored_key, region in duties:
            key = stored_key.partition("@")[0]
            tensor, data = self._tensors[key], dict(self._shards[key])[region]
            payloads.append(Payload(stored_key, tensor.dtype, tuple(tensor.shape), region, data.detach))
        return payloads

    def _entry(self, path: str, value: Any) -> Json:
        kind = kind_of(value)
        entry: Json = {"kind": kind, "type": type(value).__name__}
        if kind == "model":
            view = self._models[path]
            state, entry["type"] = view.state, type(unwrap(value)).__name__.removeprefix("FSDP")
            if self._first_rank and (bundles := stored_bundles(view)):
                entry["export"] = bundles
        elif kind == "optimizer":
            optimizer = OptimizerView(value, self._models)
            state = optimizer.state
            entry["parameters"] = {name: [dtype_name(p.dtype), [*p.shape]] for name, p in optimizer.parameters.items()}
            for name, parameter in optimizer.parameters.items():
                # Without its model, nothing says that a plain parameter is the same one on every rank.
                if id(parameter) in self._may_differ or (name.startswith("#") and not is_distributed(parameter)):
                    self._may_differ.update(map(id, _tensors_in(state["state"].get(name))))
        else:
            state = value.get_state() if kind == "generator" else value.state_dict()
            self._may_differ.update(map(id, _tensors_in(state)))
        return {**entry, "state": encode(state, path, self._tensor)}

    def _entry_or_tensor(self, value: Any, path: str) -> Json | None:
        return {"$entry": path} if kind_of(value) is not None else self._tensor(value, path)

    def _tensor(self, value: Any, path: str) -> Json | None:
        if not isinstance(value, torch.Tensor):
            return None
        check_storable(value, path)
        if isinstance(value, ShardedTensor) and pieces.piece_of(value) is None:
            value = value.full()
        key = self._keys.setdefault(identity(value), path)
        self._tensors.setdefault(key, value)
        self._aliases.append(value)
        return {"$tensor": key}

    def _describe_tensor(self, key: str, tensor: torch.Tensor) -> Json:
        fields = {
            "dtype": dtype_name(tensor.dtype),
            "shape": list(tensor.shape),
            "regions": [shard.region.to_json() for shard in self._shards[key]],
        }
        if is_distributed(tensor):
            return {**fields, "split": True}
        return {**fields, "digest": checksum(bytes_of(tensor))} if id(tensor) in self._may_differ else fields


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def merge(descriptions: list[Json]) -> tuple[Manifest, list[list[tuple[str, Region]]]]:
    """The manifest, as yet without files or pieces, and the regions that each rank must write. Pure."""
    first = descriptions[0]
    _check_agreement(descriptions)
    entries = {path: _merge_entry([each["entries"][path] for each in descriptions]) for path in first["entries"]}
    random = [each["random"] for each in descriptions]
    manifest = Manifest(len(descriptions), first["created"], [], {}, first["state"], entries, random)
    duties: list[list[tuple[str, Region]]] = [[] for _ in descriptions]
    trees = [[entry["state"], entry.get("by_rank")] for entry in entries.values()]
    for key in _referenced([trees, first["state"]], {}):
        holders = {rank: each["tensors"][key] for rank, each in enumerate(descriptions) if key in each["tensors"]}
        for stored_key, copy in _copies(key, holders).items():
            manifest.tensors[stored_key] = _assign(stored_key, copy, duties)
    return manifest, duties


def _check_agreement(descriptions: list[Json]) -> None:
    def outline(description: Json) -> list[str]:
        entries = [f"{path} ({entry['kind']})" for path, entry in description["entries"].items()]
        return sorted([*entries, *(description["state"].keys() - description["entries"].keys())])

    for rank, each in enumerate(descriptions):
        if outline(each) != outline(descriptions[0]):
            raise UsageError(
                f"every rank must save the same things, but rank 0 has {outline(descriptions[0])} "
                f"and rank {rank} has {outline(each)}"
            )


def _merge_entry(copies: list[Json]) -> Json:
    """The stages of a pipeline hold different keys, so models and optimizers are the union over ranks."""
    first, states = copies[0], [copy["state"] for copy in copies]
    if first["kind"] == "model":
        return {**first, "state": _union(states)}
    if first["kind"] == "optimizer":
        groups: dict[tuple[Any, ...], Json] = {}
        for state in states:
            for index, group in enumerate(state["param_groups"]):
                groups.setdefault((index, *group["params"]), group)
        ordered = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
        merged = {**states[0], "state": _union([state["state"] for state in states]), "param_groups": ordered}
        return {**first, "parameters": _union([copy["parameters"] for copy in copies]), "state": merged}
    by_rank = {str(rank): state for rank, state in enumerate(states) if state != states[0]}
    return {**first, "by_rank": by_rank} if by_rank else first


def _union(mappings: list[dict[str, Json]]) -> dict[str, Json]:
    union: dict[str, Json] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            union.setdefault(key, value)
    return union


def _referenced(tree: Json, keys: dict[str, None]) -> dict[str, None]:
    if isinstance(tree, dict) and "$tensor" in tree:
        keys[tree["$tensor"]] = None
    elif isinstance(tree, dict | list):
        for item in tree.values() if isinstance(tree, dict) else tree:
            _referenced(item, keys)
    return keys


def _copies(key: str, holders: dict[int, Json]) -> dict[str, dict[int, Json]]:
    """The ranks whose data make up the tensor, and each plain copy that differs where that is allowed."""
    lowest, first = next(iter(holders.items()))
    if first.get("split"):
        return {key: holders}
    differing = {f"{key}@{rank}": {rank: own} for rank, own in holders.items() if "digest" in own and own != first}
    return {key: {lowest: first}, **differing}


def _assign(key: str, holders: dict[int, Json], duties: list[list[tuple[str, Region]]]) -> TensorRecord:
    """Give each region to the lowest rank that holds it."""
    first = next(iter(holders.values()))
    record = TensorRecord(dtype_named(first["dtype"]), tuple(first["shape"]))
    writers: dict[Region, int] = {}
    for rank, fields in holders.items():
        if (fields["dtype"], fields["shape"]) != (first["dtype"], first["shape"]):
            raise UsageError(f"{key} has another shape or dtype on rank {rank} than on the ranks before it")
        for region in fields["regions"]:
            writers.setdefault(Region.from_json(region), rank)
    if not tiles(record.shape, writers):
        raise CheckpointError(f"the ranks that are saving do not hold each element of {key} once between them")
    for region, rank in writers.items():
        duties[rank].append((key, region))
    return record
