"""The training loop. Nothing here knows that the model is sharded: it is the loop that DDP would run."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from shardwise.adascale import AdaScale
from shardwise.comm.group import RankGroup
from shardwise.errors import ShardwiseError
from shardwise.train.data.examples import IGNORE, Batch
from shardwise.train.options import Options

_COUNTS = "counts"


class DivergedError(ShardwiseError):
    """The loss or the gradient is not finite."""


@dataclass
class Trainer:
    model: Any
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    group: RankGroup
    options: Options
    seq_len: int

    def step(self, batch: Batch, lr: float) -> dict[str, float]:
        """One update from this rank's share of a global batch, which may have no rows."""
        self.model.train()
        tokens = self._total(_count(batch))
        loss = torch.zeros((), device=batch["labels"].device)
        for micro_batch in self._split(batch):
            part = summed_loss(self.model, micro_batch) / tokens
            # Gradients are averaged over ranks, and the parts are to be added up.
            self.scaler.scale(part * self.group.size).backward()
            loss += part.detach()

        self.scaler.unscale_(self.optimizer)
        total = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.options.clip or math.inf)
        share, norm = torch.stack(
            [loss, total.to(loss, non_blocking=True)]
        ).tolist()  # The step's one wait for the device.
        mean = _finite("loss", self._total(share))
        if not self.scaler.is_enabled():  # The scaler expects overflows, and skips those steps.
            _finite("gradient's norm", norm)

        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        gain = {"gain": self.optimizer.gain()} if isinstance(self.optimizer, AdaScale) else {}
        return {"loss": mean, "lr": lr, "grad_norm": norm, "tokens": tokens, **gain}

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss over all tokens of all ranks."""
        self.model.eval()
        loss, tokens = 0.0, 0
        for batch in batches:
            loss += sum(summed_loss(self.model, micro_batch).item() for micro_batch in self._split(batch))
            tokens += _count(batch)
        return _finite("loss after the update", self._total(loss) / self._total(tokens))

    def _split(self, batch: Batch) -> Iterator[Batch]:
        rows = len(batch["labels"])
        # A share of short rows may be larger than an equal one, but takes no more room than that of the longest rows.
        width = max(batch["input_ids"].shape[1], batch["labels"].shape[1], 1)
        size = (
            self.options.micro_batch_size
            or max(self.seq_len, width) * math.ceil(self.options.batch_size / self.group.size) // width
        )
        for start in range(0, rows, size):
            yield {name: tensor[start : start + size] for name, tensor in batch.items()}

    def _total(self, number: float) -> float:
        total: float = sum(self.group.share("adding up a loss or a count of tokens", number))
        return total


def counted(batch: Batch) -> dict[str, Any]:
    """Add each row's number of predicted tokens. As a NumPy array it stays on the host, where reading it is free."""
    return {**batch, _COUNTS: (batch["labels"] != IGNORE).sum(1).numpy()}


def summed_loss(model: Any, batch: Batch) -> torch.Tensor:
    inputs, labels = {name: batch[name] for name in ("input_ids", "attention_mask")}, batch["labels"]
    if model.config.is_encoder_decoder:
        inputs["labels"] = labels  # It makes its decoder's input from them. Its own loss is a mean, maybe in 16 bits.
    logits = model(**inputs, use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORE, reduction="sum")


def learning_rate(step: int, steps: int, options: Options) -> float:
    """The rate of a step, counted from 1. It has no state, so a run given more steps follows the longer curve."""
    if step <= options.warmup_steps:
        return options.peak_lr * step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (steps - options.warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.peak_lr * shapes[options.schedule]


def build_optimizer(model: torch.nn.Module, options: Options, ranks: int) -> torch.optim.Optimizer:
    optimizer = _stock_optimizer(model, options)
    if not options.adascale:
        return optimizer
    share = math.ceil(options.batch_size / ranks)
    return AdaScale(optimizer, num_gradients_to_accumulate=math.ceil(share / (options.micro_batch_size or share)))


def _stock_optimizer(model: torch.nn.Module, options: Options) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": parameters, "weight_decay": decay}
        for decay, matrices in ((options.weight_decay, True), (0.0, False))
        if (parameters := [parameter for parameter in trained if (parameter.ndim > 1) == matrices])
    ]
    if options.optimizer == "adamw":
        return torch.optim.AdamW(groups, options.peak_lr, fused=True)
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, options.peak_lr, momentum=0.9)
    return torch.optim.Adafactor(groups, options.peak_lr)


def _count(batch: Batch) -> int:
    return int(batch[_COUNTS].sum())


def _finite(what: str, value: float) -> float:
    if not math.isfinite(value):
        raise DivergedError(f"the {what} is {value}")
    return value
