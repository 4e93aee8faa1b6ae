"""Ordinary training code, grouped by the part of the contract that it leans on."""

import copy
import io
from contextlib import nullcontext, suppress

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import shardwise
from tests.contract.parity import Program, step_and_clear
from tests.models import WIDTH, Layer, Tower, inputs, mean_square

PROGRAMS = {"plain": Program()}
ALONE = {"mailbox"}


def program(role, **fields):
    """Register a program in which the decorated function plays `role`."""

    def register(function):
        PROGRAMS[function.__name__] = Program(**{role: function}, **fields)
        return function

    return register


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


# Ranks that differ


@program("loss")
def skipped_layers(run):
    return mean_square(run.model, path=[i for i in range(4) if (i + run.rank + run.step) % 3])


@program("loss")
def repeated_layers(run):
    return mean_square(run.model, path=[0, 1, 2, 1] * (1 + run.rank))


@program("loss")
def reordered_layers(run):
    return mean_square(run.model, path=torch.randperm(4).tolist())


@program("loss")
def unused_by_everyone_at_times(run):
    return mean_square(run.model, path=[run.step])


@program("work", steps=4)
def uneven_micro_batches(run):
    for _ in range((run.rank + 2 * run.step) % 3):
        mean_square(run.model, path=[run.step, 3]).backward()


def clip(run):
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.05)
    step_and_clear(run)
    return norm


def clip_and_zero_in_place(run):
    norm = nn.utils.get_total_norm([p.grad for p in run.model.parameters() if p.grad is not None], float("inf"))
    run.optimizer.step()
    run.optimizer.zero_grad(set_to_none=False)
    return norm


PROGRAMS["uneven_and_clipped"] = Program(work=uneven_micro_batches, update=clip, steps=4)
PROGRAMS["uneven_and_zeroed_in_place"] = Program(work=uneven_micro_batches, update=clip_and_zero_in_place, steps=4)
PROGRAMS["uneven_and_cleared_twice"] = Program(
    prepare=lambda run: run.model.zero_grad(), work=uneven_micro_batches, update=clip, steps=4
)


@program("update", work=uneven_micro_batches, steps=4)
def uneven_with_a_write_after_clearing(run):
    norm = clip(run)
    with torch.no_grad():
        run.model.last.bias.mul_(0.9)
    return norm


@program("work", slow_paths=ALONE)
def uneven_before_the_users_collective(run):
    for _ in range((run.rank + run.step) % 3):
        mean_square(run.model).backward()
    if run.sharded:
        dist.all_reduce(torch.ones(1))


@program("loss", slow_paths=ALONE)
def users_collective_inside_forward(run):
    def call(layer, x):
        if run.sharded and layer is run.model.layers[3 if run.rank else 0]:
            dist.barrier()
        return layer(x)

    return mean_square(run.model, call=call)


@program("work")
def no_sync_on_some_ranks(run):
    for last in (False, False, True):
        with shardwise.no_sync(run.model) if run.rank != 1 and not (last and run.step) else nullcontext():
            mean_square(run.model).backward()


@program("finally_", slow_paths=ALONE)
def decoding_of_different_lengths(run):
    x = inputs()
    with torch.inference_mode():
        for _ in range(1 + 3 * run.rank):
            x = run.model.features(x).tanh()
    return x


@program("finally_", slow_paths=ALONE)
def one_rank_saves_model_and_optimizer(run):
    if run.rank == run.world - 1:
        saved = through_a_file({"model": run.model.state_dict(), "state": run.optimizer.state_dict()["state"]})
        assert {type(tensor) for tensor in saved["model"].values()} == {torch.Tensor}
        return saved
    return None


@program("update", slow_paths=ALONE)
def one_rank_reads_before_clearing(run):
    run.optimizer.step()
    if not run.sharded or dist.get_rank() == 0:
        through_a_file(run.optimizer.state_dict())
        with torch.no_grad():
            run.model(inputs())
        assert run.model.last.weight.abs().max() > 0
    run.optimizer.zero_grad()


@program("update", slow_paths=ALONE)
def one_rank_logs_gradients(run):
    if not run.sharded or dist.get_rank() == 0:
        run.logged = run.model.layers[1].expand.weight.grad.abs().max().item()
    step_and_clear(run)


PROGRAMS["one_rank_logs_gradients"].finally_ = lambda run: run.logged if run.rank == 0 else None


@program("work")
def exception_in_forward_on_one_rank(run):
    def call(layer, x):
        return layer(x[:, :2] if run.rank == 1 and layer is run.model.layers[run.step] else x)

    with suppress(RuntimeError):
        mean_square(run.model, call=call).backward()


@program("work", slow_paths=ALONE)
def exception_in_backward_on_one_rank(run):
    def call(layer, x):
        if run.rank == 1 and layer is run.model.layers[run.step]:
            x.register_hook(lambda gradient: 1 / 0)
        return layer(x)

    with suppress(ZeroDivisionError):
        mean_square(run.model, call=call).backward()
    if run.sharded:
        dist.barrier()


# Weights used anywhere


@program("loss")
def method_other_than_forward(run):
    return run.model.features(inputs()).square().mean()


@program("loss")
def parent_reads_a_childs_weight(run):
    return mean_square(run.model, call=lambda layer, x: layer(x) + x @ layer.shrink.weight[:, 2:7].T)


@program("loss")
def weights_in_the_loss(run):
    matrices = [p for p in run.model.parameters() if p.ndim == 2][run.rank :]
    return mean_square(run.model) + 0.1 * sum(
        p.abs().mean() + (p.full() if run.sharded else p).norm() for p in matrices
    )


@program("build")
def tied_across_units():
    model = Tower()
    model.layers[3].expand.weight = model.layers[0].expand.weight
    model.layers[1].norm = model.layers[2].norm
    model.layers[0].second_name = model.layers[0].shrink
    return model


@program("build")
def parametrized():
    class Symmetric(nn.Module):
        def forward(self, weight):
            return weight + weight.T

    model = Tower()
    parametrize.register_parametrization(model.first, "weight", Symmetric())
    parametrizations.weight_norm(model.layers[0].expand)
    parametrizations.spectral_norm(model.layers[1].expand)
    parametrizations.orthogonal(model.layers[2].shrink)
    nn.utils.spectral_norm(model.layers[3].expand)
    return model


@program("build")
def scalars_and_mixed_dtypes():
    class Odd(Layer):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.tensor(0.5))
            self.wide = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
            self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
            self.table = nn.Parameter(torch.arange(WIDTH, dtype=torch.uint8), requires_grad=False)
            self.nothing = nn.Parameter(torch.empty(0, 3))

        def forward(self, x):
            shift = self.wide.float() * self.table + (self.phase * x).abs() + self.nothing.sum()
            return self.gate * super().forward(x) + 0.1 * shift

    return Tower(Odd)


@program("loss")
def outputs_in_a_closure(run):
    handles = [layer.register_forward_hook(lambda m, a, y: lambda: y) for layer in run.model.layers]
    loss = mean_square(run.model, call=lambda layer, x: layer(x)().mul_(0.9))
    for handle in handles:
        handle.remove()
    return loss


@program("loss")
def functional_call_with_some_weights_replaced(run):
    replaced = {"layers.1.expand.weight": run.model.layers[0].expand.weight * 2}
    return torch.func.functional_call(run.model, replaced, inputs()).square().mean()


# Any autograd


@program("work")
def retained_graph(run):
    out = run.model(inputs())
    out[:, 0].mean().backward(retain_graph=True)
    out[:, 1].square().mean().backward()


@program("work")
def forwards_first_then_backwards(run):
    for loss in [mean_square(run.model), mean_square(run.model) * mean_square(run.model)]:
        loss.backward()


@program("loss")
def gradient_penalty_on_inputs_and_weights(run):
    x = inputs().requires_grad_()
    loss = run.model(x).square().mean()
    slopes = torch.autograd.grad(loss, [x, *run.model.layers[1].parameters()], create_graph=True)
    return loss + 0.2 * sum(slope.square().sum() for slope in slopes)


@program("work")
def gradients_from_autograd_grad(run):
    parameters = list(run.model.parameters())
    for p, gradient in zip(parameters, torch.autograd.grad(mean_square(run.model), parameters), strict=True):
        p.grad = gradient if p.grad is None else p.grad + gradient


@program("work")
def backward_to_some_inputs(run):
    mean_square(run.model).backward(inputs=list(run.model.layers[run.rank].parameters()))


@program("loss")
def checkpointed_layers(run):
    reentrant = (run.step + run.rank) % 2 == 0
    return mean_square(run.model, path=[0, 1, 0, 2], call=lambda m, x: checkpoint(m, x, use_reentrant=reentrant))


@program("loss")
def checkpointed_runs_of_layers(run):
    x = checkpoint_sequential(list(run.model.layers), 2, run.model.first(inputs()), use_reentrant=run.step == 1)
    return checkpoint(run.model.last, x, use_reentrant=False).square().mean()


@program("build")
def checkpoint_inside_a_unit():
    class Thrifty(Layer):
        def forward(self, x):
            hidden = checkpoint(lambda x: F.linear(self.norm(x), self.expand.weight).sin(), x, use_reentrant=False)
            return x + checkpoint(self.shrink, hidden, use_reentrant=True)

    return Tower(Thrifty)


@program("loss")
def saved_on_cpu(run):
    with torch.autograd.graph.save_on_cpu():
        return mean_square(run.model)


@program("build")
def hooks_on_parameters():
    model = Tower()
    model.first.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model.layers[1].register_full_backward_hook(lambda module, to, _: (to[0] * 0.5,))
    return model


# Work on gradients, and updates by hand

PROGRAMS["clipped"] = Program(update=clip)


@program("update")
def clipped_by_value_and_one_by_one(run):
    nn.utils.clip_grad_value_(run.model.parameters(), 0.05)
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.3, norm_type=1.5, foreach=False)
    step_and_clear(run)
    return norm


@program("update", slow_paths={"gather"})
def statistics_of_gradients(run):
    gradients = [p.grad for p in run.model.parameters()]
    numbers = [(g.mean(), g.max(), g.isfinite().all(), g.view(-1).dot(g.flatten()), (g > 0).sum()) for g in gradients]
    numbers.append(torch.cat([g.flatten() for g in gradients]).std())
    step_and_clear(run)
    return numbers


@program("update")
def updated_by_hand(run):
    run.velocity = getattr(run, "velocity", None) or [torch.zeros_like(p) for p in run.model.parameters()]
    for index, p in enumerate(run.model.parameters()):
        run.velocity[index] = 0.5 * run.velocity[index] + p.grad
        assert isinstance(run.velocity[index], shardwise.ShardedTensor) == run.sharded
        if index % 2:
            p.data = p.data - 0.03 * run.velocity[index]
        else:
            p.data.sub_(run.velocity[index], alpha=0.03)
        p.grad = None


@program("update", steps=4)
def accumulated_over_steps_with_looks_between(run):
    norm = run.model.last.bias.grad.norm()
    if run.step % 2:
        step_and_clear(run)
    return norm


@program("update", steps=4)
def gradients_kept_across_a_clear(run):
    kept, run.kept = getattr(run, "kept", None), run.model.first.weight.grad
    step_and_clear(run)
    return None if kept is None else kept.sum()


@program("update", slow_paths={"gather"})
def edits_through_views(run):
    step_and_clear(run)
    layer = run.model.layers[run.step]
    with torch.no_grad():
        layer.expand.weight[3] = 0.25
        layer.expand.weight.T[1, ::2].mul_(-1)
        layer.shrink.weight.view(-1).clamp_(-0.2, 0.2)
        layer.shrink.bias[torch.tensor([0, 4])] += 1
        nn.init.orthogonal_(run.model.first.weight)
        run.model.last.weight.add_(torch.randn_like(run.model.last.weight), alpha=0.01)


# The model as an object


@program("prepare", steps=4)
def frozen_and_thawed(run):
    run.model.layers[1].requires_grad_(run.step != 1)
    run.model.layers[2].expand.requires_grad_(run.step >= 2)


def mostly_frozen():
    model = Tower().requires_grad_(False)
    model.layers[0].norm.requires_grad_(True)
    return model


PROGRAMS["frozen_at_first"] = Program(build=mostly_frozen, prepare=frozen_and_thawed, steps=4)


@program("update", finally_=lambda run: run.average(inputs()), slow_paths=ALONE)
def moving_average(run):
    if run.step == 0:
        run.average = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    step_and_clear(run)
    run.average.update_parameters(run.model)


@program("update", finally_=lambda run: run.average(inputs()), slow_paths=ALONE)
def equal_average(run):
    if run.step == 0:
        run.average = AveragedModel(run.model)
    step_and_clear(run)
    run.average.update_parameters(run.model)


def frozen_reference(run):
    if run.step == 0:
        run.reference = copy.deepcopy(run.model).requires_grad_(False)


@program("loss", prepare=frozen_reference)
def policy_and_reference(run):
    x = inputs()
    reference = run.reference(x) if run.rank != 1 else 0
    return (run.model(x) - 0.5 * reference).square().mean()


@program("prepare")
def state_restored(run):
    if run.step == 1:
        run.saved = copy.deepcopy(run.model.state_dict()), through_a_file(run.optimizer.state_dict())
    if run.step == 2:
        run.model.load_state_dict(run.saved[0])
        run.optimizer.load_state_dict(run.saved[1])


@program("update")
def weights_swapped_out_and_back(run):
    saved = [p.data for p in run.model.parameters()]
    for p in run.model.parameters():
        p.data = torch.full(p.shape, 0.1)
    with torch.no_grad():
        out = run.model(torch.ones(1, WIDTH))
    for p, value in zip(run.model.parameters(), saved, strict=True):
        p.data = value
    step_and_clear(run)
    return out


def cast_midway(run):
    if run.step == 1:
        run.model.double()
        run.optimizer.state.clear()


@program("loss", prepare=cast_midway)
def cast_after_sharding(run):
    return run.model(inputs().to(run.model.first.weight.dtype)).square().mean()


@program("prepare", slow_paths={"gather"})
def initialised_by_apply(run):
    def initialise(module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()
            nn.init.trunc_normal_(module.weight, std=0.3)

    if run.step == 1:
        run.model.apply(initialise)


@program("prepare")
def edited_while_gathered(run):
    with shardwise.gathered(run.model.layers[run.step]):
        layer = run.model.layers[run.step]
        assert type(layer.expand.weight) is nn.Parameter
        layer.expand.weight.data[0] = 0
        layer.shrink.bias.detach().numpy()[1] = 2


@program("work")
def trained_while_gathered(run):
    with shardwise.gathered(run.model.layers[run.rank]):
        mean_square(run.model).backward()


@program("build", options={})
def smaller_than_the_world():
    return nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1, bias=False))


PROGRAMS["smaller_than_the_world"].update = clip
PROGRAMS["optimizer_built_first"] = Program(
    optimizer=lambda model: torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.2), optimizer_first=True
)
