"""Save to S3 in the background. Kill the job, start it again on any number of ranks, and it goes on from there.

It needs the `s3` extra, and finds credentials as the AWS tools do. A local folder works too.

    torchrun --standalone --nproc-per-node 2 examples/resume_from_s3.py s3://BUCKET/run
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import shardwise


def main(root, epochs=20):
    torch.manual_seed(0)
    inputs = torch.randn(240, 8)
    dataset = torch.utils.data.TensorDataset(inputs, inputs[:, :4].abs())
    model = shardwise.shard(nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 4)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = shardwise.Loader(dataset, batch_size=50, shuffle=True)  # The same batches on any number of ranks.

    checkpoints = shardwise.Checkpoints(root, keep=2)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    start = step = checkpoints.resume(state) or 0

    saving = None
    while loader.epoch < epochs:
        for inputs, targets in loader:
            (nn.functional.mse_loss(model(inputs), targets) * loader.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
        saving = checkpoints.save(step, state, wait=False)
    if saving is not None:
        saving.result()

    if dist.get_rank() == 0:
        print(f"Trained from step {start} to step {step}")
    return start, model


if __name__ == "__main__":
    main(sys.argv[1])
