"""Fully sharded data-parallel training for PyTorch."""

from shardwise.checkpoint.export import export
from shardwise.checkpoint.full import full_state_dict
from shardwise.errors import ShardwiseError
from shardwise.loader import Loader

__all__ = [
    "Loader",
    "ShardwiseError",
    "export",
    "full_state_dict",
]
