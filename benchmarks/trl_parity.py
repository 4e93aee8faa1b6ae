"""Five steps each of TRL's SFT, DPO and GRPO on a real model: two sharded ranks beside the stock trainer.

The stock trainer runs in one process, except for GRPO, whose samples depend on the ranks and which runs under DDP.

    python benchmarks/trl_parity.py [MODEL]
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

METHODS = {"SFT": 1, "DPO": 1, "GRPO": 2}  # and the stock trainer's ranks


def brevity(completions, **_):
    return [-len(messages[0]["content"]) / 10 for messages in completions]


def train(model: str, method: str, way: str, folder: str) -> None:
    import datasets
    import trl

    from shardwise.transformers import ShardwiseTrainerMixin

    def row(n: int) -> dict[str, list[dict[str, str]]]:
        good, bad = ([{"role": "assistant", "content": text}] for text in (f"{3 * n}.", f"Perhaps {3 * n + 1}."))
        answers = {"SFT": {"completion": good}, "DPO": {"chosen": good, "rejected": bad}, "GRPO": {}}
        return {"prompt": [{"role": "user", "content": f"What is {n} times 3?"}], **answers[method]}

    kind, sampling = getattr(trl, f"{method}Trainer"), method == "GRPO"
    config = getattr(trl, f"{method}Config")(
        folder,
        max_steps=5,
        per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
        learning_rate=1e-5 if method == "SFT" else 1e-6,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        **({"num_generations": 2, "max_completion_length": 12, "beta": 0.04} if sampling else {}),
    )
    if way == "sharded":
        kind = type("Sharded", (ShardwiseTrainerMixin, kind), {})
    rows = datasets.Dataset.from_list([row(n) for n in range(1, 21)])
    trainer = kind(model, args=config, train_dataset=rows, **({"reward_funcs": brevity} if sampling else {}))
    trainer.train()
    if trainer.is_world_process_zero():
        Path(folder, "log.json").write_text(json.dumps(trainer.state.log_history[:-1]))


def launch(model: str, method: str, way: str, ranks: int) -> list[dict[str, float]]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as folder:
        command = [sys.executable, *torchrun, __file__, model, method, way, folder]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "log.json").read_text())


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    for method, ranks in METHODS.items():
        for way, count in (("stock", ranks), ("sharded", 2)):
            log = launch(model, method, way, count)
            for column in ("loss", "grad_norm"):
                print(f"{method:5}{way:8}{count} {column:10}", *(f"{line[column]:11.6f}" for line in log), flush=True)


if __name__ == "__main__":
    (train if len(sys.argv) > 2 else main)(*sys.argv[1:])
