"""TRL's DPO trainer, with the model and its reference sharded. The made-up preference is for short answers.

torchrun --standalone --nproc-per-node 2 examples/with_trl.py
"""

import datasets
import torch
import trl

from shardwise.transformers import ShardwiseTrainerMixin


class DPOTrainer(ShardwiseTrainerMixin, trl.DPOTrainer):
    pass


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", output="runs/dpo", learning_rate=1e-5):
    rows = [
        {"prompt": f"What is {n} + {n}?", "chosen": f" {2 * n}.", "rejected": f" Let me see. It might be {2 * n}."}
        for n in range(32)
    ]
    has_gpu = torch.cuda.is_available()
    config = trl.DPOConfig(
        output,
        max_steps=5,
        per_device_train_batch_size=2,
        learning_rate=learning_rate,
        logging_steps=1,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    trainer = DPOTrainer(model, args=config, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()

    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return losses[0], losses[-1]


if __name__ == "__main__":
    main()
