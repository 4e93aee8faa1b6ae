"""Fine-tune T5 to summarise, in a loop of your own. docs/summarisation.md walks through it.

    torchrun --nproc-per-node 2 examples/summarise.py train.jsonl --stage 3 --precision bf16 --prefetch 2

Each line of the file is {"abstract": ..., "summary": ...}.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.t5.modeling_t5 import T5Block

import shardwise


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--output", default="runs/summarise")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stage", type=int)
    parser.add_argument("--precision", choices=["bf16"])
    parser.add_argument("--prefetch", type=int)
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = shardwise.shard(
        AutoModelForSeq2SeqLM.from_pretrained(options.model),
        units=[T5Block],
        stage=options.stage,
        precision=options.precision,
        prefetch=options.prefetch,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    def collate(papers):
        sizes = {"truncation": True, "padding": True, "max_length": 256, "return_tensors": "pt"}
        batch = tokenizer(["summarize: " + paper["abstract"] for paper in papers], **sizes)
        target = tokenizer(text_target=[paper["summary"] for paper in papers], **sizes)
        batch["labels"] = target.input_ids.masked_fill(target.attention_mask == 0, -100)
        return batch

    papers = [json.loads(line) for line in options.data.read_bytes().splitlines()]
    loader = shardwise.Loader(papers, batch_size=8, shuffle=True, collate=collate)
    model.train()
    for step, batch in enumerate(itertools.islice(loader, options.steps), 1):
        if loader.weight:  # The last batch may leave this rank with no papers. It then only steps.
            loss = model(**batch).loss
            (loss * loader.weight).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: rank 0's loss {loss.item():.3f}")

    shardwise.export(model, options.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.output)
        print(shardwise.report(model))


if __name__ == "__main__":
    main()
