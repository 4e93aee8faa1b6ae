"""A scripted module keeps its parameters in a table that is no dict, and every walk over a model must take that."""

import torch
from torch import nn
from torch.testing import assert_close

import shardwise
from tests.models import scripted
from tests.ranks import run_ranks


def plain_and_sharded():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), scripted(nn.Linear(4, 2)))
    return {name: value.clone() for name, value in model.state_dict().items()}, shardwise.shard(model)


def test_it_can_be_edited_inside_gathered():
    def job(rank):
        expected, model = plain_and_sharded()
        with shardwise.gathered(model), torch.no_grad():
            model[1].weight.mul_(2)
        expected["1.weight"] *= 2
        assert_close(dict(shardwise.stream_weights(model)), expected)

    run_ranks(job, 2)


def test_it_is_streamed_when_adapters_are_merged():
    def job(rank):
        expected, model = plain_and_sharded()
        assert_close(dict(shardwise.stream_weights(model, merge_lora=True)), expected)

    run_ranks(job, 2)
