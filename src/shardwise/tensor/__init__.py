"""ShardedTensor, the rules by which operators run on it, and when gradients become visible."""

from shardwise.tensor.sharded import ShardedTensor

__all__ = ["ShardedTensor"]
