"""Compare `plan`'s peak with the tensor memory that training takes, at every stage, with and without recomputation.

    torchrun --standalone --nproc-per-node 2 benchmarks/plan_accuracy.py

The measure uses none of Shardwise's own figures: it is every storage alive before a step, plus the most that torch's
allocator adds during it.
"""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise

Example = tuple[nn.Module, dict[str, Any]]


def llama() -> Example:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    tokens = torch.randint(4000, (2, 128))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=4000, use_cache=False))
    return model, {"input_ids": tokens, "labels": tokens}


def t5() -> Example:
    sizes = {"d_model": 256, "d_ff": 1024, "num_layers": 3, "num_heads": 4, "vocab_size": 4000}
    tokens = torch.randint(4000, (2, 96))
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": tokens, "labels": tokens}


def resnet() -> Example:
    config = transformers.ResNetConfig(depths=[2, 2, 2], hidden_sizes=[64, 128, 256], layer_type="basic")
    inputs = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}
    return transformers.ResNetForImageClassification(config), inputs


def bytes_alive() -> int:
    gc.collect()
    sizes: dict[int, int] = {}  # by the address of the storage
    for tensor in gc.get_objects():
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.numel():
            offset = tensor.storage_offset() * tensor.itemsize
            address = tensor.data_ptr() - offset
            sizes[address] = max(sizes.get(address, 0), offset + tensor.nbytes)
    return sum(sizes.values())


def most_added(step: Callable[[], None]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def measure(model: nn.Module, inputs: dict[str, Any]) -> int:
    """The peak of the third step, with whatever else this process holds."""
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    return bytes_alive() + most_added(step)


def main() -> None:
    dist.init_process_group("gloo")
    for build, stage, recompute in itertools.product((llama, t5, resnet), (3, 2, 1, 0), (False, True)):
        model = inputs = None
        gc.collect()
        dist.barrier()  # A model's shards go once every rank has dropped it.
        model, inputs = build()
        plan = shardwise.plan(model, world_size=dist.get_world_size(), inputs=inputs, device="cpu")
        shardwise.shard(model, stage=stage, recompute=recompute, transport="network", device="cpu")
        predicted, measured = plan.choice(stage, recompute).peak_bytes, measure(model, inputs)
        if dist.get_rank() == 0:
            print(
                f"{build.__name__:6} {stage=} {recompute=!s:5}  predicted {predicted / 1e6:6.1f} MB, "
                f"measured {measured / 1e6:6.1f} MB, {predicted / measured - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
