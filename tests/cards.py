"""Hides the machine's GPUs, which `shard` would otherwise choose. The `gpu` tests show them to their own ranks."""

import os

import torch

# Asking the driver itself would make CUDA unusable in the ranks, which are forked.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
# Workers and ranks inherit the list, since they could no longer find it out.
CARDS = list(filter(None, os.environ.setdefault("TESTS_CARDS", _visible if torch.version.cuda else "").split(",")))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
