"""`shardwise verify`."""

import sys

import typer

from shardwise.cli.inspect import CheckpointArgument, count, size


def verify(checkpoint: CheckpointArgument) -> None:
    """Check every byte of a checkpoint. Names each damaged file, and exits with 1 if there is one."""
    from shardwise.checkpoint.locate import open_checkpoint

    with open_checkpoint(checkpoint) as reader:
        problems = reader.damage()
    for problem in problems:
        print("error:", problem, file=sys.stderr)
    if problems:
        raise typer.Exit(1)
    files = reader.manifest.files
    contents = f"{count(len(reader.manifest.tensors), 'tensor')}, {size(sum(file.size for file in files))}"
    print(f"{reader.folder} is sound: {contents} in {count(len(files), 'file')}")
