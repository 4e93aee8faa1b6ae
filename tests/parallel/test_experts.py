"""`expert_parallel=`, beside one process."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise.errors import UnsupportedError, UsageError
from tests.parallel.models import (
    MIXTURES,
    Block,
    Mixture,
    check_training,
    stock,
    text_loss,
    tokens,
    tokens_loss,
    train,
)
from tests.ranks import rank_outcomes, run_ranks
from tests.sweep import in_sweep

slow = pytest.mark.slow


def sharded(ranks=2, **options):
    return shardwise.shard(Mixture(), expert_parallel=ranks, units=[Block, "extra.*"], transport="network", **options)


def gradients(model):
    return {
        name: None if p.grad is None else getattr(p.grad, "full", p.grad.clone)()
        for name, p in model.named_parameters()
    }


def test_a_module_of_ones_own():
    def job(rank):
        for options in ({}, {"transport": "network", "recompute": True, "units": Block}, {"stage": 1}):
            model = check_training(Mixture, tokens_loss, {"expert_parallel": 2, **options}, micro_batches=2)
        assert model.blocks[0].experts.up.shape == (12, 5, 7)
        assert model.blocks[0].experts.num_experts == 12
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(twin(tokens(0, rank)), model(tokens(0, rank)))
        with torch.inference_mode():
            torch.testing.assert_close(model(tokens(0, rank)), twin(tokens(0, rank)))
        with shardwise.gathered(model):
            torch.testing.assert_close(model(tokens(0, rank)), twin(tokens(0, rank)))

    run_ranks(job, 2)


def test_after_the_first_step_only_tokens_travel_and_on_schedule():
    def job(rank):
        model = shardwise.shard(Mixture(width=64, hidden=64), expert_parallel=2, transport="network", units=Block)
        reports = []
        for _ in range(2):
            train(model, lambda model, step, share: model(tokens(0, share, 64)).sum(), [rank], steps=1)
            reports.append(shardwise.report(model))
        first, second = reports
        assert (second.tape_misses, second.slow_paths) == (first.tape_misses, ())
        assert second.gathered_bytes + second.reduced_bytes < model.blocks[0].experts.up.nbytes

    run_ranks(job, 2)


def test_other_reads_may_still_differ():
    def loss(model, step, share):
        penalty = model.blocks[0].experts.up.square().sum() if share == 1 and step else 0
        return model(tokens(step, share), detour=(step + share) % 3 == 0).square().sum() + penalty

    def job(rank):
        options = {"expert_parallel": 2, "units": [Block, "extra.*"], "transport": "network"}
        check_training(Mixture, loss, options, steps=6)

    run_ranks(job, 2)


def test_gradients_go_only_where_they_are_asked_for():
    def job(rank):
        model, plain = sharded(), Mixture()
        x = tokens(0, rank).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (model, plain)))
        assert all(gradient is None for gradient in gradients(model).values())

        model(x).sum().backward(inputs=[model.blocks[0].experts.up])
        for share in range(2):
            (plain(tokens(0, share)).sum() / 2).backward(inputs=[plain.blocks[0].experts.up])
        torch.testing.assert_close(gradients(model), gradients(plain))

        with pytest.raises(UnsupportedError, match=r"no rank has its own gradient of blocks\.1\.experts\.up"):
            torch.autograd.grad(model(x).sum(), model.blocks[1].experts.up)
        model.blocks[1].experts.down.register_hook(lambda gradient: None)
        with pytest.raises(UnsupportedError, match="to give to a hook"):
            model(x).sum().backward()
        with pytest.raises(UsageError, match="not among the 12"):
            model.blocks[0].experts(x, torch.full((len(x), 1), 12), torch.ones(len(x), 1))

    run_ranks(job, 2)


def step_without_a_batch(model):
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    ("elsewhere", "named"),
    [
        (step_without_a_batch, "rank 1: running SGD.step"),
        pytest.param(lambda model: model.blocks[1](tokens(0, 1)), "rank 1: sending tokens to blocks.1", marks=slow),
        pytest.param(lambda model: dist.barrier(), "rank 1 is in torch.distributed.barrier()", marks=slow),
    ],
    ids=["stepping", "another layer", "a collective"],
)
def test_a_rank_that_does_not_come_is_named(elsewhere, named):
    def job(rank):
        train(model := sharded(), tokens_loss, [rank], steps=2)
        return elsewhere(model) if rank else model(tokens(0, 0))

    first, _ = rank_outcomes(job, 2, seconds=60)
    assert first.error.startswith("RankError")
    assert "sending tokens to blocks.0.experts" in first.error
    assert named in first.error


def test_what_cannot_be_split_is_refused():
    with pytest.raises(UsageError, match=r"experts \(6\).*These values would work: 1, 2$"):
        shardwise.plan(Mixture(num_experts=6), world_size=4, expert_parallel=4)
    with pytest.raises(UsageError, match="found no experts"):
        shardwise.plan(torch.nn.Linear(2, 2), world_size=2, expert_parallel=2)
    with pytest.raises(UsageError, match="expected a number of ranks"):
        shardwise.plan(Mixture(), world_size=2, expert_parallel=True)


@slow
@pytest.mark.parametrize("world", [2, 3, 4])
def test_transformers_mixtures(world):
    def job(rank):
        for kind in MIXTURES:
            check_training(partial(stock, kind), text_loss, {"expert_parallel": world})
        check_training(partial(stock, "gpt_oss", experts_implementation="eager"), text_loss, {"expert_parallel": world})

    run_ranks(job, world, seconds=300)


@slow
def test_with_other_options():
    def checkpointed(model, step, share):
        x = checkpoint(model.blocks[0], tokens(step, share).requires_grad_(), use_reentrant=True)
        return checkpoint(model.blocks[1], x, use_reentrant=False).square().sum()

    def job(rank):
        hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        others = in_sweep({}, {"stage": 2}, {"memory": "1GB"})
        for options in ({"offload": "cpu", "recompute": True}, {"mesh": hybrid}, *others):
            check_training(Mixture, tokens_loss, {"expert_parallel": 2, **options}, micro_batches=2)
        check_training(Mixture, checkpointed, {"expert_parallel": 2, "transport": "network"})

        # Rounding would change the routing of one process in fp32, so bf16 is compared with gathered experts.
        results = []
        for ranks in (1, 2, 4):
            tokens_loss(model := sharded(ranks, precision="bf16"), 0, rank).backward()
            results.append(gradients(model))
        torch.testing.assert_close(results[1:], results[:1] * 2, atol=0.05, rtol=0.05)

        # The second copy of the model has no second micro-batch.
        model, plain = sharded(mesh=hybrid), Mixture()
        for step, share in [(0, 0), (0, 1), (0, 2), (0, 3), (2, 0), (2, 1)]:
            (tokens_loss(plain, step, share) / 4).backward()
            if share == rank:
                tokens_loss(model, step, share).backward()
        torch.testing.assert_close(gradients(model), gradients(plain))

    run_ranks(job, 4, seconds=300)


@slow
def test_checkpoints_move_between_any_numbers_of_ranks(tmp_path):
    def job(rank):
        plain = Mixture()
        optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-3)
        for number, ranks in enumerate((4, 1, 2)):
            model = sharded(ranks)
            state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), eps=1e-3)}
            if number:
                shardwise.load(tmp_path / str(number - 1), state)
            train(model, tokens_loss, [rank], optimizer=state["optimizer"])
            shardwise.save(tmp_path / str(number), state)
            train(plain, tokens_loss, range(4), optimizer=optimizer)
        torch.testing.assert_close(dict(shardwise.full_state_dict(model)), dict(plain.state_dict()))

    run_ranks(job, 4)


@slow
def test_lora_and_stored_weights(tmp_path):
    def adapted():
        from peft import LoraConfig, get_peft_model

        stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks, init_lora_weights=False)
        return get_peft_model(stock("qwen3_moe"), config)

    def job(rank):
        from transformers import AutoModelForCausalLM

        for options in ({}, {"recompute": True, "sequence_parallel": 2}):
            model = check_training(adapted, text_loss, {"expert_parallel": 2, **options})
            assert shardwise.report(model).slow_paths == ()

        model = check_training(partial(stock, "mixtral"), text_loss, {"expert_parallel": 2})
        shardwise.export(model, tmp_path / "out")
        plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        with shardwise.deferred_init():
            empty = stock("mixtral")
        loaded = shardwise.shard(empty, expert_parallel=2, weights=tmp_path / "out")
        torch.testing.assert_close(
            [text_loss(each, 0, rank) for each in (model, loaded)], [text_loss(plain, 0, rank)] * 2
        )

    run_ranks(job, 2, seconds=300)
