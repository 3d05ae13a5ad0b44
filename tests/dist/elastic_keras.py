"""`model.fit` in which rank 0 dies. Every rank has the same data, so the size does not change a step."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np

import hpsearch.dist.keras as hvd

mark = Path(sys.argv[1], "killed")
data = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
hvd.init()


def build(seed, wrap):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile(wrap(keras.optimizers.Adam(0.05)), "mse")
    return model


def die(epoch, logs):
    if (epoch, hvd.rank()) == (2, 0) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state):
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=die),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=100),
    ]
    state.model.fit(data, data, 4, 5, 0, callbacks, shuffle=False, initial_epoch=state.epoch)
    return hvd.allgather_object(state.model.get_weights()[0])


state = hvd.elastic.KerasState(build(hvd.rank(), hvd.DistributedOptimizer), epoch=0, batch=0)
weights = train(state)
if hvd.rank() == 0:
    plain = build(0, lambda optimizer: optimizer)
    plain.fit(data, data, 4, 5, 0, shuffle=False)
    print(len(weights), state.epoch, np.abs(np.array(weights) - plain.get_weights()[0]).max())
