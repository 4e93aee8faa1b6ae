"""Turn rows into examples: token ids, and the labels that the loss is taken on."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch.nn.utils.rnn import pad_sequence

from shardwise.train.data.files import DataError, Notes
from shardwise.train.data.meaning import Interpreter
from shardwise.train.data.replies import Template
from shardwise.train.data.rows import Row

IGNORE = -100  # The label of a position that has no loss.

Batch = dict[str, torch.Tensor]


class Example(TypedDict):
    """`labels[i]` is what the model should predict at position i: of the input, or of the decoder if it has one."""

    input_ids: list[int]
    labels: list[int]


def tokens_in(example: Example) -> int:
    return len(example["input_ids"]) + len(example["labels"])


def collate(examples: list[Example], *, pad: int) -> Batch:
    def padded(rows: Iterable[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    return {
        "input_ids": padded((example["input_ids"] for example in examples), pad),
        "attention_mask": padded(([1] * len(example["input_ids"]) for example in examples), 0),
        "labels": padded((example["labels"] for example in examples), IGNORE),
    }


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    seq_len: int
    seq2seq: bool
    source_prefix: str = ""
    follows_tags: bool = False  # Those of the chat template: see `Template`.

    def examples(self, rows: Iterable[Row], notes: Notes) -> Iterator[Example]:
        for kind, run in itertools.groupby(self._meant(rows, notes), key=lambda row: row.kind):
            if kind == "text":
                yield from self._packed(run)
            elif kind == "chat":
                yield from filter(None, (self._chat(row, notes) for row in run))
            else:
                yield from filter(None, self._pairs(run, notes))

    def _meant(self, rows: Iterable[Row], notes: Notes) -> Iterator[Row]:
        has_chats = bool(self.tokenizer.chat_template) and not self.seq2seq
        for row in filter(None, map(Interpreter(has_chats, self.source_prefix, notes), rows)):
            if self.seq2seq and row.kind != "pair":
                raise DataError(row.place, "a sequence-to-sequence model needs --source-column and --target-column")
            yield row

    def _encode(self, texts: list[str], *, special: bool) -> list[list[int]]:
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]
        return ids

    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens that open and close a document for a causal model."""
        first, end = self._encode(["a"], special=True)[0][0], self.tokenizer.eos_token_id
        return [first] if first == self.tokenizer.bos_token_id else [], [] if end is None else [end]

    def _packed(self, rows: Iterable[Row]) -> Iterator[Example]:
        """Documents end to end, cut into full sequences, so that none is padded or truncated."""
        opening, closing = self._frame()
        ids: list[int] = []
        for group in _groups(rows):
            for row, body in zip(group, self._encode([row.values[0] for row in group], special=False), strict=True):
                ids += opening * row.starts + body + closing * row.ends
            # A sequence's last label is the next one's first input, so every token is predicted once.
            starts = range(0, len(ids) - self.seq_len, self.seq_len)
            for start in starts:
                yield _causal(ids[start : start + self.seq_len + 1])
            del ids[: len(starts) * self.seq_len]
        if len(ids) > 1:
            yield _causal(ids)

    def _pairs(self, rows: Iterable[Row], notes: Notes) -> Iterator[Example | None]:
        for group in _groups(rows):
            sources = [row.values[0] for row in group]
            targets = [row.values[1] for row in group]
            yield from (self._seq2seq_pairs if self.seq2seq else self._causal_pairs)(group, sources, targets, notes)

    def _seq2seq_pairs(
        self, rows: list[Row], sources: list[str], targets: list[str], notes: Notes
    ) -> Iterator[Example]:
        def fitted(side: str, what: str, texts: list[str]) -> Iterator[list[int]]:
            whole = self.tokenizer(**{side: texts}, verbose=False)["input_ids"]
            for row, text, ids in zip(rows, texts, whole, strict=True):
                if len(ids) > self.seq_len:
                    notes.add(f"{what} truncated to fit --seq-len", row.place)
                    ids = self.tokenizer(**{side: text}, truncation=True, max_length=self.seq_len)["input_ids"]
                yield ids

        for source, target in zip(
            fitted("text", "sources", sources), fitted("text_target", "targets", targets), strict=True
        ):
            yield Example(input_ids=source, labels=target)

    def _causal_pairs(self, rows: list[Row], sources: list[str], targets: list[str], notes: Notes) -> Iterator[Example]:
        opening, closing = self._frame()
        room = self.seq_len + 1
        # A line break marks where the answer starts, unless the data has white space there already.
        prompts = [s if s[-1].isspace() or t[0].isspace() else s + "\n" for s, t in zip(sources, targets, strict=True)]
        encoded = zip(rows, self._encode(prompts, special=False), self._encode(targets, special=False), strict=True)
        for row, source, target in encoded:
            source, target = opening + source, target + closing
            keep = max(room - len(target), room // 2)
            if len(source) > keep:
                notes.add("sources truncated to fit --seq-len", row.place)
                source = source[: keep - 1] + source[-1:]
            if len(source) + len(target) > room:
                notes.add("targets truncated to fit --seq-len", row.place)
            ids = (source + target)[:room]
            yield _causal(ids, learn=[index >= len(source) for index in range(len(ids))])

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.follows_tags)

    def _chat(self, row: Row, notes: Notes) -> Example | None:
        text, replies = self._template.lay_out(row.values[0], notes)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, spans = encoded["input_ids"][: self.seq_len + 1], encoded["offset_mapping"][: self.seq_len + 1]
        learn = [any(start < end <= stop for start, stop in replies) for _, end in spans]
        if not any(learn[1:]):
            notes.add("chats skipped for having no assistant's reply within --seq-len", row.place)
            return None
        if len(encoded["input_ids"]) > len(ids):
            notes.add("chats truncated to fit --seq-len", row.place)
        return _causal(ids, learn=learn)


def _causal(ids: list[int], learn: list[bool] | None = None) -> Example:
    labels = ids if learn is None else [token if wanted else IGNORE for token, wanted in zip(ids, learn, strict=True)]
    return Example(input_ids=ids[:-1], labels=labels[1:])


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Enough rows at a time to keep the tokeniser's threads busy, and few enough to need little memory."""
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += sum(map(len, row.values)) + 100
        if size > 2**17:
            yield group
            group, size = [], 0
    if group:
        yield group
