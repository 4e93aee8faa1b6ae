"""One model type: what one plain process makes of it, and what the ranks must match."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import shardwise
from shardwise.cli import main
from tests.zoo.batches import FAMILIES
from tests.zoo.configs import STEEP, tiny_config

CLOSE, EQUAL = {"rtol": 1e-5, "atol": 2e-6}, {"rtol": 0, "atol": 0}
MOST_PARAMETERS = 20_000_000


@dataclass
class Subject:
    family: str
    name: str
    folder: Path
    feed: object = None
    reloads: bool = False  # Whether transformers itself loads what it saved.

    def build(self, config=None):
        torch.manual_seed(0)
        config = config or tiny_config(self.name, decoder=self.family == "causal")
        return FAMILIES[self.family][0].from_config(config, dtype=torch.float32)

    def start(self):
        model = self.build()
        model.load_state_dict(torch.load(self.folder / "start.pt"))
        return model

    def run(self, model, seed):
        torch.manual_seed(seed)
        numpy.random.seed(seed)  # Speech models mask their input with it.
        return model(**self.feed(model))

    def train(self, model, ranks):
        rate = 0.001 if self.name.startswith(STEEP) or self.family in ("speech", "ctc") else 0.05
        optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, weight_decay=0.1)
        for step in range(2):
            optimizer.zero_grad()
            for rank in ranks:
                (self.run(model.train(), 1 + 2 * step + rank).loss / len(ranks)).backward()
            optimizer.step()
        state = shardwise.full_state_dict(model) if len(ranks) == 1 else model.state_dict()
        return {name: state[name] for name, _ in model.named_parameters() if name in state}

    @torch.no_grad()
    def logits(self, model):
        return self.run(model.eval(), 0).logits

    def prepare(self):
        """In one plain process. It raises if that cannot train the model, or not repeatably."""
        transformers.logging.set_verbosity_error()
        with torch.device("meta"):
            assert self.build().num_parameters() <= MOST_PARAMETERS, "it cannot be made small"
        model, twin = self.build(), self.build()
        *others, last = FAMILIES[self.family][1]
        for self.feed in others:
            with suppress(Exception):
                self.run(self.build(), 0).loss.backward()
                break
        else:
            self.feed = last
        for tensor in [p for p in model.parameters() if p.requires_grad]:
            tensor.data += 0.02 * torch.randn_like(tensor)  # Or a weight that is not loaded could pass for one that is.
        torch.save(model.state_dict(), self.folder / "start.pt")
        twin.load_state_dict(model.state_dict())
        for tensor in twin.parameters():
            tensor.data *= 1 + 1e-7 * torch.randn(tensor.shape)
        trained = self.train(model, [0, 1])
        assert_close(self.train(twin, [0, 1]), trained, **CLOSE, msg="it magnifies rounding errors")
        torch.save(trained, self.folder / "trained.pt")
        with suppress(Exception):
            (model := self.start()).save_pretrained(self.folder / "saved")
            model.save_pretrained(self.folder / "unconverted", save_original_format=False)
            loaded = FAMILIES[self.family][0].from_pretrained(self.folder / "saved")
            assert_close(self.logits(loaded), self.logits(model), **CLOSE)
            torch.save((loaded.state_dict(), self.logits(loaded)), self.folder / "loaded.pt")
            self.reloads = True
        return self

    def compare(self, rank):
        transformers.logging.set_verbosity_error()
        model = shardwise.shard(self.start())
        if self.reloads:
            self._compare_exports(model, rank)
            for name in ("saved", "unconverted"):
                self._compare_loading(self.folder / name)
        assert_close(self.train(model, [rank]), torch.load(self.folder / "trained.pt"), **CLOSE)

    def _compare_exports(self, model, rank):
        shardwise.export(model, self.folder / "live")
        shardwise.save(self.folder / "checkpoint", {"model": model})
        if rank == 0:
            assert main(["export", str(self.folder / "checkpoint"), str(self.folder / "tool")]) == 0
            for name in ("live", "tool"):
                folders = self.folder / name, self.folder / "saved"
                assert_close(*(load_file(folder / "model.safetensors") for folder in folders), **EQUAL)
                ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in folders)
                assert ours == theirs, [key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)]
        dist.barrier()

    def _compare_loading(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        with shardwise.deferred_init():
            model = self.build(config)
        shardwise.shard(model, weights=folder)
        state, logits = torch.load(self.folder / "loaded.pt")
        assert_close(shardwise.full_state_dict(model), state, **EQUAL)
        assert_close(self.logits(model), logits, **CLOSE)
