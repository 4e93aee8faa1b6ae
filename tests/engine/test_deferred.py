import copy
import pickle

import psutil
import pytest
import torch
import transformers
from torch import nn

import shardwise
from shardwise.errors import UsageError
from tests.ranks import run_ranks


class Handmade(nn.Module):
    """Initialises in the ways that constructors do, without random numbers."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(6, 4))
        self.linear = nn.Linear(4, 4)
        self.conv = nn.Conv2d(2, 2, 3).to(memory_format=torch.channels_last)
        nn.init.eye_(self.linear.weight)
        nn.init.dirac_(self.conv.weight)
        self.conv.bias.data = torch.tensor([1.0, 2.0])
        self.linear.bias.data = torch.ones(4) * 3
        scale = torch.tensor(2.0)
        with torch.no_grad():
            self.table[0] = torch.arange(4)
            for row in range(1, 6):
                self.table[row] = self.table[row - 1] * scale
            self.table[self.table > 60] = -1
        scale += 1
        self.twin = copy.deepcopy(self.linear)
        self.linear.weight.data.mul_(5)
        self.turned = nn.Parameter(torch.ones(2, 3).cumsum(1).t_().unsqueeze_(0))
        self.frozen = nn.Parameter(torch.full((3,), self.table.sum().item()), requires_grad=False)
        self.frozen.note = "kept"
        self.tied = self.table
        self.register_buffer("mask", torch.ones(3, 3).tril(), persistent=False)
        self.register_buffer("norms", self.table.detach().norm(dim=1))
        self.norm = nn.BatchNorm1d(4)
        self.rates = torch.ones(3).cumsum(0).tolist()
        self.plain = torch.ones(2) / 4


def llama():
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 200,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, pad_token_id=3, tie_word_embeddings=True))


def random_layers():
    layers = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.LSTM(8, 8)])
    nn.init.trunc_normal_(layers[0].weight, std=1, a=-1, b=1)
    nn.init.orthogonal_(layers[1].weight)
    nn.init.normal_(layers[2].weight, generator=torch.Generator().manual_seed(1))
    return layers


def deferred(build):
    with shardwise.deferred_init():
        return build()


def test_replay_gives_what_the_constructor_would():
    def job(rank):
        model, expected = deferred(Handmade).double(), Handmade().double()
        table = model.table
        assert type(model.plain) is type(model.mask) is torch.Tensor
        torch.testing.assert_close(pickle.loads(pickle.dumps(model)).state_dict(), expected.state_dict())
        shardwise.shard(model, ignore="twin.bias")
        nn.init.constant_(model.twin.bias, 3)
        torch.testing.assert_close(shardwise.full_state_dict(model), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(
            (model.mask, model.plain, model.rates), (expected.mask, expected.plain, [1.0, 2.0, 3.0])
        )
        assert model.table is table is model.tied
        assert type(model.twin.bias) is nn.Parameter
        assert (model.frozen.note, model.frozen.requires_grad, table.requires_grad) == ("kept", False, True)
        assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)

    run_ranks(job, 2)


def test_random_values_are_rank_zeros_at_any_world_size():
    def job(rank):
        torch.manual_seed(rank)
        model, layers = shardwise.shard(deferred(llama)), shardwise.shard(deferred(random_layers))
        logits = model(torch.arange(12).view(1, 12)).logits.detach()
        return shardwise.full_state_dict(model), shardwise.full_state_dict(layers), logits, torch.rand(1)

    (alone,), three = run_ranks(job, 1), run_ranks(job, 3)
    torch.testing.assert_close(three[0], alone, rtol=0, atol=0)
    torch.testing.assert_close(three[2][:3], alone[:3], rtol=0, atol=0)
    weights, layers, logits, _ = alone
    reference = llama()
    reference.load_state_dict(weights)
    torch.testing.assert_close(logits, reference(torch.arange(12).view(1, 12)).logits)
    embedding, query = weights["model.embed_tokens.weight"], "model.layers.{}.self_attn.q_proj.weight"
    assert embedding.std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(weights[query.format(0)], weights[query.format(1)])
    assert layers["0.weight"].abs().max() <= 1
    assert layers["0.weight"].std().item() == pytest.approx(0.54, rel=0.05)
    torch.testing.assert_close(layers["1.weight"] @ layers["1.weight"].T, torch.eye(64))


def test_constructor_allocates_no_weights():
    deferred(lambda: nn.Linear(1, 1))
    before = psutil.Process().memory_info().rss
    model = deferred(lambda: nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(4))))
    assert sum(parameter.nbytes for parameter in model.parameters()) > 2**30
    assert psutil.Process().memory_info().rss - before < 2**26


def test_uninitialised_memory_is_refused():
    def job(rank):
        blank = deferred(lambda: nn.ParameterDict({"gate": torch.empty(4)}))
        with pytest.raises(UsageError, match="gate is never initialised"):
            shardwise.shard(blank)
        with pytest.raises(UsageError, match=r"weight is on the meta device.*deferred_init"):
            shardwise.shard(nn.Linear(2, 2, device="meta"))
        blank["gate"].data[:2] = 1
        with pytest.raises(UsageError, match="gate is NaN or uninitialised in places"):
            shardwise.shard(blank)

    run_ranks(job, 2)
