#!/bin/bash
# Trains on every GPU of a SLURM job, and queues the job again for as long as the run has only stopped.
#
#   sbatch --nodes=4 recipes/slurm.sh run.yaml /shared/runs/base [key=value ...]
#
#SBATCH --job-name=lehr
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time is up, every task is told to save and stop.
#SBATCH --signal=USR1@300

run=$1 output=$2
shift 2

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# One task for each GPU, with no launcher in between, so that SLURM's signals reach lehr.
srun bash -c 'WORLD_SIZE=$SLURM_NTASKS RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec lehr train "$@"' \
    lehr "$run" --output "$output" "$@"
status=$?

# 75 without a status.json is a stop during preparation. With any other status, the file may be an old one.
if [ $status = 75 ] && { [ ! -e "$output/status.json" ] || grep -q '"state": "\(stopped\|running\)"' "$output/status.json"; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
