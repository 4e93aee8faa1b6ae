"""Every tuner of the installed peft trains as in one process, and its export opens."""

import copy
import dataclasses
import traceback

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise
from tests.ranks import run_ranks

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
# What each config gets, if it has such a field.
USUAL = {
    "task_type": "CAUSAL_LM",
    "target_modules": ["q_proj", "up_proj"],
    "num_virtual_tokens": 3,
    "r": 4,
    "encoder_hidden_size": 8,
}
OPTIONS = {
    "ADALORA": {"total_step": 10, "r": 8},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [1, 2, 3], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": ["up_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "SHADOW": {"target_modules": None},
    "OFT": {"r": 0, "oft_block_size": 8},
    "ROAD": {"group_size": 8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [3, 4]},
    "VBLORA": {"vector_length": 8, "num_vectors": 4},
    "WAVEFT": {"n_frequency": 20},
}
REFUSED = {"CPT", "PACA"}  # They write weights in forward.
TASK_IDS = {"MULTITASK_PROMPT_TUNING", "POLY"}


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))


def qwen_with_fused_experts():
    torch.manual_seed(0)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_key_value_heads": 2}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **experts))


def tuned(name, folder):
    if name == "experts":
        return peft.get_peft_model(qwen_with_fused_experts(), peft.LoraConfig(r=2, target_modules="all-linear"))
    options = OPTIONS.get(name, {})
    if name == "XLORA":
        for adapter in "01":
            config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
            peft.get_peft_model(llama(), config).save_pretrained(folder / adapter)
        options = {"hidden_size": 32, "adapters": {adapter: str(folder / adapter) for adapter in "01"}}
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name]
    fields = {field.name for field in dataclasses.fields(kind)}
    return peft.get_peft_model(llama(), kind(**{key: USUAL[key] for key in USUAL.keys() & fields} | options))


def train(model, name, ranks):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for step in range(2):
        for rank in ranks:
            torch.manual_seed(2 * step + rank)
            tokens = torch.randint(3, 40, (2, 6))
            more = {"task_ids": torch.zeros(2, dtype=torch.long)} if name in TASK_IDS else {}
            loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens, **more).loss
            (loss / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def compare(name, rank, folder):
    own = folder / f"{name}-{rank}"
    plain, model = tuned(name, own), tuned(name, own)
    start = copy.deepcopy(dict(plain.named_parameters()))
    train(plain, name, [0, 1])
    assert any(not torch.equal(start[key], value) for key, value in plain.named_parameters())
    if name in REFUSED:
        with pytest.raises(shardwise.ShardwiseError, match="was written inside forward"):
            train(shardwise.shard(model), name, [rank])
        return
    train(shardwise.shard(model), name, [rank])
    torch.testing.assert_close({key: p.full() for key, p in model.named_parameters()}, dict(plain.named_parameters()))
    shardwise.export(model, folder / name)
    plain.save_pretrained(own / "saved")
    torch.testing.assert_close(
        *(load_file(each / "adapter_model.safetensors") for each in (folder / name, own / "saved"))
    )


@pytest.mark.parametrize(
    "names",
    [["experts", "LORA"], pytest.param([kind.value for kind in peft.PeftType], marks=pytest.mark.slow)],
    ids=["lora", "all"],
)
def test_tuners_match_one_process(names, tmp_path):
    def job(rank):
        faults = {}
        for name in names:
            try:
                compare(name, rank, tmp_path)
            except Exception:
                faults[name] = traceback.format_exc(-3)
        return faults

    first, second = run_ranks(job, 2, seconds=300)
    faults = second | first
    assert not faults, "\n".join(f"{name}: {text}" for name, text in faults.items())
