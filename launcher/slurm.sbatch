#!/bin/bash
# One task for each GPU:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 launcher/slurm.sbatch python train.py
#
# psrt.torch.init() reads Slurm's variables, and starts the scheduler and one server on each node.
#SBATCH --job-name=psrt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
set -euo pipefail

if [ $# -eq 0 ]; then
  echo "usage: sbatch [OPTION...] slurm.sbatch COMMAND..." >&2
  exit 2
fi

export PYTHONUNBUFFERED=1
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}"
# Some Slurm versions do not hand --cpus-per-task down to srun.
exec srun --label --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
