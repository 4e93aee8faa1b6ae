"""A parameter keeps its identity, and a shard's value never passes for the whole tensor's."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import shardwise
from shardwise import ShardedTensor
from tests.models import Layer, mean_square, scripted, tower
from tests.ranks import run_ranks


class Tagged(nn.Parameter):
    def shout(self):
        return self.tag.upper()


def test_identity_attributes_hooks_and_format_survive():
    def job(rank):
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.bias = Tagged(model.bias.data)
        model.bias.tag, calls = "decay", []
        weight, stride = model.weight, model.weight.stride()
        handle = weight.register_hook(lambda gradient: calls.append("hook"))
        weight.register_post_accumulate_grad_hook(lambda p: calls.append(type(p.grad)))

        shardwise.shard(model)
        model.register_forward_pre_hook(lambda m, _: calls.append((m.bias.tag, m.weight.stride())))
        assert model.weight is weight and isinstance(weight, nn.Parameter) and isinstance(weight, ShardedTensor)
        assert (type(model), list(model.state_dict()), model.bias.shout()) == (nn.Conv2d, ["weight", "bias"], "DECAY")
        model(torch.ones(1, 3, 2, 2)).sum().backward()
        assert calls == [("decay", stride), "hook", ShardedTensor]
        assert weight.stride() == weight.full().stride() == weight.grad.stride() == stride
        handle.remove()
        model(torch.ones(1, 3, 2, 2)).sum().backward()
        assert calls.count("hook") == 1

        before = weight.full()
        model.to(memory_format=torch.contiguous_format).half()
        assert model.weight is weight and weight.is_contiguous() and weight.grad.dtype == torch.float16
        torch.testing.assert_close(weight.full(), before.half())

    run_ranks(job, 2)


def test_every_way_out_gives_the_whole_value():
    def job(rank):
        plain = tower().layers[0].shrink.weight.detach()
        weight = shardwise.shard(tower(), units="*.shrink").layers[0].shrink.weight
        for tensor in (
            weight.detach(),
            copy.deepcopy(weight.detach()),
            torch.zeros_like(weight).copy_(weight).detach(),
        ):
            assert isinstance(tensor, ShardedTensor) and tensor.local().numel() < plain.numel()
            assert tensor.tolist() == plain.tolist() and np.array_equal(np.asarray(tensor), plain.numpy())
            assert torch.equal(pickle.loads(pickle.dumps(tensor)), plain)
            assert f"{tensor[1, 2]:.3f}" == f"{plain[1, 2]:.3f}" and float(tensor.max()) == float(plain.max())
            assert [row.full().tolist() for row in tensor] == plain.tolist()
        assert type(weight * 2) is torch.Tensor and type(weight.clone()) is torch.Tensor
        assert "shape=(5, 13)" in repr(weight)

    run_ranks(job, 2)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_callers_in_cpp_get_the_stored_value_or_an_error(precision):
    def job(rank):
        plain, weight = tower().first.weight, shardwise.shard(tower(), precision=precision).first.weight
        assert torch.as_tensor(weight) is weight and weight.new_tensor(0.1) == plain.new_tensor(0.1)
        for read in (
            scripted(nn.Tanh()),
            lambda w: torch.ones(1).to(w),
            lambda w: w.as_subclass(torch.Tensor) * 2,
        ):
            torch.testing.assert_close(read(weight), read(plain))
        torch.testing.assert_close(weight.view_as(weight) * 2, plain * 2)
        weight.requires_grad_(False)
        for touch in (torch.Tensor.numpy, torch.utils.dlpack.to_dlpack, lambda w: w.apply_(abs)):
            with pytest.raises(RuntimeError):
                touch(weight)

    run_ranks(job, 2)


def test_load_state_dict_with_assign_keeps_the_model_sharded():
    def job(rank):
        model = shardwise.shard(tower(), units=Layer)
        parameters, wanted = list(model.parameters()), tower(seed=1).double().state_dict()
        model.load_state_dict(wanted, assign=True)
        assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        torch.testing.assert_close(dict(shardwise.full_state_dict(model)), dict(wanted))

    run_ranks(job, 2)


def test_buffers_and_gradients_from_before_sharding():
    def job(rank):
        model = tower()
        model.register_buffer("offset", torch.full((2, 3), float(rank)).T)
        model.last.bias.grad = torch.full((2,), float(rank))
        shardwise.shard(model, units=Layer)
        return model.offset.tolist(), model.last.bias.grad.tolist(), model.first.bias.grad

    assert run_ranks(job, 2) == [([[0, 0]] * 3, [0.5, 0.5], None)] * 2


def test_training_goes_on_after_an_interrupt_inside_forward():
    def interrupt(layer, x):
        raise KeyboardInterrupt

    def job(rank):
        model = shardwise.shard(tower(), units=Layer, transport="network")
        try:
            mean_square(model, call=interrupt)
        except KeyboardInterrupt:
            print("interrupted")
        mean_square(model).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return all(isinstance(p, ShardedTensor) and p.grad is not None for p in model.parameters())

    assert run_ranks(job, 2) == [True, True]
