"""TensorFlow and Keras inside trials. See tests/checks.py."""

import contextlib
import gc
import re
import tempfile
import weakref

import keras
import numpy as np
import optuna
import psutil
import pytest
import tensorflow as tf
from optuna.trial import TrialState

import hpsearch
import hpsearch.dist.keras as hvd
from tests.dist.tensorflow.training import RANK, SIZE, agree, close, data, fit, mlp, reference, setup  # noqa: F401

COMPLETE, FAIL, PRUNED = TrialState.COMPLETE, TrialState.FAIL, TrialState.PRUNED


def search(objective, n_trials, pruner=None, catch=Exception, **options):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as mine, contextlib.chdir(hvd.broadcast_object(mine)):
        study = hpsearch.MPIStudy(optuna.create_study(pruner=pruner) if RANK == 0 else None, **options)
        study.optimize(objective, n_trials, catch=catch)
        hvd.barrier()
    return study.trials


def error_of(trial):
    """Its first line, which is what tables and the progress show."""
    assert trial.state == FAIL
    return trial.user_attrs["hpsearch:error"].splitlines()[0]


def compiled(optimizer=None, **options):
    model = mlp()
    model.compile(hvd.DistributedOptimizer(optimizer or keras.optimizers.Adam(0.01)), "mse", **options)
    return model


def check_a_rank_that_raises_in_fit_fails_the_trial():
    def objective(trial):
        def bug(batch, logs):
            if batch == 1 and trial.number == RANK:
                raise KeyError("no such batch")

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=bug)]
        model = compiled()
        fit(model, 4 + (trial.number == 2 and RANK == 1), [RANK], callbacks=callbacks)
        close(model.weights, expected)
        return 0.0

    expected = reference(keras.optimizers.Adam(0.01), 4).weights
    *raised, uneven, last = search(objective, 4)
    for rank, trial in enumerate(raised):
        assert re.fullmatch(rf"rank {rank} \S+: KeyError: 'no such batch'", error_of(trial)), error_of(trial)
    assert 'called allreduce("gradients"' in error_of(uneven), error_of(uneven)
    assert "had returned" in error_of(uneven), error_of(uneven)
    assert last.state == COMPLETE


def check_a_rank_that_raises_in_a_function_fails_the_trial():
    @tf.function
    def step(x):  # traced once, for all trials
        return hvd.allreduce(tf.debugging.check_numerics(hvd.allgather(x)[RANK] / x, "the loss"))

    def objective(trial):
        if trial.number == 1:
            tf.function(hvd.allreduce)(tf.ones(1 + RANK), name="loss")
        return step(tf.constant([0.0 if trial.number == 0 and RANK == 1 else 2.0]))

    raised, mismatched, last = search(objective, 3)
    assert error_of(raised).startswith("rank 1 ")
    assert "the loss : Tensor had NaN values" in error_of(raised), error_of(raised)
    assert 'called allreduce("loss", float32[2])' in error_of(mismatched), error_of(mismatched)
    assert "Error" not in error_of(mismatched), error_of(mismatched)
    assert last.value == 1

    with pytest.raises(tf.errors.InvalidArgumentError, match="the loss"):
        search(objective, 1, catch=())


def check_a_trials_error_begins_with_what_is_wrong():
    """TensorFlow's and Keras's messages begin with where it was."""

    class Broken(keras.layers.Layer):
        def call(self, x):
            raise ValueError("no such layer")

    @tf.function
    def untraceable():
        raise ValueError("no such step")

    def in_session():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.debugging.check_numerics(tf.zeros(1) / 0, "the loss"))

    bugs = [lambda: Broken()(tf.ones(1)), untraceable, in_session]
    errors = [error_of(trial) for trial in search(lambda trial: bugs[trial.number](), len(bugs))]
    for error, end in zip(errors, ["no such layer", "no such step", "had NaN values"], strict=True):
        assert error.endswith(end), error


def check_a_traced_step_serves_groups_of_any_size():
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    step = tf.function(lambda: optimizer.apply([tf.constant(-1.0)], [weight]))

    def objective(trial):
        weight.assign(0)
        step()
        return weight

    assert {trial.value for trial in search(objective, SIZE, ranks_per_trial=1)} == {1}
    assert search(objective, 1)[0].value == SIZE


def check_pruning():
    class SecondTrialAtEpochThree(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return (trial.number, trial.last_step) == (1, 3)

    def objective(trial):
        history = fit(
            compiled(run_eagerly=True),
            1,
            [RANK],
            epochs=6,
            validation_data=data(1, [RANK]),
            validation_freq=2,
            callbacks=[hvd.callbacks.PruningCallback(trial)],
        )
        return history.history["val_loss"][-1]

    first, second = search(objective, 2, SecondTrialAtEpochThree())
    assert (first.state, list(first.intermediate_values)) == (COMPLETE, [1, 3, 5])
    assert (second.state, list(second.intermediate_values)) == (PRUNED, [1, 3])
    assert first.intermediate_values[5] == first.value


def check_checkpoints():
    def objective(trial):
        model = compiled()
        fit(model, 2, [RANK])
        trial.save_checkpoint(
            {"model": model, "step": tf.Variable(RANK + 2), "rate": tf.constant(RANK + 0.5)}
        )
        saved = trial.load_checkpoint()
        assert (int(saved["step"]), float(saved["rate"])) == (2, 0.5)
        fit(saved["model"], 2, [RANK])
        close(saved["model"].weights, reference(keras.optimizers.Adam(0.01), 2, epochs=2).weights)
        agree(saved["model"].weights)
        return 0.0

    search(objective, 1, catch=())


def check_memory_levels_off():
    """Thirty models of 50 MB, of which some are pruned and some raise."""
    resident, models = [], weakref.WeakSet()

    def objective(trial):
        keras.backend.clear_session(free_memory=False)
        resident.append(psutil.Process().memory_info().rss / 1e6)
        model = keras.Sequential([keras.Input((2500,)), keras.layers.Dense(5000, None, False, "zeros")])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        models.add(model)
        model.train_on_batch(np.ones((1, 2500)), np.ones((1, 5000)))
        if RANK == 1 and trial.number % 3:
            raise optuna.TrialPruned() if trial.number % 3 == 1 else KeyError("a bug")
        return tf.function(hvd.allreduce)(1.0)

    gc.collect()
    gc.freeze()  # or each collection would walk all of TensorFlow
    assert [trial.state for trial in search(objective, 30)] == [COMPLETE, PRUNED, FAIL] * 10
    # Were the models of any one of the three kinds kept, the difference would be 300 MB.
    assert min(resident[-6:]) - min(resident[6:12]) < 200 and len(models) <= 2, (resident, len(models))
