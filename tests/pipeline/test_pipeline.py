import copy
import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardwise.pipeline import Pipeline
from tests.pipeline.models import Apply, adamw, assert_part_of, batch, mlp, mse, train, u_net
from tests.ranks import run_ranks


@pytest.mark.parametrize("balance", [[6], [1, 5], [3, 1, 2]])
def test_training_matches_one_process_weight_by_weight(balance):
    # The sizes change from batch to batch, do not divide, and fall below the number of chunks and of stages.
    batches = [batch(rows, seed) for seed, rows in enumerate([8, 11, 3, 1, 8])]

    def job(rank):
        reference = mlp()
        expected = train(reference, batches)
        for schedule in ("gpipe", "1f1b"):
            for recompute in ("never", "always", "except_last"):
                model = mlp(seed=rank)  # Rank 0's weights count.
                pipeline = Pipeline(
                    model, loss_fn=mse, chunks=4, schedule=schedule, balance=balance, recompute=recompute
                )
                assert pipeline.fit(batches, adamw(pipeline)) == pytest.approx(expected, rel=1e-9)
                assert_part_of(pipeline, reference)
        assert (pipeline.stage, pipeline.balance) == (rank, balance)
        return [name for name, _ in pipeline.named_parameters()]

    names = run_ranks(job, len(balance))
    assert [name for stage in names for name in stage] == [name for name, _ in mlp().named_parameters()]


def test_gradients_accumulate_and_clip_as_in_one_process():
    def job(rank):
        reference, pipeline = mlp(), Pipeline(mlp(), loss_fn=mse)
        for seed in range(2):
            inputs, targets = batch(9, seed)
            (expected := mse(reference(inputs), targets)).backward()
            # Each end of the pipeline may give only what it needs.
            loss = pipeline.forward_backward(inputs if rank == 0 else None, targets if rank == 2 else None)
            assert_close(loss, expected)
        for norm_type, limit in ((2.0, 0.1), (torch.inf, 0.001)):
            expected = nn.utils.clip_grad_norm_(reference.parameters(), limit, norm_type)
            assert expected > limit
            assert float(pipeline.clip_grad_norm_(limit, norm_type)) == pytest.approx(float(expected))
            assert_part_of(pipeline, reference)

    run_ranks(job, 3)


def test_load_state_dict_takes_the_whole_model():
    def job(rank):
        pipeline, reference = Pipeline(mlp(), loss_fn=mse), mlp(seed=1)
        pipeline.load_state_dict(reference.state_dict())
        assert_part_of(pipeline, reference)
        with pytest.raises(RuntimeError, match=r'Unexpected key.s. in state_dict: "9.bias"\.'):
            pipeline.load_state_dict(reference.state_dict() | {"9.bias": torch.ones(1)})

    run_ranks(job, 2)


def test_skip_connections_cross_stages():
    batches = [batch(7, seed) for seed in range(2)]

    def job(rank):
        reference = u_net()
        expected = train(reference, batches)
        for options in ({"balance": [3, 3, 3], "recompute": "always"}, {"balance": [2, 5, 2]}, {"sample": batch(2)[0]}):
            pipeline = Pipeline(u_net(), loss_fn=mse, **options)
            assert pipeline.fit(batches, adamw(pipeline)) == pytest.approx(expected)
            assert_part_of(pipeline, reference)

    run_ranks(job, 3)


class Tagger(nn.Module):
    """Passes on a mix of things, among them a tensor that nobody uses and one whose shape depends on the data."""

    def __init__(self):
        super().__init__()
        self.embed, self.unused = nn.Embedding(10, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        hidden = self.embed(inputs["tokens"])
        extras = [self.unused(hidden), inputs["tokens"].unique(), torch.empty(0), None, "text"]
        return {"hidden": hidden.transpose(0, 1), "mask": inputs["tokens"] > 2, "scale": inputs["scale"], 1: extras}


def tagging_model():
    torch.manual_seed(0)
    unpack = Apply(lambda x: x["hidden"].transpose(0, 1) * x["mask"][..., None] * x["scale"])
    return nn.Sequential(Tagger(), unpack, nn.Linear(4, 2), Apply(lambda x: (x, x.sum(1))))


def test_nested_values_of_changing_shape_and_frozen_stages():
    def loss_fn(outputs, targets):
        return mse(outputs[0], targets[0]) + mse(outputs[1], targets[1])

    def job(rank):
        reference, pipeline = tagging_model(), Pipeline(tagging_model(), loss_fn=loss_fn, balance=[1, 3], chunks=2)
        for length in (3, 6, 4):
            inputs = {"tokens": torch.randint(10, (5, length)), "scale": 0.5}
            targets = (torch.randn(5, length, 2), torch.randn(5, 2))
            for model in (reference, pipeline):
                model.zero_grad()
                if length == 4 and hasattr(model, "0"):
                    model.get_submodule("0").requires_grad_(False)
            loss_fn(reference(inputs), targets).backward()
            pipeline.forward_backward(inputs, targets)
            assert_part_of(pipeline, reference)
            assert reference[0].unused.weight.grad is None

    run_ranks(job, 2)


def test_evaluation_uses_eval_mode_and_leaves_no_trace():
    def model():
        return nn.Sequential(*mlp(), nn.Dropout(0.5), nn.BatchNorm1d(3).double())

    def job(rank):
        reference, pipeline = model().eval(), Pipeline(model(), loss_fn=mse, balance=[3, 3, 2], chunks=9)
        inputs, targets = batch(11)
        assert_close(pipeline.evaluate(inputs, targets), mse(reference(inputs), targets))
        assert_close(pipeline.predict(inputs), reference(inputs) if rank == 2 else None)
        assert all(module.training for module in pipeline.modules())
        assert_part_of(pipeline, reference)

    run_ranks(job, 3)


def test_batch_norm_statistics_are_those_of_the_whole_batch():
    def model(momentum):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=momentum), nn.Conv2d(3, 2, 1)).double()

    def job(rank):
        for momentum, recompute in ((0.1, "never"), (None, "always")):
            reference = model(momentum)
            pipeline = Pipeline(model(momentum), loss_fn=mse, balance=[1, 2], chunks=4, recompute=recompute)
            for rows in (7, 3, 8):
                images = torch.randn(rows, 2, 3, 3, dtype=torch.float64) + torch.arange(rows).view(-1, 1, 1, 1)
                reference(images)
                pipeline.forward_backward(images, images)
            if rank == 1:
                assert_close(dict(pipeline.named_buffers()), dict(reference.named_buffers()))
                assert pipeline.get_submodule("1").track_running_stats

    run_ranks(job, 2)


def test_recomputation_runs_when_asked_and_changes_nothing():
    def block(width):
        """Draws random numbers, reads a buffer that it updates, and keeps running statistics."""
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(5, width))
        norm = nn.InstanceNorm1d(1, track_running_stats=True)
        return nn.Sequential(linear, nn.Unflatten(1, (1, width)), norm, nn.Flatten(), nn.Dropout(), nn.Tanh())

    def job(rank):
        model = nn.Sequential(block(5), block(3)).double()
        results = {}
        for recompute, runs in (("never", 4), ("except_last", 7), ("always", 8)):
            pipeline = Pipeline(copy.deepcopy(model), loss_fn=mse, chunks=4, recompute=recompute, schedule="gpipe")
            calls = []
            next(pipeline.children()).register_forward_pre_hook(lambda *_, calls=calls: calls.append(None))
            torch.manual_seed(1)
            pipeline.forward_backward(*batch(8))
            assert len(calls) == runs
            results[recompute] = [pipeline.state_dict(), [p.grad for p in pipeline.parameters()], torch.rand(1)]
            assert_close(results[recompute], results["never"], rtol=0, atol=0)

    run_ranks(job, 2)


def test_1f1b_holds_fewer_activations_than_gpipe_and_both_free_them():
    def job(rank):
        most_alive = {}
        for schedule in ("gpipe", "1f1b"):
            alive, counts = weakref.WeakSet(), []

            def watch(x, alive=alive, counts=counts):
                alive.add(hidden := x.tanh())
                counts.append(len(alive))
                return hidden * hidden

            model = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), Apply(watch)) for _ in range(3))).double()
            inputs, _ = batch(8)
            Pipeline(model, loss_fn=mse, chunks=8, schedule=schedule).forward_backward(inputs, inputs)
            assert not alive
            most_alive[schedule] = max(counts)
        return most_alive

    assert run_ranks(job, 3) == [{"gpipe": 8, "1f1b": held} for held in (3, 2, 1)]


def test_autocast_covers_forward_only():
    def job(rank):
        inputs, targets = (tensor.float() for tensor in batch(4))
        reference, pipeline = mlp().float(), Pipeline(mlp().float(), loss_fn=mse, chunks=1, recompute="always")
        with torch.autocast("cpu"):
            expected = mse(reference(inputs), targets)
            assert_close(pipeline.forward_backward(inputs, targets), expected)
        expected.backward()
        assert_part_of(pipeline, reference)

    run_ranks(job, 2)


def test_the_example_learns():
    example = str(Path(__file__).parents[2] / "examples" / "pipeline.py")
    first, held_out = run_ranks(lambda _: runpy.run_path(example)["main"]("async", steps=60), 2)[0]
    assert held_out < first / 3
