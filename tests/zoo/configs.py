"""Tiny configs, made from each type's default one."""

import inspect
import re
from pathlib import Path

import transformers

LAYERS, VOCABULARY = 4, 128
# A config's number takes the value of the first pattern that matches its whole name.
RULES = {
    r".*(dropout|pdrop|layerdrop|drop_path|drop_connect).*|num_kv_shared_layers": 0,
    r"n_group|topk_group|.*n_groups|first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    r".*experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|attn_layer_period|.*(key_value|kv|kv_n)_heads": 2,
    r"(.*_)?(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|num_blocks": LAYERS,
    r"(.*_)?(heads|n_head)|(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"qk_(no|ro)pe_head_dim|rotary_dim|(mamba_)?chunk_size|.*d_state|.*state_size|sliding_window|index_topk": 8,
    r".*head_dim|d_head|dim_head|d_kv|kv_channels|.*_rank|hidden_size_per_layer_input": 16,
    r".*(intermediate|ffn_hidden)_size.*|.*ffn_dim|d_ff|dff|dim_ff|d_inner|n_inner|mlp_dim|feed_forward_size": 48,
    r".*hidden_size.*|d_model|n_embd|dim|(.*_)?(emb|embed|embedding|proj)_(dim|size)": 64,
    r".*vocab(_size.*)?|codebook_size": VOCABULARY,
}
# What the rules cannot guess, by a pattern for the type.
OVERRIDES = {
    "bailing_hybrid": {
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_local_experts": 4,
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "cpmant": {"init_std": 0.02},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2|dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "use_cache": False},
    "gemma3": {"mm_tokens_per_image": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid|kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_.*|ministral": {"head_dim": 16},
    "kolibri1_1": {"kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_shape": [4, 4], "axial_pos_embds_dim": [32, 32], "max_position_embeddings": 16},
    "(u?m)?t5|longt5|switch_transformers": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba2?": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "num_key_value_heads": 4,
    },
}
STEEP = ("gemma3n", "gemma4")  # At the usual learning rate, these magnify rounding errors.


def shrink(config, overrides, is_part=False):
    """A tiny config of the same class. Lists with an entry a layer keep their ends, and so most kinds of layer."""
    fields, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if getattr(type(config), name, None) == "auto":
            continue
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = shrink(value, {}, is_part=True)
        elif isinstance(value, list | tuple) and len(value) == depth and depth > LAYERS:
            fields[name] = value[: LAYERS // 2] + value[-LAYERS // 2 :]
        elif name == "depths":
            fields[name] = [1] * len(value)
        elif type(value) is int and re.search(r"_token_(id|index)$", name):
            fields[name] = value if value < VOCABULARY else VOCABULARY - 1 - len(fields) % 20
        elif type(value) in (int, float) and value > 0 and (rules := [r for r in RULES if re.fullmatch(r, name)]):
            fields[name] = type(value)(RULES[rules[0]])
    if "kv_lora_rank" in fields:  # Latent attention has a key for every head.
        fields.update(num_key_value_heads=4, **{name: 8 for name in ["head_dim"] if name in fields})
    if (
        type(getattr(config, "patch_size", None)) is int
        and type(getattr(config, "image_size", None)) is int
        and is_part
    ):
        fields["image_size"] = 4 * config.patch_size
    if isinstance(rope := getattr(config, "rope_parameters", None), dict) and is_part and _has_mrope(config):
        pairs = int(fields.get("head_dim", 16) * rope.get("partial_rotary_factor", 1)) // 2
        fields["rope_parameters"] = rope | {"mrope_section": [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]}
    return type(config)(**fields | overrides)


def _has_mrope(config):
    """Whether a head's rotary pairs are split between time, height and width."""
    sources = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    return hasattr(config, "vocab_size") and any("mrope_section" in path.read_text() for path in sources)


def tiny_config(name, decoder):
    default = transformers.AutoConfig.for_model(name)
    role = {"is_decoder": True} if decoder and hasattr(default, "is_decoder") else {}
    return shrink(default, role | next((v for k, v in OVERRIDES.items() if re.fullmatch(k, name)), {}))
