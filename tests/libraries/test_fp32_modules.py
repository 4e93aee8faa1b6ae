"""`precision=` computes what `from_pretrained(dtype=)` does, where that keeps modules in float32."""

import torch
import torch.distributed as dist
import transformers as hf

import shardwise
from shardwise.cli import main
from tests.ranks import run_ranks

TOKENS = torch.arange(3, 15).view(2, 6)


def glm():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
    model = hf.Glm4MoeForCausalLM(hf.Glm4MoeConfig(vocab_size=20, num_key_value_heads=2, **sizes, **experts))
    model.model.layers[0].mlp.gate.e_score_correction_bias.normal_()
    return model


def t5():
    """Its residual is beyond the range of fp16, as in the published models."""
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 3, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
    return model


def compare(build, dtype, folder):
    torch.manual_seed(0)
    (model := build().eval()).save_pretrained(folder)
    dist.barrier()
    plain = type(model).from_pretrained(folder, dtype=dtype)
    shardwise.shard(model, precision=shardwise.Precision(compute=dtype))
    result = model(TOKENS, labels=TOKENS)
    result.loss.backward()
    torch.testing.assert_close(result.logits, plain(TOKENS, labels=TOKENS).logits, rtol=0, atol=0)

    with shardwise.deferred_init():
        narrow = type(model)._from_config(plain.config, dtype=dtype)
    shardwise.shard(narrow, weights=folder)
    torch.testing.assert_close(shardwise.full_state_dict(narrow), plain.state_dict(), rtol=0, atol=0)


def test_logits_equal_those_of_the_model_loaded_in_that_dtype(tmp_path):
    def job(rank):
        compare(glm, torch.bfloat16, tmp_path / "glm")
        compare(t5, torch.float16, tmp_path / "t5")

    run_ranks(job, 2)


def test_a_cast_export_keeps_them_too(tmp_path):
    (model := glm()).save_pretrained(tmp_path / "plain")
    shardwise.save(tmp_path / "saved", {"model": model})
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out"), "--dtype", "bf16"]) == 0
    expected = type(model).from_pretrained(tmp_path / "plain", dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "out").state_dict(), expected, rtol=0, atol=0)
