"""Tokenise once, into a memory-mapped `datasets` table that later runs and the other ranks open."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import datasets
import numpy as np
import xxhash
from datasets.exceptions import DatasetGenerationError

from shardwise.errors import ShardwiseError
from shardwise.train.data.examples import IGNORE, Encoder, Example
from shardwise.train.data.files import TRAINING, DataError, Notes
from shardwise.train.data.readers import read_rows
from shardwise.train.data.rows import Columns
from shardwise.train.data.sources import Source, cache_folder, find_sources, shown, stamp

_VERSION = 2  # Raise it when the same files would give other tokens.
_TOKENS = datasets.List(datasets.Value("int32"))


@dataclass(frozen=True)
class Prepared:
    name: str
    examples: datasets.Dataset
    tokens: int  # Those that have a loss.
    digest: str  # Of the examples, so it is the same wherever the files lie and however they were saved.
    notes: list[str]


def prepare(
    names: Sequence[str],
    columns: Columns,
    encoder: Encoder,
    *,
    encoding: str | None = None,
    splits: Sequence[str] = TRAINING,
) -> Prepared:
    """Read, check and tokenise data. Of the ranks that share a cache, one does the work and the others wait."""
    notes = Notes()
    sources = find_sources(names, notes, splits)
    key = _cache_key([shown(names), asdict(columns), encoding, notes.lines()], sources, encoder)
    folder = cache_folder() / key

    def generate() -> Iterator[Example]:
        rows = (row for source in sources for row in read_rows(source, columns, notes, encoding))
        digest, tokens = xxhash.xxh3_128(), 0
        for example in encoder.examples(rows, notes):
            inputs, labels = example["input_ids"], example["labels"]
            digest.update(np.array([len(inputs), len(labels), *inputs, *labels], dtype="<i4").tobytes())
            tokens += len(labels) - labels.count(IGNORE)
            yield example
        if not tokens:
            raise DataError(shown(names), "; ".join(["there is nothing to train on", *notes.lines()]))
        summary = {"tokens": tokens, "digest": digest.hexdigest(), "notes": notes.lines()}
        (folder / "summary.json").write_text(json.dumps(summary))

    try:
        examples = datasets.Dataset.from_generator(
            generate,
            features=datasets.Features(input_ids=_TOKENS, labels=_TOKENS),
            cache_dir=str(folder),
            fingerprint=key,
            writer_batch_size=max(1, 2**17 // encoder.seq_len),
        )
    except (DatasetGenerationError, OSError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError):
            raise ShardwiseError(f"cannot cache tokens in {folder}: {cause}; HF_DATASETS_CACHE moves it") from error
        raise cause from None
    return Prepared(shown(names), examples, **json.loads((folder / "summary.json").read_text()))


def _cache_key(reading: list[Any], sources: list[Source], encoder: Encoder) -> str:
    settings = [_VERSION, *reading, encoder.seq_len, encoder.seq2seq, encoder.source_prefix, encoder.follows_tags]
    parts = [settings, _describe(encoder.tokenizer), [stamp(source) for source in sources]]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _describe(tokenizer: Any) -> list[Any]:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = tokenizer.get_vocab()
    special = [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.special_tokens_map]  # A template reads them.
    return [type(tokenizer).__name__, rules, special, tokenizer.chat_template, tokenizer.truncation_side]
