"""What `export` and `shardwise export` write, opened by Hugging Face's libraries."""

import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load, load_file
from torch.testing import assert_close

import shardwise
from shardwise.checkpoint.interop import bundles, hub_folder
from shardwise.checkpoint.storage import open_folder
from shardwise.checkpoint.storage.local import LocalFolder
from shardwise.cli import main
from tests.checkpoint.common import Net, assert_same
from tests.ranks import run_ranks

TOKENS = torch.arange(6).view(1, 6)
SMALL = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(seed=0):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)).eval()


def t5():
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config).eval()


def mixtral():
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=1, num_local_experts=3)
    return transformers.MixtralForCausalLM(config).eval()


def opened(path, kind=transformers.LlamaForCausalLM):
    model, found = kind.from_pretrained(path, output_loading_info=True)
    assert not any(found.values()), found
    return model


@pytest.mark.parametrize("build", [llama, t5, mixtral])
def test_from_pretrained_opens_a_live_model_and_its_checkpoint(tmp_path, build):
    model = build()
    model.config.dtype, model.generation_config.max_new_tokens = torch.bfloat16, 77
    shardwise.export(model, tmp_path / "live")
    shardwise.save(tmp_path / "saved", {"policy": model})
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "tool")]) == 0
    model.save_pretrained(tmp_path / "stock")
    for folder in ("live", "tool"):
        assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in (folder, "stock")), rtol=0, atol=0)
        assert len({(tmp_path / each / "config.json").read_text() for each in (folder, "stock")}) == 1
        again = opened(tmp_path / folder, type(model))
        assert_same(again.state_dict(), model.state_dict())
        assert again.generation_config.max_new_tokens == 77
        assert again.config.architectures == [type(model).__name__]
        assert ("lm_head.weight" in load_file(tmp_path / folder / "model.safetensors")) == (build is mixtral)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "tool"), "--dtype", "bf16"]) == 0
    assert_same(opened(tmp_path / "tool", type(model)).state_dict(), model.bfloat16().state_dict())


def test_a_checkpoint_that_does_not_list_its_conversions_gets_the_usual_ones(tmp_path, monkeypatch):
    """As those of the first release."""
    monkeypatch.setattr(
        bundles, "asdict", lambda bundle: {"weights": bundle.weights, "texts": bundle.texts, "adapter": None}
    )
    shardwise.save(tmp_path / "saved", {"model": (model := mixtral())})
    model.save_pretrained(tmp_path / "stock")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "tool")]) == 0
    assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("tool", "stock")), rtol=0, atol=0)


def test_a_large_model_is_split_and_an_export_is_replaced_in_one_step(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("mine")
    shardwise.export(old := llama(0), tmp_path)
    for seed, limit in enumerate([1200, 1200, 10**9], start=1):
        new, seen = llama(seed), []

        def watched(method, new=new, old=old, seen=seen):
            def call(*arguments):
                method(*arguments)
                weights = opened(tmp_path).state_dict()
                seen.append(torch.equal(weights["lm_head.weight"], new.lm_head.weight))
                assert_same(weights, (new if seen[-1] else old).state_dict())

            return call

        with monkeypatch.context() as patch:
            patch.setattr(hub_folder, "FILE_BYTES", limit)
            for name in ("stream", "delete"):
                patch.setattr(LocalFolder, name, watched(getattr(LocalFolder, name)))
            shardwise.export(new, tmp_path)
        assert seen == sorted(seen) and seen[-1]
        weights = {"model.safetensors"}
        if limit == 1200:
            weights = set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
            assert len(weights) > 2
            weights.add("model.safetensors.index.json")
        assert set(os.listdir(tmp_path)) == {*weights, "tokenizer.json", "config.json", "generation_config.json"}
        old = new


def test_a_plain_model_in_any_store(root):
    shardwise.export(torch.compile(Net(), backend="eager"), root)
    assert open_folder(root).names() == ["model.safetensors"]
    assert_same(load(open_folder(root).read("model.safetensors")), Net().state_dict())


def with_adapters(base):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    torch.manual_seed(1)
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", peft.LoraConfig(r=1, target_modules=["v_proj"], init_lora_weights=False))
    model.base_model.model.model.norm.modules_to_save["default"].weight.data.add_(1)
    return model.eval()


def test_adapters(tmp_path):
    model = with_adapters(llama())
    model.save_pretrained(tmp_path / "peft")

    def job(rank):
        sharded = shardwise.shard(with_adapters(llama()))
        shardwise.export(sharded, tmp_path / "live")
        shardwise.save(tmp_path / "saved", {"model": sharded})

    run_ranks(job, 2)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "tool"), "--adapters-only"]) == 0
    for folder in (tmp_path / "live", tmp_path / "tool"):
        assert sorted(os.listdir(folder)) == ["adapter_config.json", "adapter_model.safetensors", "other"]
        for name in ("adapter_model.safetensors", "other/adapter_model.safetensors"):
            assert_same(load_file(folder / name), load_file(tmp_path / "peft" / name))
        assert_same(peft.PeftModel.from_pretrained(llama(), folder)(TOKENS).logits, model(TOKENS).logits)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "both")]) == 0
    assert_same(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "both")(TOKENS).logits, model(TOKENS).logits
    )
    with pytest.raises(shardwise.ShardwiseError, match="holds an adapter"):
        shardwise.export(llama(), tmp_path / "live")


def test_an_adapter_carries_embeddings_that_were_resized(tmp_path):
    shardwise.export(llama(), tmp_path / "base")
    base = opened(tmp_path / "base")
    base.resize_token_embeddings(40, mean_resizing=False)
    shardwise.export(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])), tmp_path / "adapter")
    weights = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert_same(weights["base_model.model.model.embed_tokens.weight"], base.model.embed_tokens.weight.detach())
