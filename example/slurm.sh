#!/bin/bash
# sbatch example/slurm.sh config.yaml [key=value ...]
# On CPUs: NPROC_PER_NODE=1 sbatch --gpus-per-node=0 example/slurm.sh config.yaml
# run_dir must be on a file system that every node mounts. A requeued job resumes automatically.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Seconds between SIGTERM and torchrun's SIGKILL, which is the time available for the save. Keep it
# below the 120 of --signal, so that the requeue precedes the time limit.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}

# Near the time limit: save and stop, then requeue. On preemption Slurm sends SIGTERM itself, and
# this shell must not exit before the save is complete.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'wait' TERM

# This script runs on the job's first node, which hosts the rendezvous. Without --kill-on-bad-exit,
# the other nodes would wait for a dead torchrun agent until the rendezvous timeout.
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" \
    --nproc-per-node "${NPROC_PER_NODE:-gpu}" --max-restarts 3 --rdzv-backend c10d \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):${RDZV_PORT:-29500}" \
    --no-python finetune train "$@" &
wait $!
