"""Fully sharded data-parallel training for PyTorch."""

from shardwise.errors import ShardwiseError

__all__ = [
    "ShardwiseError",
]
