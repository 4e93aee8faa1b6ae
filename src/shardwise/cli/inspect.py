"""`shardwise inspect`."""

import json
from typing import Annotated, Any

import typer

CheckpointArgument = Annotated[
    str, typer.Argument(help="A checkpoint's folder or URL. A folder of numbered checkpoints means the newest.")
]


def inspect(
    checkpoint: CheckpointArgument,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show what a checkpoint holds. Only its manifest is read."""
    from shardwise.checkpoint.summary import summarize

    summary = summarize(checkpoint)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    print(summary["path"])
    print(
        f"format {summary['version']}, saved {summary['created']} by {count(summary['world_size'], 'rank')}, "
        f"{size(summary['bytes'])} in {count(summary['files'], 'file')}\n"
    )
    _table([[name, entry["type"], _contents(entry)] for name, entry in summary["entries"].items()])
    if tensors:
        print()
        _table([[key, t["dtype"], str(t["shape"]), size(t["bytes"])] for key, t in summary["tensors"].items()])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def _contents(entry: dict[str, Any]) -> str:
    if not entry["tensors"]:
        return str(entry["preview"])
    return f"{count(entry['tensors'], 'tensor')}, {count(entry['elements'], 'element')}, {size(entry['bytes'])}"


def _table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
