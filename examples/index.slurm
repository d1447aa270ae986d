#!/bin/bash
#SBATCH --job-name=learnscope-index
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --requeue

# Usage: sbatch index.slurm MODEL DATA OUT, with OUT on a file system that all nodes share.
# Submit it again, on any number of nodes, to resume.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:29500" \
    -m learnscope -- index --model "$1" --data "$2" --out "$3"
