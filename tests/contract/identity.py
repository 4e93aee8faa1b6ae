"""Programs that need a parameter to be itself inside forward and backward, or that change a model after `shard`."""

import ctypes
import warnings
import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardwise
from tests.contract.parity import Program, step_and_clear
from tests.models import WIDTH, Layer, Tower, inputs, mean_square, scripted

IDENTITY = {}


def program(role, **fields):
    def register(function):
        IDENTITY[function.__name__] = Program(**{role: function}, **fields)
        return function

    return register


def layers_that(forward=None, *, build=lambda layer: None, **fields):
    """Register a program whose layers have this `forward`. `build` ends their constructor."""
    if forward is None:
        return lambda forward: layers_that(forward, build=build, **fields)

    def initialise(layer):
        Layer.__init__(layer)
        build(layer)

    kind = type("Custom", (Layer,), {"__init__": initialise, "forward": forward})
    IDENTITY[forward.__name__] = Program(lambda: Tower(kind), **fields)
    return forward


def around(layer, x, expand):
    """The usual layer, with another way to apply its first weight."""
    return x + layer.shrink(expand(layer.norm(x), layer.expand.weight).tanh())


def twice(run):
    for _ in range(2):
        mean_square(run.model).backward()


# Backward runs the model's code again


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, save, x, *parameters):
        ctx.function, ctx.parameters = function, () if save else parameters
        ctx.save_for_backward(x, *(parameters if save else ()))
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, *saved = ctx.saved_tensors
        with torch.enable_grad():
            y = ctx.function(x := x.detach().requires_grad_())
        return None, None, *torch.autograd.grad(y, [x, *saved, *ctx.parameters], gradient, materialize_grads=True)


@layers_that
def replayed_with_kept_parameters(self, x):
    return Replay.apply(lambda x: Layer.forward(self, x), False, x, *self.parameters())


@layers_that
def replayed_with_saved_parameters(self, x):
    return Replay.apply(lambda x: around(self, x, lambda h, w: h @ w.sin().T), True, x, *self.parameters())


@program("loss")
def replayed_from_outside(run):
    return mean_square(run.model, call=lambda layer, x: Replay.apply(layer, run.step % 2, x, *layer.parameters()))


@layers_that(build=lambda layer: layer.norm.requires_grad_(False))
def checkpoint_ends_a_unit(self, x):
    return checkpoint(lambda x: around(self, x, lambda h, w: h @ (2 * w).T), x, use_reentrant=False)


@program("work")
def checkpoint_of_a_weight_read_from_outside(run):
    with FlopCounterMode(display=False):
        hidden = run.model.features(inputs())
        checkpoint(lambda h: F.linear(h, run.model.last.weight), hidden, use_reentrant=False).square().mean().backward()


# The object


@layers_that(build=lambda layer: layer.shrink.requires_grad_(False))
def frozen_and_thawed_inside_forward(self, x):
    self.shrink.requires_grad_(True)
    self.expand.requires_grad_(False)
    x = Layer.forward(self, x)
    self.expand.requires_grad_(True)
    return Layer.forward(self, x)


class Bounded(nn.Parameter):
    def value(self):
        return self.tanh()


def remember_parameters(layer):
    layer.gain = Bounded(torch.rand(WIDTH))
    layer.factors, layer.known = {layer.expand.weight: 0.5}, [id(p) for p in layer.parameters()]


@layers_that(build=remember_parameters)
def known_by_identity_and_class(self, x):
    assert [id(p) for p in self.parameters()] == self.known and self.gain.is_leaf
    assert [type(p).__name__ for p in (self.gain, self.expand.weight)] == ["Bounded", "Parameter"]
    return around(self, x * self.gain.value(), lambda h, weight: F.linear(h, weight * self.factors.get(weight, 1)))


@layers_that
def cached_on_the_weight_until_its_version_changes(self, x):
    weight = self.expand.weight
    if getattr(weight, "cached_at", None) != weight._version:
        weight.cached_at, weight.rounded = weight._version, weight.detach().round(decimals=2)
    return around(self, x, lambda h, weight: F.linear(h, weight.rounded + weight - weight.detach()))


@layers_that
def hook_added_inside_forward(self, x):
    if not hasattr(self.expand.weight, "handle"):
        self.expand.weight.handle = self.expand.weight.register_hook(lambda gradient: 3 * gradient)
    return Layer.forward(self, x)


def product(backward):
    """`x @ weight.T` with this backward, which gets the gradient, `x`, the saved weight and a weakly kept one."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            ctx.weight = weakref.ref(weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors, ctx.weight())

    return Product.apply


def flush_main_gradients(run):
    mean_square(run.model).backward()
    for weight in (layer.expand.weight for layer in run.model.layers):
        weight.backward(weight.main_grad.to(weight))
        del weight.main_grad


@layers_that(work=flush_main_gradients)
def attribute_of_a_saved_weight(self, x):
    def backward(gradient, x, saved, kept):
        saved.main_grad = gradient.T @ x
        return gradient.to(kept.dtype) @ kept, None

    return around(self, x, product(backward))


def freeze_with_a_scale(layer):
    layer.expand.weight.requires_grad_(False).scale = 0.5


@layers_that(build=freeze_with_a_scale)
def attribute_of_a_saved_frozen_weight(self, x):
    return around(self, x, product(lambda gradient, x, saved, kept: (saved.scale * gradient @ saved, None)))


@layers_that(work=twice)
def backward_adds_into_grad(self, x):
    def backward(gradient, x, saved, kept):
        if kept.grad is None:
            kept.grad = gradient.T @ x
        else:
            saved.grad.addmm_(gradient.T, x)
        return gradient @ saved, None

    return around(self, x, product(backward))


def step_and_zero(run):
    run.optimizer.step()
    run.optimizer.zero_grad(set_to_none=False)


IDENTITY["backward_adds_into_zeroed_grad"] = Program(IDENTITY["backward_adds_into_grad"].build, update=step_and_zero)


@layers_that
def kernel_reads_memory_in_backward(self, x):
    def backward(gradient, x, saved, kept):
        copy = torch.empty(kept.shape, dtype=kept.dtype)
        ctypes.memmove(copy.data_ptr(), kept.data_ptr(), copy.nbytes)
        return gradient @ copy, gradient.T @ x

    return around(self, x, product(backward))


def frozen_kernel_in_a_recomputed_block(layer, x):
    def backward(gradient, x, saved, kept):
        assert saved.data_ptr()
        return gradient @ saved, None

    return around(layer, x, product(backward))


layers_that(
    frozen_kernel_in_a_recomputed_block,
    build=lambda layer: layer.expand.requires_grad_(False),
    options={"units": Layer, "recompute": True},
)


@program("loss")
def fused_loss_outside_forward(run):
    class Chunked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight):
            to_weight = torch.zeros_like(weight)
            for rows in hidden.split(2):
                to_weight += (rows @ weight.T).T @ rows
            ctx.save_for_backward(hidden @ weight.T @ weight, to_weight)
            return (hidden @ weight.T).square().sum() / 2

        @staticmethod
        def backward(ctx, gradient):
            return tuple(gradient * saved for saved in ctx.saved_tensors)

    return Chunked.apply(run.model.features(inputs()), run.model.last.weight) / 20


def script_a_layer(layer):
    layer.expand = scripted(layer.expand)


@layers_that(build=script_a_layer)
def scripted_submodule(self, x):
    return Layer.forward(self, x)


@program("build", options={"units": "layers.?"})
def scripted_units():
    model = Tower()
    model.layers = nn.ModuleList(map(scripted, model.layers))
    return model


IDENTITY["scripted_and_recomputed"] = Program(
    IDENTITY["scripted_submodule"].build, options={"units": Layer, "recompute": True}
)


# Gradients inside `gathered`


@program("update", slow_paths={"gather"})
def gradients_read_and_edited_while_gathered(run):
    layer = run.model.layers[run.step]
    with shardwise.gathered(layer):
        saliency = sum((p * p.grad).abs().sum().item() for p in layer.parameters())
        layer.expand.weight.grad[:9] = 0
        layer.shrink.bias.grad = None
    step_and_clear(run)
    return saliency


IDENTITY["gradients_while_gathered_on_an_idle_rank"] = Program(
    work=lambda run: mean_square(run.model).backward() if run.rank == run.world - 1 else None,
    update=gradients_read_and_edited_while_gathered,
    slow_paths={"gather"},
)


# Changes after `shard`


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


@program("after_shard", slow_paths=None)
def parametrized_after_shard(model):
    parametrize.register_parametrization(model.first, "weight", Symmetric())
    parametrizations.weight_norm(model.layers[1].expand)
    parametrize.register_parametrization(model.layers[3].norm, "bias", nn.Tanh())
    parametrize.remove_parametrizations(model.layers[3].norm, "bias")


@program("after_shard", slow_paths=None)
def parametrized_with_buffers_after_shard(model):
    parametrizations.orthogonal(model.layers[2].shrink)
    parametrizations.spectral_norm(model.layers[0].expand).eval()


@program("after_shard", slow_paths=None)
def pruned_and_normalised_after_shard(model):
    prune.l1_unstructured(model.layers[0].expand, "weight", 0.3)
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model.layers[1].shrink)


@program("after_shard", prepare=lambda run: run.model.last.requires_grad_(run.step > 0))
def frozen_head_added_and_thawed_later(model):
    model.last = nn.Linear(WIDTH, 2)


@program("after_shard")
def layers_replaced_and_tied_after_shard(model):
    model.last = nn.Linear(WIDTH, 2)
    model.layers[1].shrink = nn.Sequential(model.layers[1].shrink, nn.Linear(WIDTH, WIDTH))
    model.layers[2].expand.weight = model.layers[0].expand.weight
