import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.contract.parity import Program, check
from tests.models import inputs, mean_square
from tests.ranks import run_ranks


def in_place(model, backend):
    for layer in model.layers:
        layer.compile(backend=backend)


def wrapped(model, backend):
    for index, layer in enumerate(model.layers):
        model.layers[index] = torch.compile(layer, backend=backend)


def whole(model, backend):
    model.compile(backend=backend)


def test_a_compiled_training_step_that_reads_a_weight_from_outside():
    def work(run):
        def step(x):
            (run.model(x).square().mean() + run.model.last.weight.square().sum()).backward()

        (torch.compile(step, backend="eager") if run.sharded else step)(inputs())

    run_ranks(lambda rank: check(Program(work=work), rank, transport="network"), 2)


@pytest.mark.parametrize(("how", "recompute"), [(in_place, False), (wrapped, True), (whole, False)])
def test_compiled_blocks_match_and_compile_once(how, recompute):
    def job(rank):
        backend = CompileCounterWithBackend("aot_eager")
        counts = []

        def prepare(run):
            if run.sharded and run.step == 0:
                run.layers = list(run.model.layers)
                how(run.model, backend)
            counts.append((backend.frame_count, backend.op_count))

        def loss(run):
            call = (lambda layer, x: checkpoint(layer, x, use_reentrant=False)) if recompute else None
            return mean_square(run.model, call=call)

        def unwrap(run):
            for index, layer in enumerate(getattr(run, "layers", ())):
                run.model.layers[index] = layer

        check(Program(prepare=prepare, loss=loss, finally_=unwrap, steps=4), rank, transport="network")
        return counts[-3:]

    (frames, operations), *later = run_ranks(job, 2)[0]
    assert later == [(frames, operations)] * 2
    assert operations >= 5
    assert how is whole or frames == 1  # One graph serves every block.
