"""From a rank's share of a batch to the model's micro-batches. Nothing here waits for the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from shardwise.train.data.examples import IGNORE, Batch

Share = dict[str, Any]


def measured(batch: Batch) -> Share:
    """Add each row's sizes. As NumPy arrays they stay on the host, where reading them is free."""
    has_loss = batch["labels"] != IGNORE
    sizes = {
        "lengths": batch["attention_mask"].sum(1),
        "predicted": has_loss.sum(1),
        "label_lengths": (has_loss.flip(1).cumsum(1) > 0).sum(1),
    }
    return {**batch, **{name: size.numpy() for name, size in sizes.items()}}


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Tensor]
    labels: Tensor
    predicted: int
    packed: list[int] | None = None  # the lengths of the sequences in its one row
    counts: bool = True

    @classmethod
    def filler(cls, device: torch.device) -> "MicroBatch":
        """For a rank that has run out of micro-batches, while others still need its experts."""
        ones = torch.ones(1, 2, dtype=torch.long, device=device)
        return cls({"input_ids": ones, "attention_mask": ones}, ones, ones.numel(), counts=False)

    @classmethod
    def padded(cls, rows: Share) -> "MicroBatch":
        inputs = {name: rows[name] for name in ("input_ids", "attention_mask")}
        return cls(inputs, rows["labels"], int(rows["predicted"].sum()))

    @classmethod
    def trimmed(cls, rows: Share) -> "MicroBatch":
        """Padded to its own longest row. A causal model's labels are as wide as its inputs, and stay so."""
        width = int(rows["lengths"].max())
        label_width = int(rows["label_lengths"].max())
        if rows["labels"].shape == rows["input_ids"].shape:
            width = label_width = max(width, label_width)
        widths = {"input_ids": width, "attention_mask": width, "labels": label_width}
        return cls.padded(rows | {name: rows[name][:, :each].contiguous() for name, each in widths.items()})

    @classmethod
    def end_to_end(cls, rows: Share) -> "MicroBatch":
        lengths = rows["lengths"].tolist()
        if len(set(lengths)) == 1:
            return cls.trimmed(rows)

        def joined(table: Tensor) -> Tensor:
            return torch.cat([row[:length] for row, length in zip(table, lengths, strict=True)])[None]

        # With no mask, transformers would see the positions start again, and build one mask for the whole row.
        inputs = {name: joined(rows[name]) for name in ("input_ids", "attention_mask")}
        positions = torch.arange(rows["input_ids"].shape[1], device=rows["input_ids"].device)
        inputs["position_ids"] = joined(positions.expand(len(lengths), -1))
        return cls(inputs, joined(rows["labels"]), int(rows["predicted"].sum()), lengths)

    def positions(self) -> Tensor:
        """Of the predicted tokens, in the flattened batch."""
        return (self.labels.flatten() == IGNORE).byte().argsort(stable=True)[: self.predicted]


@dataclass(frozen=True)
class Splitter:
    """Cuts a share into micro-batches of so many `rows`, or else of as many as take up so many `tokens`."""

    layout: Literal["padded", "trimmed", "end_to_end"]
    rows: int | None
    tokens: int

    def __call__(self, share: Share) -> list[MicroBatch]:
        lay_out = getattr(MicroBatch, self.layout)
        return [lay_out({name: column[rows] for name, column in share.items()}) for rows in self._cuts(share)]

    def _cuts(self, share: Share) -> Iterator[slice]:
        width = max(share["input_ids"].shape[1], share["labels"].shape[1])
        start = taken = 0
        for row, length in enumerate(share["lengths"].tolist()):
            size = length if self.layout == "end_to_end" else width
            is_full = row - start == self.rows if self.rows else taken + size > self.tokens
            if is_full and taken:
                yield slice(start, row)
                start, taken = row, 0
            taken += size
        if taken:
            yield slice(start, None)
