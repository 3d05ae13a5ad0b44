#!/bin/bash
# Runs a study that is longer than the partition's time limit: the job requeues itself until the budget is spent.
#
#     sbatch --gpus-per-node=4 examples/slurm/requeue.sbatch study.yaml
#
# Submit it from the environment in which hpsearch is installed. Options given to sbatch override those below.
#
#SBATCH --job-name=hpsearch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Seconds that running trials get to finish after the warning. Keep it a minute or more under --signal's.
GRACE=${GRACE:-480}

# -np starts the ranks on the job's nodes, and starts them again if one dies.
hpsearch optimize "$@" -np "$SLURM_NTASKS" &
search=$!

warned() {
    kill -USR1 $search  # running trials finish, and none starts
    sleep "$GRACE" &
    timer=$!
    while kill -0 $search 2>/dev/null && kill -0 $timer 2>/dev/null; do sleep 1; done
    kill $search $timer 2>/dev/null  # trials that still run are interrupted, and the next run takes them up
}
trap 'warning=yes' USR1

wait $search
status=$?
if [ -n "$warning" ]; then
    warned
    wait $search
    status=$?
    # Above 128, a signal ended the run with work left.
    if [ $status -gt 128 ]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit $status
