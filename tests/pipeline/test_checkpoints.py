import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

import shardwise
from shardwise.pipeline import Pipeline
from tests.pipeline.models import adamw, batch, mlp, mse, train
from tests.ranks import run_ranks


def test_a_checkpoint_moves_between_splits_meshes_and_the_plain_model(tmp_path):
    batches = [batch(8, seed) for seed in range(5)]

    def plain_step(index):
        model = mlp(seed=index)
        state = {"model": model, "optimizer": adamw(model)}
        if index:
            shardwise.load(tmp_path / str(index), state)
        train(model, [batches[index]], state["optimizer"])
        shardwise.save(tmp_path / str(index + 1), state)
        return model

    def pipeline_step(index, balance, replicas=1):
        def job(rank):
            mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "shard")) if replicas > 1 else None
            pipeline = Pipeline(mlp(seed=index), loss_fn=mse, chunks=2, balance=balance, mesh=mesh)
            state = {"model": pipeline, "optimizer": adamw(pipeline)}
            shardwise.load(tmp_path / str(index), state)
            pipeline.fit([[part[rank % replicas :: replicas] for part in batches[index]]], state["optimizer"])
            shardwise.save(tmp_path / str(index + 1), state)
            shardwise.export(pipeline, tmp_path / "export")
            return shardwise.full_state_dict(pipeline)

        train(reference := mlp(), batches[: index + 1])
        for state in run_ranks(job, len(balance) * replicas):
            assert list(state) == list(reference.state_dict())
            assert_close(state, reference.state_dict())
        assert_close(load_file(tmp_path / "export" / "model.safetensors"), reference.state_dict())

    plain_step(0)
    pipeline_step(1, [4, 2])
    pipeline_step(2, [1, 1, 4])  # The middle stage has no parameters.
    pipeline_step(3, [2, 4], replicas=2)
    train(reference := mlp(), batches)
    assert_close(plain_step(4).state_dict(), reference.state_dict())
