"""Export a model as a folder that Hugging Face's `from_pretrained` opens."""

import os

import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from shardwise.checkpoint.full import full_state_dict


def export(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write `model` to the folder `path` as safetensors, with its config. Every rank calls it."""
    state = full_state_dict(model, rank0_only=True)
    if not dist.is_initialized() or dist.get_rank() == 0:
        os.makedirs(path, exist_ok=True)
        save_pretrained = getattr(model, "save_pretrained", None)
        if save_pretrained is None:
            save_file({k: v.contiguous() for k, v in state.items()}, os.path.join(path, "model.safetensors"))
        else:
            save_pretrained(path, state_dict=state)
    if dist.is_initialized():
        dist.barrier()
