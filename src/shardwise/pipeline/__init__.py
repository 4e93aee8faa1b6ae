"""Pipeline parallelism: an `nn.Sequential` cut into stages, one on each rank."""

from shardwise.pipeline.pipeline import Pipeline
from shardwise.pipeline.skip import pop, stash

__all__ = ["Pipeline", "pop", "stash"]
