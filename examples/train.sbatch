#!/bin/bash
# sbatch examples/train.sbatch examples/mnist.py --checkpoint-dir runs/mnist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the time limit, SIGTERM makes open Checkpoints save and exit with 75. It goes
# to rank 0 alone, which tells the others: sent to the whole step, it would kill loaders' workers.
pid_file=$(mktemp)
trap 'kill -TERM "$(cat "$pid_file")"' TERM
task='[ "$SLURM_PROCID" = 0 ] && echo $$ >"$0"; exec python "$@"'
srun --kill-on-bad-exit sh -c "$task" "$pid_file" "$@" &
step=$!
wait "$step"
trap '' TERM
wait "$step" # The signal ends the first wait early.
status=$?
rm "$pid_file"
if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
