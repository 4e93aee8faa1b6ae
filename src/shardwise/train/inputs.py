"""All that a run needs besides its weights. It is read and checked first, so that a mistake costs seconds."""

import math
from dataclasses import dataclass

import shardwise
from shardwise.errors import UsageError
from shardwise.train import demo
from shardwise.train.data.cache import Prepared, prepare
from shardwise.train.data.examples import Encoder
from shardwise.train.data.rows import Columns
from shardwise.train.display import Display
from shardwise.train.folder import Identity, RunFolder
from shardwise.train.model import Blueprint, find_model
from shardwise.train.options import Options

# What a checkpoint's contents or the order of batches depend on.
_FIXED = ("batch_size", "seed", "optimizer", "weight_decay", "adascale", "ignore")
_FIXED_LORA = ("lora", "lora_rank", "lora_alpha", "lora_targets")


@dataclass(frozen=True)
class Inputs:
    blueprint: Blueprint
    data: Prepared
    eval_data: Prepared | None
    steps: int
    folder: RunFolder
    checkpoints: shardwise.Checkpoints
    identity: Identity


def read_inputs(options: Options, display: Display) -> Inputs:
    folder = RunFolder(options.folder)
    blueprint = find_model(options)
    columns = Columns(options.text_column, options.source_column, options.target_column, options.messages_column)
    encoder = Encoder(blueprint.tokenizer, blueprint.seq_len, blueprint.seq2seq, options.source_prefix or "")
    with display.busy("Reading the data"):
        data = prepare(options.data or [str(demo.text_file())], columns, encoder)
        eval_data = prepare(options.eval_data, columns, encoder) if options.eval_data else None

    steps = options.steps or (options.epochs or 1) * math.ceil(len(data.examples) / options.batch_size)
    if not (options.data or options.steps or options.epochs):
        steps = demo.STEPS
    identity = Identity(
        model=options.model or "a small new Llama",
        model_digest=blueprint.identity(),
        commit=blueprint.commit,
        deals_by_cost=not options.adascale and not folder.began_with_equal_shares(),  # AdaScale counts micro-batches.
        data=", ".join(options.data or ["Python's manual"]),
        data_digest=data.digest,
        settings={"seq_len": blueprint.seq_len} | {name: getattr(options, name) for name in _FIXED + _FIXED_LORA},
    )
    checkpoints = shardwise.Checkpoints(folder / "checkpoints", keep=options.keep)
    saved = checkpoints.steps()
    folder.check(identity, has_checkpoint=bool(saved))
    if saved and saved[-1] > steps:
        raise UsageError(f"the run in {folder.url} is at step {saved[-1]} already, past the {steps} asked for")
    return Inputs(blueprint, data, eval_data, steps, folder, checkpoints, identity)
