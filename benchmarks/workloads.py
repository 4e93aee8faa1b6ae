"""The models and batches that the benchmarks train."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 2048  # of the batches. A model's may be larger.
HUB = ("peft", "transformers.models.llama.modeling_llama")  # They take seconds, so not every rank imports them.


@dataclass(frozen=True)
class Workload:
    title: str
    build: Callable[[], nn.Module]  # a model that maps tokens to a loss, and has `blocks`
    batch: tuple[int, int]  # one rank's
    micro_batches: int = 1
    bf16: bool = False  # computes in bf16, on weights and optimizer state in fp32
    clips: bool = False
    fused: bool = True  # Otherwise AdamW is foreach.
    muon: bool = False
    imports: tuple[str, ...] = ()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


class Decoder(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.norm(self.blocks(self.embed(tokens))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class CausalLM(nn.Module):
    def __init__(self, model: nn.Module, lora: bool) -> None:
        import peft

        super().__init__()
        self.blocks = list(model.model.layers)
        self.model = (
            peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), model) if lora else model
        )
        self.train()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


def pretrained(name: str, lora: bool = False) -> nn.Module:
    from transformers import AutoModelForCausalLM

    return CausalLM(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), lora)


def llama(width: int, inner: int, depth: int, heads: tuple[int, int], words: int, lora: bool = False) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth, "vocab_size": words}
    config = LlamaConfig(num_attention_heads=heads[0], num_key_value_heads=heads[1], **sizes)
    return CausalLM(LlamaForCausalLM(config), lora)


_billion = partial(llama, 2048, 5632, 22, (32, 4), 32000)
_smol_lora = partial(pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct", lora=True)

ON_CPU = {
    "light": Workload("60M, 128 tokens", partial(Decoder, 768, 8), (1, 128)),
    "heavy": Workload("60M, 1,024 tokens", partial(Decoder, 768, 8), (4, 256)),
    "deep": Workload("48 tiny blocks", partial(Decoder, 64, 48), (1, 64)),
    "lora": Workload("SmolLM2-135M, LoRA, 2 x 32 tokens", _smol_lora, (1, 32), 2, clips=True, imports=HUB),
}
WIDE = Workload("Llama 60M, 128 tokens", partial(llama, 768, 2048, 8, (12, 12), VOCABULARY), (1, 128), imports=HUB)
ON_GPU = {
    "1b": Workload("Llama 1.1B, 8,192 tokens", _billion, (4, 2048), bf16=True, clips=True),
    "1b-short": Workload("Llama 1.1B, 512 tokens", _billion, (1, 512), bf16=True, clips=True),
    "1b-lora": Workload("LoRA, 2 x 2,048 tokens", partial(_billion, lora=True), (1, 2048), 2, bf16=True, clips=True),
}
