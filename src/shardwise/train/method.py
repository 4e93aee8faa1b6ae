"""How a run takes its loss and lays out its batches: the cheapest way that the probes show to be exact."""

from typing import Any, NamedTuple

import torch

from shardwise.train.batches import Splitter
from shardwise.train.fit import Fit
from shardwise.train.inputs import Inputs
from shardwise.train.options import Options
from shardwise.train.probe import Probe
from shardwise.train.router import find_router
from shardwise.train.scorer import Scorer


class Method(NamedTuple):
    score: Scorer
    split: Splitter
    notes: list[str]


def choose_method(
    model: Any, device: torch.device, inputs: Inputs, options: Options, fit: Fit | None, ranks: int
) -> Method:
    is_current, longest, notes = inputs.identity.is_current, inputs.longest, []
    probe = Probe(model, device, longest, in_16_bits=options.precision in ("bf16", "fp16"))
    if router := find_router(model, options.router_loss if is_current else options.router_loss or 0):
        probe.check_router(router)
    score = Scorer(model, probe.squash(), router)
    if score.squash is None:
        notes.append("This model's loss cannot be taken in blocks, so it holds whole logits, which takes more memory.")

    rows = min(options.micro_batch_size or options.batch_size, options.share(ranks))
    room = rows * inputs.blueprint.seq_len
    if fit and not options.adascale:
        rows = fit.rows if score.squash or options.micro_batch_size else 1  # The plan counted no logits.
        room = rows * longest

    if not is_current:
        return Method(score, Splitter("padded", options.micro_batch_size, room), notes)
    if options.micro_batch_size != 1:
        if probe.keeps_apart(score, rows * longest):
            return Method(score, Splitter("end_to_end", options.micro_batch_size, room), notes)
        notes.append("This model cannot keep sequences apart within a row, so they are padded.")
    return Method(score, Splitter("trimmed", options.micro_batch_size, room), notes)
