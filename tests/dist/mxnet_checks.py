"""The MXNet adapter. See tests/checks.py. MXNet's environment has no pytest."""

import contextlib
import tempfile
from unittest import TestCase

import mxnet as mx
import numpy as np
import optuna
from mpi4py import MPI

import hpsearch
import hpsearch.dist.mxnet as hvd

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
RANKS = range(SIZE)
BATCH = 4


def setup():
    hvd.init()


def rand(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.asnumpy(), expected, tolerance, tolerance)


def check_collectives():
    parts = np.stack([rand(rank, 6, 2) for rank in RANKS])
    mine = mx.nd.array(parts[RANK])
    close(hvd.allreduce(mine, None, "named", -1), parts.mean(0))
    close(hvd.allreduce(mine, op=hvd.Max, prescale_factor=2), 2 * parts.max(0))
    close(hvd.allgather(mine[: RANK + 1]), np.concatenate([parts[rank, : rank + 1] for rank in RANKS]))
    close(hvd.broadcast(mine, 1), parts[1])
    close(hvd.reducescatter(mine, hvd.Sum), np.split(parts.sum(0), SIZE)[RANK])
    result, received = hvd.alltoall(mine, mx.nd.array([6 // SIZE] * SIZE, dtype="int32"))
    close(result, np.concatenate(np.split(parts, SIZE, 1)[RANK]))
    close(received, [6 // SIZE] * SIZE)
    close(mine, parts[RANK])

    copies = [mine.copy(), mine.astype("float64")]
    hvd.grouped_allreduce_(copies, average=False)
    for copy in copies:
        close(copy, parts.sum(0))
    assert hvd.broadcast_(mine, 1) is mine
    close(mine, parts[1])
    assert hvd.allreduce(mine.astype("float16")).dtype == np.float16
    with TestCase().assertRaisesRegex(TypeError, "NDArray"):
        hvd.allreduce(parts)


def train(ranks, wrap, dtype="float32", optimizer=mx.optimizer.SGD, **options):
    def dense(inputs, name, *shape):
        # The weight and its gradient have `dtype`. On a CPU, MXNet multiplies no float16.
        weight = mx.sym.cast(mx.sym.var(f"{name}_weight", shape=shape, dtype=dtype), "float32")
        return mx.sym.FullyConnected(inputs, weight, num_hidden=shape[0], name=name)

    net = dense(mx.sym.tanh(dense(mx.sym.var("data"), "hidden", 8, 5)), "out", 2, 8)
    net = mx.sym.LinearRegressionOutput(net, mx.sym.var("softmax_label"))
    seeds = [10 * step + rank for step in range(4) for rank in ranks]
    x, y = (np.concatenate([rand(seed + width, BATCH, width) for seed in seeds]) for width in (5, 2))
    batches = mx.io.NDArrayIter(x, y, BATCH * len(ranks))

    module = mx.mod.Module(net, context=hvd.device())
    module.bind(batches.provide_data, batches.provide_label)
    mx.random.seed(ranks[0])
    module.init_params(mx.init.Xavier())
    optimizer = optimizer(learning_rate=0.05, wd=0.01, rescale_grad=1 / batches.batch_size, **options)
    if wrap:
        weights, statistics = module.get_params()
        hvd.broadcast_parameters(weights)
        hvd.broadcast_parameters(statistics)
        module.set_params(weights, statistics)
        optimizer = wrap(optimizer)
    module.fit(batches, eval_metric="mse", optimizer=optimizer, kvstore=None, num_epoch=1)
    return module, optimizer


def same_weights(module, whole, tolerance=1e-5):
    for name, expected in whole.get_params()[0].items():
        close(module.get_params()[0][name], expected.asnumpy(), tolerance)


def check_training_matches_one_process():
    for options in {"momentum": 0.9}, {"optimizer": mx.optimizer.Adam}:
        module, optimizer = train([RANK], hvd.DistributedOptimizer, **options)
        whole, plain = train(RANKS, None, **options)
        same_weights(module, whole)
        assert (optimizer.idx2name, optimizer.num_update) == (plain.idx2name, 4)


def check_float16_with_master_weights():
    def wrap(optimizer):
        return hvd.DistributedOptimizer(optimizer, gradient_predivide_factor=2.0)

    module, _ = train([RANK], wrap, "float16", momentum=0.9, multi_precision=True)
    same_weights(module, train(RANKS, None, "float16", momentum=0.9, multi_precision=True)[0], 2e-3)
    assert module.get_params()[0]["out_weight"].dtype == np.float16
    masters = [state for state in module._updater.states.values() if isinstance(state, tuple)]
    assert [part.dtype for state in masters for part in state] == [np.float32] * 4


def check_gluon_and_a_process_set():
    some = hvd.add_process_set(range(1, SIZE))
    net = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(mx.init.Constant(RANK))
    hvd.broadcast_parameters(net.collect_params(), 1)
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(learning_rate=1), process_set=some)
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, kvstore=None)
    with mx.autograd.record():
        loss = net(mx.nd.ones((1, 1)) * RANK)
    loss.backward()
    trainer.step(2)
    close(net.weight.data(), [[1 - (RANK and np.mean(RANKS[1:])) / 2]])
    hvd.remove_process_set(some)


def check_a_distributed_trainer_steps_with_the_average():
    net = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(mx.init.Constant(1))
    options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2}
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", {"learning_rate": 1}, **options)
    with mx.autograd.record():
        loss = net(mx.nd.ones((1, 1)) * RANK)
    loss.backward()
    trainer.step(2)
    close(net.weight.data(), [[1 - np.mean(RANKS) / 2]])


def check_trials_with_a_failure_and_a_checkpoint():
    def objective(trial):
        if trial.number == 0 and RANK == 1:
            raise KeyError("a bug")
        module, optimizer = train([RANK], hvd.DistributedOptimizer, momentum=0.9)
        trial.save_checkpoint({"weights": module.get_params()[0], "optimizer": optimizer})
        saved = trial.load_checkpoint()
        close(saved["weights"]["out_weight"], module.get_params()[0]["out_weight"].asnumpy())
        assert isinstance(saved["optimizer"], hvd.DistributedOptimizer)
        assert saved["optimizer"].num_update == 4
        return mx.nd.array([RANK])

    with tempfile.TemporaryDirectory() as mine, contextlib.chdir(hvd.broadcast_object(mine)):
        study = hpsearch.MPIStudy(optuna.create_study() if RANK == 0 else None)
        study.optimize(objective, 2, catch=KeyError)
        hvd.barrier()
    failed, complete = study.trials
    assert failed.user_attrs["hpsearch:error"].startswith("rank 1 ")
    assert complete.value == np.mean(RANKS)
