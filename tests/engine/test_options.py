"""Meshes, precision, recomputation and ignored parameters."""

import copy
import inspect
import os
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import shardwise
from shardwise.comm import device
from tests.contract.parity import Program, check, check_all
from tests.contract.programs import PROGRAMS
from tests.models import WIDTH, Layer, Tower, inputs, mean_square, tower
from tests.ranks import run_ranks

HARD = ["uneven_and_clipped", "uneven_before_the_users_collective", "edits_through_views", "moving_average"]
HARD += ["one_rank_saves_model_and_optimizer", "skipped_layers", "cast_after_sharding", "statistics_of_gradients"]


class Noisy(Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)

    def forward(self, x, *, scale=1.0, note=None):
        return scale * self.drop(super().forward(x))


@pytest.mark.slow
def test_hybrid_meshes():
    def job(rank):
        programs = {name: PROGRAMS[name] for name in HARD}
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "replicate"))
        check_all(programs, rank, mesh=mesh, transport="network")
        os.environ["GROUP_RANK"] = str(rank // 2)
        check_all(programs, rank, mesh="hybrid")
        report = shardwise.report(shardwise.shard(tower(), mesh="hybrid"))
        with pytest.raises(shardwise.ShardwiseError, match='name one "shard"'):
            shardwise.shard(tower(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))
        return report.world_size, report.shards, report.transport

    assert run_ranks(job, 4, seconds=540) == [(4, 2, "shared_memory")] * 4


@pytest.mark.parametrize(("stage", "transport"), [(3, "network"), (2, "network"), (3, "shared_memory"), (0, "auto")])
def test_mixed_precision_matches_a_cast_copy(stage, transport):
    def call(layer, x):
        return x @ layer.shrink.weight[:, :WIDTH] if layer.read_only else layer(x)

    def job(rank):
        master, data = tower(layer=Noisy).eval(), [inputs() for _ in range(2)]
        for index, layer in enumerate(master.layers):
            layer.read_only = index == 2
        model = copy.deepcopy(master)
        shardwise.shard(model, units=Noisy, precision="bf16", stage=stage, transport=transport)
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (master, model)]
        for _ in range(2):
            exempt = {name for name, _ in master.named_parameters() if ".norm." in name}
            for x in data:
                cast = {name: p if name in exempt else p.bfloat16() for name, p in master.named_parameters()}
                (torch.func.functional_call(master, cast, x.bfloat16(), {"call": call}).float().mean() / 2).backward()
            out = model(data[rank], call=call)
            out.float().mean().backward()
            assert (out.dtype, model.first.weight.grad.dtype) == (torch.bfloat16, torch.float32)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(dict(shardwise.full_state_dict(model)), dict(master.state_dict()))
        assert model.features(data[0]).dtype == torch.bfloat16

    run_ranks(job, 2)


def test_sixteen_bit_reduction_does_not_overflow_and_buffers_are_cast():
    def job(rank):
        model = nn.Sequential(nn.Linear(9, 1, bias=False), nn.BatchNorm1d(1))
        model.register_buffer("table", torch.ones(2))
        model.register_buffer("count", torch.tensor(1))
        precision = shardwise.Precision(compute=torch.float16, reduce=torch.float16, buffers=torch.float16)
        shardwise.shard(model, precision=precision, transport="network")
        model[0](torch.full((1, 9), 60_000.0)).sum().backward()
        dtypes = model.table.dtype, model.count.dtype, model[1].running_mean.dtype
        assert dtypes == (torch.float16, torch.int64, torch.float32)
        torch.testing.assert_close(model[0].weight.grad.full(), torch.full((1, 9), 60_000.0), rtol=1e-3, atol=0)

    run_ranks(job, 3)


@pytest.mark.parametrize("recompute", [True, 0.5, "layers.*.expand"])
def test_recomputation_changes_nothing(recompute):
    def loss(run):
        return mean_square(run.model, call=lambda layer, x: layer(x, scale=0.5, note={"any": "object"}))

    program = Program(lambda: Tower(Noisy), loss=loss, finally_=lambda run: dict(run.model.named_buffers()))

    def job(rank):
        check(replace(program, options={"units": Noisy}), rank, recompute=recompute, transport="network")
        check_all({name: PROGRAMS[name] for name in HARD[:4]}, rank, recompute=recompute)

    run_ranks(job, 2)


def test_recomputation_runs_forward_twice_and_survives_copies():
    def job(rank):
        runs = []

        class Counted(Layer):
            def forward(self, x):
                runs.append(self)
                return super().forward(x)

        model = shardwise.shard(tower(layer=Counted), units=Counted, recompute=0.5)
        twin = copy.deepcopy(model)
        mean_square(twin).backward()
        assert [runs.count(layer) for layer in twin.layers] == [2, 2, 1, 1]
        assert list(inspect.signature(model.layers[0].forward).parameters) == ["x"]

        loaded = pickle.loads(pickle.dumps(shardwise.shard(tower(), units=Layer, recompute=True)))
        assert {type(p) for p in loaded.parameters()} == {nn.Parameter}
        torch.testing.assert_close(loaded(torch.ones(WIDTH)), tower()(torch.ones(WIDTH)))

    run_ranks(job, 2)


def test_ignored_parameters_stay_plain_and_differ_by_rank():
    def job(rank):
        model = shardwise.shard(tower(seed=rank), units=Layer, ignore="layers.1")
        for trained in (model, copy.deepcopy(model)):
            torch.testing.assert_close(trained.layers[1].state_dict(), tower(seed=rank).layers[1].state_dict())
            mean_square(trained).backward()
            torch.optim.SGD(trained.parameters(), lr=0.1, foreach=True).step()
        assert type(model.layers[1].expand.weight.grad) is torch.Tensor
        return model.first.weight.full(), model.layers[1].expand.weight

    first, second = run_ranks(job, 2)
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])


def test_bad_arguments_change_nothing():
    def job(rank):
        model = tower()
        device.supports_bfloat16 = lambda place: False
        for options, message in [
            ({"stage": 4}, "one of 0, 1, 2, 3"),
            ({"transport": "tcp"}, "shared_memory"),
            ({"prefetch": -1}, "0 or more"),
            ({"timeout": 0}, "positive"),
            ({"precision": "fp8"}, "bf16"),
            ({"precision": "bf16"}, "has no bfloat16"),
            ({"recompute": 1.5}, "between 0 and 1"),
            ({"mesh": 2}, "DeviceMesh"),
            ({"device": "abacus"}, "not a device"),
            ({"ignore": "nothing"}, "matches nothing"),
        ]:
            with pytest.raises(shardwise.ShardwiseError, match=message):
                shardwise.shard(model, **options)
        with pytest.raises(shardwise.ShardwiseError, match="lazy"):
            shardwise.shard(nn.LazyLinear(3))
        model.last.bias.data = model.first.bias.data[:2]
        with pytest.raises(shardwise.ShardwiseError, match="same memory"):
            shardwise.shard(model)
        assert {type(p) for p in model.parameters()} == {nn.Parameter}

    run_ranks(job, 1)


def test_autocast_works_and_points_to_precision():
    def job(rank):
        model, x = shardwise.shard(tower(), units=Layer), inputs()
        with torch.autocast("cpu"), pytest.warns(UserWarning, match="precision="):
            torch.testing.assert_close(model(x), tower()(x))

    run_ranks(job, 2)
