"""What a unit costs the training thread, and what may differ from one unit to the next."""

import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise import api
from tests.contract.parity import check_all
from tests.contract.programs import PROGRAMS
from tests.models import Layer, inputs, mean_square, tower
from tests.ranks import run_ranks


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call")


def test_a_step_on_the_tensors_of_an_8b_llama_takes_at_most_23_000_python_calls():
    def job(rank):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=32, use_cache=False, **sizes))
        shardwise.shard(model, units=list(model.model.layers), transport="network")
        optimizer, tokens = torch.optim.AdamW(model.parameters(), foreach=True), torch.randint(64, (1, 8))

        def step():
            model(tokens, labels=tokens).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

        return min(python_calls(step) for _ in range(6))  # A long wait for the other rank adds a few.

    assert max(run_ranks(job, 2)) <= 23_000


def test_a_bf16_gradient_is_not_cast_before_it_is_copied():
    class Casts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += str(func) == "aten._to_copy.default"
            return func(*args, **kwargs or {})

    def job(rank):
        model = shardwise.shard(tower(), units=Layer, precision="bf16")
        loss = mean_square(model)
        with Casts() as casts:
            loss.backward()
        (slope,) = torch.autograd.grad(mean_square(model), model.last.weight)
        assert (casts.count, model.last.weight.grad.dtype, slope.dtype) == (0, torch.float32, torch.float32)

    run_ranks(job, 2)


@pytest.mark.parametrize(("world", "change"), [(2, {"shards": 1}), (3, {"cuts": 32}), (3, {"cuts": "between tensors"})])
@pytest.mark.slow
def test_a_unit_may_have_its_own_mesh_or_cuts(world, change):
    def job(rank):
        def partition(*arguments, usual=api.partition):
            parts = usual(*arguments)
            return replace(parts, units=[replace(u, **change) if i % 2 else u for i, u in enumerate(parts.units)])

        api.partition = partition
        names = ["uneven_and_clipped", "edits_through_views", "moving_average", "one_rank_saves_model_and_optimizer"]
        check_all({name: PROGRAMS[name] for name in names}, rank, transport="network")
        return shardwise.shard(tower(), units=Layer).layers[0].expand.weight.local().numel()

    held = run_ranks(job, world)
    assert held == [65, 65] if "shards" in change else sum(held) == 65
    assert "shards" in change or all(count in (0, 1, 32, 33, 64, 65) for count in held)


def test_keeping_units_gathered_can_be_switched():
    def job(rank):
        model, x = shardwise.shard(tower(), units=Layer, transport="network"), inputs()

        def gathered_by_a_forward(keep):
            for unit in model.first.weight._slot.sharding.units:
                unit.keep_gathered(keep)
            before = shardwise.report(model).gathered_bytes
            with torch.no_grad():
                torch.testing.assert_close(model(x), tower()(x))
            return shardwise.report(model).gathered_bytes - before

        size = gathered_by_a_forward(False)
        return [gathered_by_a_forward(keep) / size for keep in (True, True, False, False)]

    assert run_ranks(job, 2) == [[1, 0, 1, 1]] * 2
