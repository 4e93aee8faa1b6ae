"""From the user's `mesh=` to a table of ranks."""

from typing import Literal, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwise.comm.device import host_name
from shardwise.comm.group import RankGroup
from shardwise.errors import UsageError

MeshLike = DeviceMesh | dist.ProcessGroup | Literal["hybrid"] | None

SHARD_AXES = ("shard", "fsdp")
REPLICATE_AXIS = "replicate"


class DataRanks(NamedTuple):
    """The global ranks that train one model on different data. Each run of `shards` ranks holds one copy."""

    ranks: tuple[int, ...]
    shards: int


def data_ranks(mesh: MeshLike, timeout: float | None = None) -> DataRanks:
    world = dist.get_world_size()
    if mesh is None:
        return DataRanks(tuple(range(world)), world)
    if isinstance(mesh, DeviceMesh):
        return _from_device_mesh(mesh)
    if isinstance(mesh, dist.ProcessGroup):
        ranks = tuple(dist.get_process_group_ranks(mesh))
        return DataRanks(ranks, len(ranks))
    if mesh == "hybrid":
        return _by_host(timeout)
    if mesh == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError(f"rank {dist.get_rank()} is not in the group given as mesh=: only its members may call shard")
    raise UsageError(f'mesh={mesh!r}: expected a DeviceMesh, a ProcessGroup or "hybrid"')


def _from_device_mesh(mesh: DeviceMesh) -> DataRanks:
    names = mesh.mesh_dim_names or ()
    shard_axes = [axis for axis, name in enumerate(names) if name in SHARD_AXES]
    replicate_axes = [axis for axis, name in enumerate(names) if name == REPLICATE_AXIS]
    if mesh.ndim == 1 and not replicate_axes:
        shard_axes = [0]
    if len(shard_axes) > 1 or not (shard_axes or replicate_axes):
        raise UsageError(
            f'the mesh has axes {names or "without names"}: name one "shard" (or "fsdp"), and at most one "replicate"'
        )
    table = mesh.mesh
    if not (found := (table == dist.get_rank()).nonzero().tolist()):
        raise UsageError(f"rank {dist.get_rank()} is not in the mesh: only its members may call shard")
    data_axes = replicate_axes + shard_axes
    other_axes = [axis for axis in range(mesh.ndim) if axis not in data_axes]
    table = table.permute(other_axes + data_axes)[tuple(found[0][axis] for axis in other_axes)]
    return DataRanks(tuple(table.flatten().tolist()), table.shape[-1] if shard_axes else 1)


def _by_host(timeout: float | None) -> DataRanks:
    with RankGroup.join(timeout=timeout) as group:
        hosts = group.share("finding each rank's host", host_name())
    rows = [[rank for rank, host in enumerate(hosts) if host == name] for name in dict.fromkeys(hosts)]
    if len({len(row) for row in rows}) > 1:
        raise UsageError(f'mesh="hybrid" needs as many ranks on each host, but they have {[len(row) for row in rows]}')
    return DataRanks(tuple(rank for row in rows for rank in row), len(rows[0]))
