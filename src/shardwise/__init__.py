"""Fully sharded data-parallel training for PyTorch."""

from shardwise.checkpoint.export import export
from shardwise.checkpoint.full import full_state_dict
from shardwise.errors import ShardwiseError

__all__ = [
    "ShardwiseError",
    "export",
    "full_state_dict",
]
