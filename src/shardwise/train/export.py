"""What `model/` and `best/` hold: all that the source had, with the new weights."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import transformers

from shardwise.checkpoint.interop.export import export_model
from shardwise.train.model import Blueprint
from shardwise.train.options import Options
from shardwise.train.sharding import DTYPES

# They are copied, since loading a processor may need libraries that training on text does not.
_PROCESSOR_FILES = (
    transformers.utils.PROCESSOR_NAME,
    transformers.utils.IMAGE_PROCESSOR_NAME,
    transformers.utils.VIDEO_PROCESSOR_NAME,
    transformers.utils.AUDIO_TOKENIZER_NAME,
)


def export_weights(model: Any, url: str, blueprint: Blueprint, options: Options, *, merge: bool) -> None:
    """Every rank calls this. An adapter is new, so it has no source, and stays in fp32 as peft's do."""
    dtype = DTYPES[options.export_dtype] or (None if options.lora and not merge else blueprint.dtype)
    export_model(model, url, ask_class=True, merge_lora=merge, dtype=dtype)


def write_companions(folder: Path, blueprint: Blueprint, options: Options) -> None:
    """The tokenizer with its chat template, and the processor."""
    blueprint.tokenizer.save_pretrained(folder)
    # A processor prefers a template in this file to the tokenizer's.
    template = () if options.chat_template else (transformers.utils.hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,)
    for name in (*_PROCESSOR_FILES, *template):
        if source := _source_file(blueprint, name):
            shutil.copyfile(source, folder / name)


def _source_file(blueprint: Blueprint, name: str) -> str | None:
    with contextlib.suppress(OSError):  # Most models have none.
        return blueprint.name and transformers.utils.hub.cached_file(blueprint.name, name, revision=blueprint.commit)
    return None
