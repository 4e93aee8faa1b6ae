#!/bin/bash
# Fine-tune on several hosts:  sbatch examples/train.slurm --config run.toml
# The data and the output folder must be the same on every host. Submitting again resumes.
#
#SBATCH --job-name=shardwise
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time is up, ask the ranks to save and stop.
#SBATCH --signal=TERM@600
set -euo pipefail

# By default torchrun kills its ranks 30 seconds after a signal, which is too soon for a large checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

# The batch script runs on the job's first host, which holds the rendezvous.
srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):29400" \
    -m shardwise train "$@"
