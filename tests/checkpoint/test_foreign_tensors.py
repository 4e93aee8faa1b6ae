"""DDP, DTensors, FSDP2 and FSDP1 save and load as the plain model does."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, zeros
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise
from shardwise.checkpoint.format.reader import Reader
from tests.checkpoint.common import Block, Net, assert_same, contents, train
from tests.ranks import run_ranks


def ddp(model):
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp2(model, mesh=None):
    for module in (model.blocks[0], model.blocks[2], model):
        fully_shard(module, mesh=mesh or init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return model


def hybrid(model):
    return fsdp2(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def fsdp2_with_tensor_parallelism(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    for block in model.blocks[::2]:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fsdp2(model, mesh["shard"])


def fsdp1(model, use_orig_params=True):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )


def fsdp1_flat(model):
    return fsdp1(model, use_orig_params=False)


def start(seed, wrap=lambda model: model):
    model = Net(seed).requires_grad_()
    del model.unused  # FSDP1 gives an unused parameter a gradient.
    model = wrap(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wraps", "world"), [((ddp, fsdp2, fsdp1, fsdp1_flat), 3), ((hybrid, fsdp2_with_tensor_parallelism), 4)]
)
def test_a_job_moves_there_and_back(tmp_path, wraps, world):
    plain = start(0)
    train(*plain.values(), [0, 1])
    shardwise.save(tmp_path / "plain", plain)
    before = contents(plain)

    def job(rank):
        for wrap in wraps:
            state, folder = start(1, wrap), tmp_path / wrap.__name__
            for _ in range(2):  # Into a fresh optimizer, then into one that has state.
                shardwise.load(tmp_path / "plain", state)
                assert_same(dict(shardwise.full_state_dict(state["model"])), before["model"], wrap.__name__)
                shardwise.save(folder / "same", state, wait=False)
                train(*state.values(), [2])
            shardwise.save(folder / "on", state)
            shardwise.export(state["model"], folder / "export")

    run_ranks(job, world)
    train(*plain.values(), [2])
    for wrap in wraps:
        live, folder = start(2), tmp_path / wrap.__name__
        shardwise.load(folder / "same", live)
        assert_same(contents(live), before, wrap.__name__)
        shardwise.load(folder / "on", live)
        assert_same(contents(live), contents(plain), wrap.__name__, atol=1e-5)
        assert_same(load_file(folder / "export" / "model.safetensors"), live["model"].state_dict())
        counters = [state["step"] for state in live["optimizer"].state.values()]
        assert len({counter.data_ptr() for counter in counters}) == len(counters)
        if wrap is fsdp1_flat:  # It has one step counter for each flat parameter, not for each weight.
            assert 0 <= sizes(tmp_path / "plain") - sizes(folder / "same") < 4 * len(counters)
        else:
            assert sizes(folder / "same") == sizes(tmp_path / "plain")


def sizes(path):
    with Reader(path) as reader:
        return sum(file.size - file.header_size for file in reader.manifest.files)


def test_dtensors_move_between_meshes_and_placements(tmp_path):
    def job(rank):
        line, mesh = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        layouts = [(line, [Shard(dim)]) for dim in (0, 2)] + [
            (mesh, placements)
            for placements in ([Shard(1), Shard(0)], [Shard(1), Shard(1)], [Replicate(), Shard(2)], [Replicate()] * 2)
        ]
        tensor = torch.arange(3 * 5 * 7.0).view(3, 5, 7)
        shardwise.save(tmp_path, {"all": [distribute_tensor(tensor, *layout) for layout in layouts]})
        for layout in layouts:
            live = [distribute_tensor(torch.zeros_like(tensor), *layout) for _ in layouts]
            shardwise.load(tmp_path, {"all": live})
            assert_same([each.to_local() for each in live], [distribute_tensor(tensor, *layout).to_local()] * len(live))
        with pytest.raises(shardwise.ShardwiseError, match="awaits a reduction"):
            shardwise.save(tmp_path, {"sum": zeros(2, device_mesh=line, placements=[Partial()])})

    run_ranks(job, 4)
