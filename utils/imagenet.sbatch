#!/usr/bin/env bash
# One ImageNet run on several nodes. Activate your environment, set the resources below, and give any method and flags:
# sbatch utils/imagenet.sbatch sse --data_path /datasets --models_dir /shared/models
#SBATCH --job-name=ensbench-imagenet
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=48
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Before time runs out, join the queue again. The run goes on from its last saved epoch.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# A node has one torchrun, which starts a rank for each of its GPUs.
leader=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$leader:$((20000 + SLURM_JOB_ID % 10000))" \
    -m ensbench train "${1:?give the method first}" --dataset ImageNet --arch ResNet50 "${@:2}" &
wait $! && exit  # in the background, or bash would not see the signal until srun had ended

# Pre-emption's warning ends torchrun, and Slurm does not requeue a job that has ended.
if scontrol show job "$SLURM_JOB_ID" | grep ' PreemptTime=[0-9]'; then scontrol requeue "$SLURM_JOB_ID"; fi
exit 1
