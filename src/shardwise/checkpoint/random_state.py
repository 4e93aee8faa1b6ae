"""The global random number generators of one rank: torch's, its device's, Python's and NumPy's."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardwise.checkpoint.format.tensorfile import bytes_of
from shardwise.checkpoint.format.values import Json, decode, encode


def capture() -> Json:
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "torch": bytes(bytes_of(torch.get_rng_state())),
        "python": [version, np.array(words, "<u4").tobytes(), gauss],
    }
    legacy: Any = np.random.get_state(legacy=False)
    if legacy["bit_generator"] == "MT19937":
        key, position = legacy["state"]["key"].astype("<u4").tobytes(), legacy["state"]["pos"]
        state["numpy"] = [key, position, legacy["has_gauss"], legacy["gauss"]]
    if (device := _device()) is not None and torch.get_device_module(device).is_initialized():
        state[device] = bytes(bytes_of(torch.get_device_module(device).get_rng_state()))
    return encode(state, "random", lambda value, path: None)


def restorer(saved: Json) -> Callable[[], None]:
    """Check the saved state on spare generators, and return a function that sets the global ones."""
    state = decode(saved)
    version, words, gauss = state["python"]
    python = (version, tuple(np.frombuffer(words, "<u4").tolist()), gauss)
    random.Random(0).setstate(python)
    torch.Generator().set_state(_tensor(state["torch"]))
    numpy: Any = None
    if "numpy" in state:
        key, *rest = state["numpy"]
        numpy = ("MT19937", np.frombuffer(key, "<u4").astype(np.uint32), *rest)
        np.random.RandomState(0).set_state(numpy)

    def restore() -> None:
        random.setstate(python)
        torch.set_rng_state(_tensor(state["torch"]))
        if numpy is not None:
            np.random.set_state(numpy)
        if (device := _device()) in state and torch.get_device_module(device).is_available():
            torch.get_device_module(device).set_rng_state(_tensor(state[device]))

    return restore


def _device() -> str | None:
    device = torch.accelerator.current_accelerator()
    usable = device is not None and hasattr(getattr(torch, device.type, None), "is_initialized")
    return device.type if device is not None and usable else None


def _tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
