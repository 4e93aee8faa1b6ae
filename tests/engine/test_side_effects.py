"""Options that run a module twice, or on copies of its arguments, must not change what it does."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from tests.contract.parity import Program, check, check_all
from tests.models import WIDTH, Layer, Tower, inputs, mean_square, tower
from tests.ranks import run_ranks


class Averaging(Layer):
    """It writes one buffer in place, one through `.data` and a large one, and replaces a fourth."""

    def __init__(self):
        super().__init__()
        for name in ("mean", "unseen", "replaced"):
            self.register_buffer(name, torch.zeros(WIDTH))
        self.register_buffer("large", torch.zeros(60_000, WIDTH))

    def forward(self, x):
        mean = x.detach().mean(0)
        self.mean.lerp_(mean, 0.5)
        self.unseen.data.add_(mean, alpha=0.1)
        self.large[7].add_(mean, alpha=0.1)
        self.replaced = self.replaced + 0.1
        return super().forward(x - self.mean - self.unseen - self.large[7] - self.replaced)


class Drawing(Layer):
    def forward(self, x):
        return super().forward(x * (random.random() + np.random.rand()))


def spectral():
    model = Tower()
    for layer in model.layers:
        nn.utils.spectral_norm(layer.expand)
    return model


def seeded_loss(run):
    random.seed(run.rank + run.step)
    np.random.seed(run.rank + run.step)
    return mean_square(run.model)


def loss_with_other_weights(run):
    doubled = {"layers.1.expand.weight": 2 * run.model.layers[1].expand.weight}
    return torch.func.functional_call(run.model, doubled, inputs()).square().mean()


DRAWING = Program(lambda: Tower(Drawing), loss=seeded_loss)


def test_a_recomputed_block_finds_the_state_of_its_first_run():
    def buffers(run):
        return dict(run.model.named_buffers())

    programs = {
        "buffers": Program(lambda: Tower(Averaging, depth=2), finally_=buffers),
        "spectral norm": Program(spectral),
        "random numbers": DRAWING,
        "functional_call": Program(loss=loss_with_other_weights),
    }

    def job(rank):
        check_all(programs, rank, recompute=True)
        draws = []
        for recompute in (False, True):
            random.seed(0)
            mean_square(shardwise.shard(tower(layer=Drawing), units=Layer, recompute=recompute)).backward()
            draws.append(random.random())
        assert draws[0] == draws[1]

    run_ranks(job, 1)  # Buffers evolve by rank and here shape the gradients, which one process could not follow.


def test_a_recomputed_block_may_hold_units():
    def square():  # With a batch as long as it is wide, a weight could pass for an activation.
        return nn.Sequential(*(nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2))) for _ in range(2)))

    def nested():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(nn.Sequential(Layer(), Layer()) for _ in range(2)))

    def job(rank):
        program = Program(square, loss=lambda run: run.model(torch.randn(8, 8)).square().mean())
        check(program, rank, units=nn.Linear, recompute="1")
        for units, recompute in [(Layer, "?"), ([Layer, "1", "2"], True), (nn.Linear, Layer), ("*.expand", Layer)]:
            check(Program(nested), rank, units=units, recompute=recompute, transport="network")

    run_ranks(job, 2)


class Noting(nn.Linear):
    def forward(self, x, notes, cache):
        y = super().forward(x * notes[0] * cache["scale"])
        notes.append(y.float().square().mean())
        cache["last"] = y
        del cache["stale"]
        return y


class Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Noting(2, 2)

    def forward(self, x):
        self.notes, self.cache = [torch.ones(())], {"scale": torch.ones(()), "stale": 0}
        return self.inner(x, self.notes, cache=self.cache)


def test_precision_keeps_a_modules_edits_to_its_arguments():
    def job(rank):
        around, x = shardwise.shard(Around(), precision="bf16"), torch.ones(2)
        inner = around(x), around.notes, around.cache
        notes, cache = [torch.ones(())], {"scale": torch.ones(()), "stale": 0}
        outermost = shardwise.shard(Noting(2, 2), precision="bf16")(x, notes, cache), notes, cache
        for y, notes, cache in (inner, outermost):
            assert (y.dtype, notes[0].dtype, cache["scale"].dtype) == (torch.bfloat16, torch.float32, torch.float32)
            assert (list(cache), cache["last"] is y) == (["scale", "last"], True)
            assert notes[1:] == [y.float().square().mean()]

    run_ranks(job, 1)


@pytest.mark.parametrize("ignore", ["layers.1.expand", "layers.1"])
def test_ignored_layers_compute_in_their_own_dtype(ignore):
    def job(rank):
        plain, x = tower().double(), inputs()
        precision = shardwise.Precision(compute=torch.float32)
        with warnings.catch_warnings(action="error"):
            model = shardwise.shard(tower().double(), units=Layer, ignore=ignore, precision=precision, memory="1GB")
            output = model(x)
        output.sum().backward()
        plain(x.double()).sum().backward()
        assert output.dtype == torch.float32
        for name in ("first", "layers.1.expand"):
            ours, theirs = (each.get_submodule(name).weight.grad for each in (model, plain))
            torch.testing.assert_close(ours.full() if name == "first" else ours, theirs, rtol=1e-4, atol=1e-5)

    run_ranks(job, 2)


def test_a_rehearsal_draws_nothing_and_calls_no_hook():
    notes = []

    def hooked():
        model = Tower()
        for layer in model.layers:
            layer.register_forward_hook(lambda module, args, y: notes.append(y.square().mean()))
        return model

    def loss(run):
        notes.clear()
        return mean_square(run.model) + sum(notes)

    def job(rank):
        with warnings.catch_warnings(action="error"):
            check_all({"hooks": Program(hooked, loss=loss), "draws": DRAWING}, rank, memory="1GB")
            shardwise.shard(tower().requires_grad_(False), memory="1GB")(inputs())

    run_ranks(job, 2)


class Counting(Tower):
    def forward(self, x):
        dist.all_reduce(rows := torch.tensor(len(x)))
        return super().forward(x).sum(), rows.item()


class Student(Tower):
    def forward(self, x, teacher):
        return (super().forward(x) - teacher(x).detach()).sum(), None


def test_a_rank_that_rehearses_alone_does_not_involve_the_others():
    def job(rank):
        teacher = shardwise.shard(tower(1), units=Layer)
        for kind, extra, cause in [(Counting, (), "calls a collective"), (Student, (teacher,), "is a sharded model")]:
            model, totals = shardwise.shard(kind(), units=Layer, memory="1GB"), []
            with pytest.warns(UserWarning, match=cause):
                for rows in [(4, 4), (6, 2), (2, 8)]:
                    loss, total = model(inputs(rows[rank]), *extra)
                    loss.backward()
                    totals.append(total)
            torch.optim.SGD(model.parameters()).step()
            assert totals == ([8, 8, 10] if kind is Counting else [None] * 3)

    run_ranks(job, 2)
