"""Tokenise once, into a memory-mapped `datasets` table that later runs and the other ranks open."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import xxhash
from datasets.exceptions import DatasetGenerationError

from shardwise.errors import ShardwiseError
from shardwise.train.data.examples import IGNORE, Encoder, Example
from shardwise.train.data.files import DataError, Notes, find_files
from shardwise.train.data.readers import read_rows
from shardwise.train.data.rows import Columns

_VERSION = 1  # Raise it when the same files would give other tokens.
_TOKENS = datasets.List(datasets.Value("int32"))


@dataclass(frozen=True)
class Prepared:
    examples: datasets.Dataset
    tokens: int  # Those that have a loss.
    digest: str  # Of the examples, so it is the same wherever the files lie and however they were saved.
    notes: list[str]


def prepare(names: Sequence[str], columns: Columns, encoder: Encoder) -> Prepared:
    """Read, check and tokenise data files. Of the ranks that share a cache, one does the work and the others wait."""
    notes = Notes()
    files = find_files(names, notes)
    key = _cache_key(names, files, columns, encoder)
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "shardwise" / key

    def generate() -> Iterator[Example]:
        rows = (row for path in files for row in read_rows(path, columns, notes))
        digest, tokens = xxhash.xxh3_128(), 0
        for example in encoder.examples(rows, notes):
            inputs, labels = example["input_ids"], example["labels"]
            digest.update(np.array([len(inputs), len(labels), *inputs, *labels], dtype="<i4").tobytes())
            tokens += len(labels) - labels.count(IGNORE)
            yield example
        if not tokens:
            raise DataError(", ".join(names), "; ".join(["there is nothing to train on", *notes.lines()]))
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
    return Prepared(examples, **json.loads((folder / "summary.json").read_text()))


def _cache_key(names: Sequence[str], files: list[Path], columns: Columns, encoder: Encoder) -> str:
    def stamp(path: Path) -> list[Any]:
        try:
            status = path.stat()
        except OSError as error:
            raise DataError(path, f"cannot read it: {error.strerror}") from error
        return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    settings = [_VERSION, list(names), asdict(columns), encoder.seq_len, encoder.seq2seq, encoder.source_prefix]
    parts = [settings, _describe(encoder.tokenizer), [stamp(path) for path in files]]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _describe(tokenizer: Any) -> list[Any]:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = tokenizer.get_vocab()
    special = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    return [type(tokenizer).__name__, rules, special, tokenizer.chat_template, tokenizer.truncation_side]
