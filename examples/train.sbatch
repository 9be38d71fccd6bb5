#!/bin/bash
# sbatch examples/train.sbatch examples/mnist.py --checkpoint-dir runs/mnist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the time limit, SIGTERM makes open Checkpoints save and exit with 75.
srun --kill-on-bad-exit python "$@"
status=$?
if [ "$status" = 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
