"""What a checkpoint holds, as plain data."""

import reprlib
from typing import Any

from shardwise.checkpoint.format.manifest import VERSION, Manifest
from shardwise.checkpoint.format.values import Stored, dtype_name, join, leaves
from shardwise.checkpoint.locate import open_checkpoint


def summarize(path: str) -> dict[str, Any]:
    with open_checkpoint(path) as reader:
        manifest = reader.manifest
    return {
        "path": str(reader.folder),
        "version": VERSION,
        "created": manifest.created,
        "world_size": manifest.world_size,
        "files": len(manifest.files),
        "bytes": sum(file.size for file in manifest.files),
        "entries": {name: _entry(manifest, name, value) for name, value in manifest.saved_state().items()},
        "tensors": {
            key: {"dtype": dtype_name(record.dtype), "shape": list(record.shape), "bytes": record.nbytes}
            for key, record in manifest.tensors.items()
        },
    }


def _entry(manifest: Manifest, name: str, value: Any) -> dict[str, Any]:
    records = [manifest.tensors[key] for key in {leaf.key for leaf in leaves(value) if isinstance(leaf, Stored)}]
    plain_type = "Tensor" if isinstance(value, Stored) else type(value).__name__
    return {
        "type": manifest.entries.get(join("", name), {}).get("type", plain_type),
        "tensors": len(records),
        "elements": sum(record.numel for record in records),
        "bytes": sum(record.nbytes for record in records),
        "preview": None if records else reprlib.repr(value),
    }
