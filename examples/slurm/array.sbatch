#!/bin/bash
# Several jobs work on one study, each as it gets its turn in the queue. Together they run n_trials exactly.
#
#     export STORAGE=postgresql://me@db.example.com/search    # with the password in ~/.pgpass
#     sbatch --gpus-per-node=4 examples/slurm/array.sbatch study.yaml
#
# The study file says `storage: ${STORAGE}`, so that the URL is on no command line.
#
#SBATCH --job-name=hpsearch
#SBATCH --array=0-7
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600

# Open MPI needs pmix, and MPICH pmi2. `srun --mpi=list` shows what your Slurm has.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    hpsearch optimize "$@"
