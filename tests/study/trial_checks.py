"""Trials on four ranks, through `MPIStudy`. Every rank runs each check."""

import os
import random
import sys
import threading
import time
from pathlib import Path

import numpy as np
import optuna
import pytest
from mpi4py import MPI
from optuna.trial import TrialState

import hpsearch
import hpsearch.dist as hvd

WORLD = MPI.COMM_WORLD
COMPLETE, PRUNED, FAIL = TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL
LARGE = 100_000  # elements: enough to go through shared memory


def setup(backend):
    os.environ["HPSEARCH_COLLECTIVES"] = backend
    optuna.logging.set_verbosity(optuna.logging.WARNING)


def make(ranks_per_trial=None, reduce="mean", **options):
    options.setdefault("sampler", optuna.samplers.RandomSampler(0))
    study = optuna.create_study(**options) if WORLD.rank == 0 else None
    return hpsearch.MPIStudy(study, ranks_per_trial=ranks_per_trial, reduce=reduce)


def run(objective, n_trials=1, **options):
    study = make(**options)
    study.optimize(objective, n_trials, catch=(Exception, SystemExit))
    return study.trials


def error_of(trial):
    assert trial.state == FAIL, trial
    return trial.user_attrs["hpsearch:error"]


def fails_then_works(misbehave):
    """The error of a trial that runs `misbehave`, after seeing that the next one is right."""

    def objective(trial, comm):
        if trial.number == 0:
            return misbehave(trial, comm)
        assert not comm.Iprobe()
        return hvd.allreduce(np.full(LARGE, comm.rank), op=hvd.Sum)[-1] + comm.allreduce(1)

    first, second = run(objective, 2)
    assert second.value == 10
    return error_of(first)


def until_all_have_left(name, ranks):
    """For a slow rank: blocks, outside any guarded call, until `ranks` have called `leave`."""
    deadline = time.monotonic() + 30
    while not all(Path(f"{name}-{rank}").exists() for rank in ranks):
        assert time.monotonic() < deadline, "they still wait"
        time.sleep(0.01)


def leave(name):
    Path(f"{name}-{WORLD.rank}").touch()


# Parameters and values


def check_ranks_get_the_stored_parameters_and_the_value_is_their_mean():
    seen = []

    def objective(trial, comm):
        assert isinstance(trial, optuna.trial.BaseTrial) and isinstance(comm, MPI.Intracomm)
        x = trial.suggest_float("x", 1e-9, 1, log=True)
        if trial.suggest_categorical("deep", [True, False]):
            trial.suggest_int("layers", 2, 8, step=2)
        seen.append((trial.params, trial.seed, str(trial.dir), trial.trial_id))
        return np.float64(x * (comm.rank + 1))

    trials = run(objective, 8, sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=3))
    assert WORLD.allgather(seen) == [seen] * 4
    assert [params for params, *_ in seen] == [trial.params for trial in trials]
    assert {"layers" in trial.params for trial in trials} == {True, False}
    assert len({seed for _, seed, *_ in seen}) == len({folder for *_, folder, _ in seen}) == 8
    assert [trial.value for trial in trials] == pytest.approx(
        [2.5 * t.params["x"] for t in trials], rel=1e-15
    )


def check_the_older_spellings():
    def objective(trial):
        trial.suggest_uniform("a", 0, 1)
        trial.suggest_loguniform("b", 1e-8, 1e-2)
        return trial.suggest_discrete_uniform("c", 0, 1, 0.25)

    floats = optuna.distributions.FloatDistribution
    expected = {"a": floats(0, 1), "b": floats(1e-8, 1e-2, log=True), "c": floats(0, 1, step=0.25)}
    assert run(objective)[0].distributions == expected


def check_any_rank_may_suggest_and_set_attributes():
    def objective(trial, comm):
        if comm.rank == 3:
            trial.set_user_attr("x", trial.suggest_float("x", 0, 1))
            trial.set_constraint("room", -1)
        assert ("x" in trial.params) == (comm.rank == 3)
        return 0

    for trial in run(objective, 20):
        assert trial.user_attrs["x"] == trial.params["x"] and trial.constraints == {"room": -1}


def check_two_distributions_under_one_name_fail_the_trial():
    error = fails_then_works(lambda trial, comm: trial.suggest_float("x", 0, 1 + (comm.rank == 2)))
    assert '"x" is asked for as' in error


def check_each_way_to_reduce():
    for reduce, expected in {"mean": 2.5, "sum": 10, "min": 1, "max": 4, "rank0": 1}.items():
        assert run(lambda trial, comm: comm.rank + 1, reduce=reduce)[0].value == expected
    returned = [hpsearch.Mean(1.0, weight=3), hpsearch.Mean(5.0, 1), None, hpsearch.Mean(np.nan, 0)]
    assert run(lambda trial, comm: returned[comm.rank])[0].value == 2
    [trial] = run(lambda trial, comm: (comm.rank, returned[comm.rank]), directions=["minimize", "maximize"])
    assert trial.values == [1.5, 2]


def check_values_that_cannot_be_stored():
    for returned, words in [
        (lambda rank: np.nan if rank == 2 else 1, "rank 2 (*): the objective returned NaN"),
        (lambda rank: None, "no value"),
        (lambda rank: (1, 2), "2 value(s), but the study has 1"),
        (
            lambda rank: "0.5" if rank == 1 else 1,
            "rank 1 (*): the objective's result cannot be stored: '0.5'",
        ),
        (lambda rank: threading.Lock(), "is not a number"),
    ]:
        error = fails_then_works(lambda trial, comm, returned=returned: returned(comm.rank))
        assert all(part in error for part in words.split("*")), error


def check_a_user_attribute_that_is_not_json():
    error = fails_then_works(lambda trial, comm: comm.rank == 1 and trial.set_user_attr("set", {1}))
    assert 'The user attribute "set" cannot be stored as JSON' in error


# Pruning


def check_the_pruner_stops_all_ranks_at_one_step():
    class SecondAtStepTwo(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return (trial.number, trial.last_step) == (1, 2)

    last_steps = {}

    def objective(trial, comm):
        for step in range(5):
            trial.report(hpsearch.Mean(step + comm.rank, weight=comm.rank % 2), step)
            if trial.should_prune():
                last_steps[trial.number] = step
                raise optuna.TrialPruned
        return 0

    trials = run(objective, 5, pruner=SecondAtStepTwo())
    assert last_steps == {1: 2}
    assert [trial.state for trial in trials] == [COMPLETE, PRUNED, COMPLETE, COMPLETE, COMPLETE]
    assert trials[1].intermediate_values == {0: 2, 1: 3, 2: 4}


def check_one_rank_may_prune():
    def objective(trial, comm):
        if comm.rank == 2:
            raise optuna.TrialPruned
        return hvd.allreduce(np.ones(1))

    assert run(objective)[0].state == PRUNED


# Ranks that diverge


def check_200_trials_with_one_rank_raising_at_random():
    def plan(number):
        generator = random.Random(number)
        return generator.randrange(4), generator.randrange(10)

    def objective(trial, comm):
        halves = None
        for point, call in enumerate(
            [
                lambda: trial.suggest_float("x", 0, 1),
                lambda: hvd.allreduce(np.ones(LARGE)),
                lambda: comm.allreduce(1),
                lambda: trial.report(1, 0),
                trial.should_prune,
                lambda: comm.Split(comm.rank % 2),
                lambda: halves.Allreduce(MPI.IN_PLACE, np.ones(3)),  # noqa: B023 (the call before sets it)
                lambda: comm.sendrecv(0, (comm.rank + 1) % 4, source=(comm.rank - 1) % 4),
                lambda: None,
            ]
        ):
            if plan(trial.number) == (comm.rank, point):
                raise ZeroDivisionError(f"at {point}")
            result = call()
            halves = result if point == 5 else halves
        return hvd.allreduce(np.full(LARGE, trial.number), op=hvd.Sum)[0]

    trials = run(objective, 200)
    assert len(trials) == 200
    for trial in trials:
        rank, point = plan(trial.number)
        if point == 9:
            assert trial.value == 4 * trial.number
        else:
            headline, traceback = error_of(trial).split("\n", 1)
            assert headline.startswith(f"rank {rank} (") and headline.endswith(
                f"ZeroDivisionError: at {point}"
            )
            assert "in objective" in traceback


def check_waiting_ranks_leave_although_another_is_busy():
    for name, end in {"raise": lambda: 1 / 0, "return": lambda: 0, "exit": lambda: sys.exit(3)}.items():

        def misbehave(trial, comm, name=name, end=end):
            if comm.rank == 3:
                return end()
            if comm.rank == 2:
                return until_all_have_left(name, [0, 1])
            try:
                hvd.allreduce(np.ones(1), name="w") if comm.rank else comm.recv(source=3)
            finally:
                leave(name)

        error = fails_then_works(misbehave)
        assert {"raise": "ZeroDivision", "return": "ranks 2-3 had returned", "exit": "sys.exit(3)"}[
            name
        ] in error


def check_a_failure_outside_a_process_set_reaches_those_who_wait_in_it():
    def misbehave(trial, comm):
        pair = hvd.add_process_set([0, 1])
        if comm.rank == 3:
            time.sleep(0.1)
            raise KeyError("outside")
        if comm.rank == 0:
            try:
                hvd.barrier(pair)
            finally:
                leave("set")
        until_all_have_left("set", [0])

    assert "KeyError: 'outside'" in fails_then_works(misbehave)


def check_a_gradient_is_never_paired_with_a_metric():
    def misbehave(trial, comm):
        for _ in range(10 + (comm.rank == 1)):
            hvd.allreduce(np.ones(1), name="gradient")
        trial.report(1, 0)

    error = fails_then_works(misbehave)
    assert (
        "ranks 0, 2-3 called trial.report(step=0), but rank 1 (" in error and 'allreduce("gradient"' in error
    )


def check_ranks_that_stop_early_each_on_their_own():
    def misbehave(trial, comm):
        for step in range(2 if comm.rank == 3 else 3):
            trial.report(1, step)
        return 1

    error = fails_then_works(misbehave)
    assert "called trial.report(step=2), but rank 3 (" in error and "had returned" in error
    assert "Every rank must make the same calls" in error


def check_a_skipped_report():
    def misbehave(trial, comm):
        for step in range(comm.rank == 0, 3):
            trial.report(1, step)

    assert "called trial.report(step=1), but ranks 1-3 called trial.report(step=0)" in fails_then_works(
        misbehave
    )


def check_ranks_that_wait_for_each_other_in_different_communicators():
    def misbehave(trial, comm):
        pair = comm.Split(comm.rank // 2)
        (pair if comm.rank == 0 else comm).barrier()

    assert "called comm.barrier() with ranks 0-1, but rank 1" in fails_then_works(misbehave)

    def wait_for_a_message(trial, comm):
        comm.recv(source=1) if comm.rank == 0 else comm.barrier()

    assert "called comm.recv(), but rank 1" in fails_then_works(wait_for_a_message)


def check_handles_of_two_process_sets_in_either_order():
    def objective(trial, comm):
        pair = hvd.add_process_set([0, 1])
        handles = [hvd.allreduce_async(np.ones(1), name="all", op=hvd.Sum)]
        if pair.included():
            handles.append(hvd.allreduce_async(np.ones(1), name="pair", op=hvd.Sum, process_set=pair))
        return sum(hvd.synchronize(handle) for handle in (handles[::-1] if comm.rank else handles))

    assert run(objective, reduce="sum")[0].value == 20


def check_an_objective_that_swallows_the_error_still_fails():
    def misbehave(trial, comm):
        if comm.rank == 1:
            raise KeyError("first")
        for _ in range(2):
            with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 .* failed: KeyError"):
                comm.barrier()
        return 1

    assert "KeyError: 'first'" in fails_then_works(misbehave)


def check_what_cannot_be_pickled_or_printed():
    class Awkward(Exception):
        def __str__(self):
            raise TypeError

    def raises(trial, comm):
        raise Awkward(threading.Lock())

    assert "Awkward" in fails_then_works(raises)
    error = fails_then_works(lambda trial, comm: comm.allgather(threading.Lock() if comm.rank == 2 else 0))
    assert error.startswith("rank 2") and "cannot pickle" in error


def check_messages_of_a_failed_trial_do_not_reach_the_next():
    def misbehave(trial, comm):
        comm.send("stale", (comm.rank + 1) % 4)
        comm.barrier()
        raise KeyError

    assert "KeyError" in fails_then_works(misbehave)


# comm


def check_comm_gives_what_plain_mpi_gives():
    def calls(comm):
        rank, results = comm.rank, []
        results += [comm.bcast([rank], root=1), comm.gather(rank, root=2), comm.allgather(rank)]
        results += [comm.scatter("abcd" if rank == 3 else None, root=3), comm.alltoall([rank] * 4)]
        results += [
            comm.reduce(rank, MPI.MAX, 1),
            comm.allreduce([rank]),
            comm.scan(rank),
            comm.exscan(rank + 1),
        ]
        mine, each = np.full(4, rank + 1.0), np.zeros(16)
        for call in [
            lambda out: comm.Allreduce(mine, out[:4], op=MPI.PROD),
            lambda out: comm.Reduce([mine, MPI.DOUBLE], out[:4], root=1),
            lambda out: comm.Bcast(out, root=2),
            lambda out: comm.Allgather(mine, out),
            lambda out: comm.Gather(mine, out if rank == 0 else None),
            lambda out: comm.Alltoall(sendbuf=mine, recvbuf=out[:4]),
            lambda out: comm.Scan(mine, out[:4]),
            lambda out: comm.Sendrecv(mine, rank ^ 1, recvbuf=out[:4], source=rank ^ 1),
            lambda out: comm.Recv(out[:4], rank - 1) if rank % 2 else comm.Send(mine, rank + 1),
        ]:
            call(each)
            results.append(each.tolist())
        backwards, copy = comm.Split(rank // 2, -rank), comm.Dup()
        results += [backwards.rank, backwards.bcast(rank), copy.allreduce(rank)]
        return [*results, bool(comm.Split(MPI.UNDEFINED if rank else 0))]

    results = []
    run(lambda trial, comm: results.append(calls(comm)))
    assert results == [calls(WORLD)]


def check_a_wrong_buffer_fails_the_trial():
    error = fails_then_works(lambda trial, comm: comm.Allreduce(MPI.IN_PLACE, np.ones(2 + (comm.rank == 3))))
    assert "bytes=16" in error and "bytes=24" in error
    assert "ValueError" in fails_then_works(lambda trial, comm: comm.Allreduce(np.ones(2), np.ones(3)))


# Groups


def check_groups_never_mix():
    def objective(trial, comm):
        trial.suggest_float("x", 0, 1)
        hvd.init()
        assert (hvd.size(), hvd.rank(), hvd.local_rank()) == (2, comm.rank, WORLD.rank)
        hvd.shutdown()
        trial.set_user_attr("ranks", comm.allgather(WORLD.rank))
        if trial.number == 3 and comm.rank == 1:
            raise KeyError
        return hvd.allreduce(np.full(LARGE, trial.number), op=hvd.Sum)[0]

    trials = run(objective, 20, ranks_per_trial=2)
    assert [trial.value for trial in trials] == [None if n == 3 else 2 * n for n in range(20)]
    assert len({trial.params["x"] for trial in trials}) == 20
    assert all(t.user_attrs["ranks"] == t.user_attrs["hpsearch:placement"]["ranks"] for t in trials)


def check_other_groups_go_on_while_rank_0_is_busy():
    def objective(trial):
        if WORLD.rank == 0:
            while not Path("ten").exists():
                sum(range(10_000))
        trial.suggest_float("x", 0, 1)
        if trial.number >= 9 and WORLD.rank:
            Path("ten").touch()
        return 0

    trials = run(objective, 12, ranks_per_trial=2)
    assert sum(trial.user_attrs["hpsearch:placement"]["group"] for trial in trials) >= 8


def check_a_size_that_does_not_divide():
    with pytest.raises(ValueError, match="4 ranks do not divide into groups of 3"):
        make(ranks_per_trial=3)


# MPIStudy


def check_errors_propagate_on_every_rank_unless_caught():
    def objective(trial):
        if trial.number == 1 and WORLD.rank == 2:
            raise KeyError("mine")
        return trial.number

    study = make()
    with pytest.raises(KeyError, match="mine"):
        study.optimize(objective, n_trials=5, catch=[ValueError])
    assert [trial.state for trial in study.trials] == [COMPLETE, FAIL]
    study.optimize(objective, n_trials=2, gc_after_trial=True)
    assert [trial.value for trial in study.trials] == [0, None, 2, 3]
    assert WORLD.allgather(study.best_trial) == [study.best_trial] * 4


def check_callbacks_stop_timeout_and_enqueue():
    def objective(trial):
        if trial.number == 4 and WORLD.rank == 3:
            trial.study.stop()
        return trial.suggest_float("x", 0, 1)

    study = make(study_name="named")
    study.enqueue_trial({"x": 0.0})
    study.optimize(objective, callbacks=[lambda study, trial: trial.number == 1 and study.stop()])
    assert (len(study.trials), study.best_params, study.study_name) == (2, {"x": 0.0}, "named")
    study.optimize(objective)
    assert len(study.trials) == 5
    study.optimize(lambda trial: time.sleep(0.3) or 1, timeout=0.25)
    assert len(study.trials) in (5, 6)
    with pytest.raises(ZeroDivisionError):
        study.optimize(objective, callbacks=[lambda study, trial: 1 / 0])


def check_rank_0_must_have_a_study():
    with pytest.raises(ValueError, match=r"needs an optuna\.Study on rank 0"):
        hpsearch.MPIStudy(None)


def check_two_studies_side_by_side():
    half = WORLD.Split(WORLD.rank // 2)
    study = hpsearch.MPIStudy(optuna.create_study(), half)
    study.optimize(lambda trial, comm: comm.allreduce(WORLD.rank), n_trials=3)
    assert study.best_value == (1 if WORLD.rank < 2 else 5)
