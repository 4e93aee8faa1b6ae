"""Open the checkpoint that a person means by a path."""

from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.format.manifest import NAME
from shardwise.checkpoint.format.reader import Reader
from shardwise.checkpoint.interop.olmo import is_olmo
from shardwise.checkpoint.series import Checkpoints
from shardwise.checkpoint.storage import open_folder, split_name


def open_checkpoint(path: str) -> Reader:
    """`path` is a checkpoint, its manifest, or a folder of numbered checkpoints, which means the newest."""
    parent, name = split_name(path)
    path = parent if name == NAME else path
    folder = open_folder(path)
    if not folder.exists(NAME) and not path.startswith(("http://", "https://")):
        if steps := Checkpoints(path).steps():
            return Reader(Checkpoints(path).path(steps[-1]))
        if folder.exists(".metadata") or is_olmo(folder):
            raise CheckpointError(f"{folder} is another library's checkpoint: convert it with `shardwise convert`")
    return Reader(path)
