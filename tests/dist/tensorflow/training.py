"""Trains a model on the ranks' shards, and a copy of it in plain Keras on the whole batch."""

import os

import keras
import numpy as np
import tensorflow as tf
from mpi4py import MPI

import hpsearch.dist.tensorflow as hvd
from tests.collectives.subjects import let_nccl_share_one_gpu

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
RANKS = range(SIZE)
BATCH = 4


def setup(backend="shm", where="CPU"):
    os.environ["HPSEARCH_COLLECTIVES"] = backend
    if where == "CPU":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if backend == "nccl":
        let_nccl_share_one_gpu()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    hvd.init()
    assert hvd.device() == f"/{where}:0"


def rand(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(actual, expected, tolerance=2e-5):
    if not isinstance(expected, list):
        actual, expected = [actual], [expected]
    for one, other in zip(actual, expected, strict=True):
        assert tuple(np.shape(one)) == tuple(np.shape(other))
        np.testing.assert_allclose(np.asarray(one), np.asarray(other), tolerance, tolerance)


def agree(variables):
    """Bit for bit."""
    assert len(set(MPI.COMM_WORLD.allgather(b"".join(np.asarray(v).tobytes() for v in variables)))) == 1


def mlp(seed=0, middle=None, built=True):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(8, "tanh"), *([middle] if middle else []), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((5,)), *layers] if built else layers)


def data(steps, ranks):
    """Each step's batch is the batches of `ranks`, joined."""
    seeds = [100 * step + rank for step in range(steps) for rank in ranks]
    return tuple(np.concatenate([rand(seed + width, BATCH, width) for seed in seeds]) for width in (5, 2))


def fit(model, steps, ranks, passes=1, **options):
    """With `passes`, a batch is that many steps' data."""
    batch_size = BATCH * len(ranks) * passes
    return model.fit(*data(steps, ranks), batch_size=batch_size, shuffle=False, verbose=0, **options)


def reference(optimizer, steps, ranks=RANKS, passes=1, middle=None, **options):
    model = mlp(middle=middle)
    model.compile(optimizer, "mse", run_eagerly=True)
    fit(model, steps, ranks, passes, **options)
    return model
