#!/bin/bash
# sbatch examples/train.sbatch examples/mnist.py --checkpoint-dir runs/mnist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
# For the node, so that tasks see each other's GPUs. With --gpus-per-task NCCL may not reach them.
#SBATCH --gpus-per-node=8
# By default a task gets one CPU and little memory. Ask for an eighth of the node's CPUs, and all
# its memory.
#SBATCH --cpus-per-task=8
#SBATCH --mem=0

# Some versions of srun do not inherit --cpus-per-task.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# Two minutes before the time limit, SIGTERM makes open Checkpoints save and exit with 75. It goes
# to rank 0 alone, which tells the others: sent to the whole step, it would kill loaders' workers.
pid_file=$(mktemp)
trap 'kill -TERM "$(cat "$pid_file")"' TERM
task='[ "$SLURM_PROCID" = 0 ] && echo $$ >"$0"; exec python "$@"'
# A site's KillOnBadExit is turned off: at the first 75 it would kill the tasks that are still
# exiting, and srun would report their signal. --wait gives them two minutes.
srun --kill-on-bad-exit=0 --wait=120 sh -c "$task" "$pid_file" "$@" &
step=$!
wait "$step"
trap '' TERM
wait "$step" # The signal ends the first wait early.
status=$?
rm "$pid_file"
echo "The tasks ended with status $status."
if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
