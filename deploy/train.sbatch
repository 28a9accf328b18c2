#!/bin/bash
# sbatch deploy/train.sbatch train.py [ARGUMENT...]
# One task on each node is a server, and the others are workers.
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=5
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# SIGTERM five minutes before the limit leaves time for a last job.save.
#SBATCH --signal=TERM@300

srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    shardwell run --servers "$SLURM_JOB_NUM_NODES" --grace 240 "$@"
