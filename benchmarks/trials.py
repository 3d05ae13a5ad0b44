"""An empty trial on two ranks, beside Optuna with TorchDistributedTrial. Also a waiting rank's CPU use.

A trial is 10 floats and 5 rounds of `report` and `should_prune`, with TPE, on SQLite.
Usage: python -m benchmarks.trials
"""

import tempfile
import time
import warnings

from benchmarks.timing import interleaved, medians, on_ranks, table

TRIALS, ROUNDS = 20, 5


def objective(trial):
    value = sum(trial.suggest_float(f"x{n}", 0, 1) for n in range(10))
    for step in range(5):
        trial.report(value, step)
        trial.should_prune()
    return value


def main(folder):
    import optuna
    from mpi4py import MPI
    from optuna_integration import TorchDistributedTrial

    import hpsearch
    from benchmarks.peers import connect

    warnings.simplefilter("ignore")
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    connect(gpu=False)
    first = MPI.COMM_WORLD.rank == 0

    def create(storage):
        return optuna.create_study(storage=storage, sampler=optuna.samplers.TPESampler(seed=0))

    ours = hpsearch.MPIStudy(create(hpsearch.Storage(f"sqlite:///{folder}/ours.db")) if first else None)
    theirs = create(f"sqlite:///{folder}/theirs.db") if first else None

    def stock():
        if first:
            theirs.optimize(lambda trial: objective(TorchDistributedTrial(trial)), n_trials=TRIALS)
        else:
            for _ in range(TRIALS):
                objective(TorchDistributedTrial(None))

    rivals = {"hpsearch": lambda: ours.optimize(objective, n_trials=TRIALS), "stock": stock}
    our, their = (
        each / TRIALS for each in medians(interleaved(rivals, ROUNDS, MPI.COMM_WORLD.allgather)).values()
    )

    def waits(trial, comm):
        start = time.process_time()
        time.sleep(5 * first)
        comm.barrier()
        trial.set_user_attr("busy", comm.allgather((time.process_time() - start) / 5))
        return 0

    ours.optimize(waits, n_trials=1)
    if first:
        table(
            ["what", "hpsearch", "Optuna with TorchDistributedTrial"],
            [["an empty trial, ms", f"{our * 1e3:.1f}", f"{their * 1e3:.1f} ({their / our:.1f}×)"]],
        )
        coordinator, waiting = ours.trials[-1].user_attrs["busy"]
        print(f"\nOf a core, the idle coordinator uses {coordinator:.1%} and a waiting rank {waiting:.1%}.")


if __name__ == "__main__":
    on_ranks(__spec__.name)
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
