"""The collectives and the tape, eager and in `tf.function`, and `tf.compat.v1`. See tests/checks.py."""

import ctypes
import functools
import gc
import time
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import hpsearch.dist.tensorflow as hvd
from hpsearch.dist.tensorflow._tensors import address
from tests.dist.tensorflow.training import RANK, RANKS, SIZE, close, rand, setup  # noqa: F401

v1 = tf.compat.v1
TOTAL = sum(RANKS)


def in_session(function):
    def call():
        with tf.Graph().as_default(), v1.Session() as session:
            return session.run(function())

    return call


def every_way(function):
    return [function(), tf.function(function)(), in_session(function)()]


def check_values():
    def collectives():
        mine = tf.constant(rand(RANK, 6, 2))
        rows = tf.fill((RANK + 1, 2), float(RANK))
        return [
            *(hvd.allreduce(mine, op=op) for op in (None, hvd.Sum, hvd.Min, hvd.Max, hvd.Product)),
            hvd.allreduce(mine, average=False, prescale_factor=2, postscale_factor=3),
            hvd.allreduce(tf.constant(rand(RANK, 300, 300))),
            *hvd.grouped_allreduce([RANK, 1.5 * RANK], op=hvd.Sum),
            hvd.allgather(rows),
            hvd.allgather(RANK),
            hvd.broadcast(mine, 1),
            hvd.reducescatter(mine),
            *hvd.alltoall(tf.fill([SIZE * (RANK + 1)], RANK), [RANK + 1] * SIZE),
            hvd.alltoall(tf.range(SIZE)),
            [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
        ]

    parts = np.stack([rand(rank, 6, 2) for rank in RANKS])
    counts = np.arange(SIZE) + 1
    expected = [
        *(reduce(parts, 0) for reduce in (np.mean, np.sum, np.min, np.max, np.prod)),
        6 * parts.sum(0),
        np.mean([rand(rank, 300, 300) for rank in RANKS], 0),
        TOTAL,
        1.5 * TOTAL,
        np.repeat([[rank, rank] for rank in RANKS], counts, 0),
        np.arange(SIZE),
        parts[1],
        np.split(parts.mean(0), SIZE)[RANK],
        np.repeat(RANKS, counts),
        counts,
        np.full(SIZE, RANK),
        np.array([RANK, SIZE, RANK, SIZE]),
    ]
    for results in every_way(collectives):
        close(results, expected)


def check_dtypes_and_compression():
    dtypes = [tf.float16, tf.bfloat16, tf.float64, tf.uint8, tf.int32, tf.int64, tf.complex64]

    def sums():
        exact = hvd.grouped_allreduce([tf.cast([RANK], dtype) for dtype in dtypes], op=hvd.Sum)
        return exact, hvd.allreduce(1 / 3, compression=hvd.Compression.fp16), hvd.broadcast(RANK == 1, 1)

    for exact, third, flag in every_way(sums):
        assert [tf.as_dtype(each.dtype) for each in exact] == dtypes
        assert [np.asarray(each).tolist() for each in exact] == [[TOTAL]] * len(dtypes)
        assert np.asarray(third) == np.float32(np.float16(1 / 3))
        assert flag


def check_gradients_through_collectives():
    def weighted(x):
        outputs = [
            hvd.allreduce(x, op=hvd.Sum),
            hvd.allgather(x[: RANK + 1]),
            hvd.broadcast(x, 1),
            hvd.alltoall(x),
            hvd.reducescatter(x, op=hvd.Sum),
        ]
        return [tf.reduce_sum(output) * (RANK + 1) for output in outputs]

    def gradients(forward):
        x = tf.ones(SIZE)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            losses = forward(x)
        return [tape.gradient(loss, x) for loss in losses]

    def symbolic():
        x = tf.ones(SIZE)
        return [tf.convert_to_tensor(tf.gradients(loss, x)[0]) for loss in weighted(x)]

    ones, weights = np.ones(SIZE), np.arange(SIZE) + 1
    expected = [
        ones * weights.sum(),
        (np.arange(SIZE) <= RANK) * weights.mean(),
        ones * (RANK == 1) * weights.mean(),
        weights,
        weights * SIZE,
    ]
    close(gradients(weighted), expected)
    close(gradients(tf.function(weighted)), expected)
    close(tf.function(gradients)(weighted), expected)
    close(in_session(symbolic)(), expected)


def late(value, seconds):
    return tf.ensure_shape(
        tf.numpy_function(lambda x: time.sleep(seconds) or x, [value], tf.float32, False), ()
    )


def check_independent_collectives_are_not_swapped():
    """Of one shape, more than there are threads, and each ready at another time on each rank."""
    delays = np.random.default_rng(RANK).permutation(12) * 0.002
    variables = [tf.Variable(float(n)) for n in range(12)]

    def flat():
        return [hvd.allreduce(late(tf.constant(float(n)), delay)) for n, delay in enumerate(delays)]

    def nested():
        return [tf.function(lambda n=n: hvd.allreduce(late(variables[n], delays[n])))() for n in range(12)]

    for results in tf.function(flat)(), tf.function(nested)(), in_session(flat)():
        close(results, list(range(12)))


def check_a_mismatch_is_named_and_the_next_collective_works():
    def uneven():
        return hvd.allreduce(tf.ones(2 + (RANK == 1)), name="loss")

    with pytest.raises(hvd.HorovodInternalError, match=r'rank 1 .* allreduce\("loss", float32\[3\]\)'):
        uneven()
    for way in tf.function(uneven), in_session(uneven):
        with pytest.raises(
            tf.errors.UnknownError, match=r'MismatchError: .*allreduce\("loss", float32\[3\]\)'
        ):
            way()
    close(hvd.allreduce(RANK, op=hvd.Sum), TOTAL)


def check_xla_says_what_to_set():
    inner = tf.function(hvd.allreduce)
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(lambda: inner(1.0), jit_compile=True)()
    inner(1.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not_for_jit_compile"):
        tf.function(lambda: inner(1.0), jit_compile=True)()


def check_a_traced_collective_does_not_keep_its_model():
    def trace():
        weight = tf.Variable([1.0])
        step = tf.function(lambda: hvd.allreduce(weight * 2))
        step()
        return weakref.ref(step.get_concrete_function().graph), weakref.ref(weight.handle)

    references = trace()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def check_the_address_that_nccl_would_get():
    with tf.device("/CPU:0"):
        tensor = tf.range(8.0) + 1
    assert list((ctypes.c_float * 8).from_address(address(tensor))) == tensor.numpy().tolist()


def check_objects_process_sets_and_join():
    assert hvd.broadcast_object(RANK, 1, None, "named") == hvd.broadcast_object_fn(1)(RANK) == 1
    assert hvd.allgather_object(RANK) == list(RANKS)

    some = hvd.add_process_set(range(1, SIZE))
    assert hvd.size_op(some.process_set_id) == SIZE - 1
    assert hvd.process_set_included_op(some.process_set_id) == (RANK > 0)
    weight = tf.Variable(1.0)

    def gradient():
        with hvd.DistributedGradientTape(tf.GradientTape(), process_set=some) as tape:
            loss = weight * RANK
        return tape.gradient(loss, weight)

    close([gradient(), tf.function(gradient)()], [RANK and TOTAL / (SIZE - 1)] * 2)
    hvd.remove_process_set(some)

    step = tf.function(lambda: hvd.allreduce(1.0, op=hvd.Sum))
    close([step() for _ in range(RANK + 1)], [SIZE - n for n in range(RANK + 1)])
    assert hvd.join() == SIZE - 1


def check_broadcast_variables():
    for compiled in (lambda function: function), tf.function:
        variables = [tf.Variable([RANK, 1.5]), tf.Variable(RANK), keras.Variable(np.float32(RANK))]
        compiled(functools.partial(hvd.broadcast_variables, variables, 1))()
        close(variables, [np.array([1, 1.5]), 1, 1])
    hvd.broadcast_variables([], 0)
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)


def check_gradients_that_are_none():
    shared, first, rows, nobody = (tf.Variable(tf.ones(3)) for _ in range(4))

    def gradients(uneven):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(shared) * RANK
            if RANK == 0 or not uneven:
                loss += tf.reduce_sum(first) + tf.gather(rows, 1)
        return hvd.DistributedGradientTape(tape).gradient(loss, {"a": [shared, first, rows], "b": nobody})

    for found, share in (gradients(True), 1 / SIZE), (tf.function(gradients)(False), 1):
        assert found["b"] is None
        assert isinstance(found["a"][2], tf.IndexedSlices)
        expected = [np.full(3, TOTAL / SIZE), np.full(3, share), np.array([0, share, 0])]
        close(list(map(tf.convert_to_tensor, found["a"])), expected)

    def crosswise():
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(shared if RANK else first)
        return tape.gradient(loss, [shared, first])

    with pytest.raises(tf.errors.UnknownError, match="None for variables 0"):
        tf.function(crosswise)()


def check_local_sources_and_the_tapes_options():
    local, shared = keras.layers.Dense(1, use_bias=False), tf.Variable(1.0)
    with tf.GradientTape(persistent=True) as tape:
        loss = (local(tf.ones((1, 1)))[0, 0] + shared) * RANK
    sources = [local.kernel, shared]
    partial = hvd.PartialDistributedGradientTape(tape, local_layers=local, gradient_predivide_factor=4.0)
    close(partial.gradient(loss, sources), [np.full((1, 1), RANK / SIZE), TOTAL / SIZE])
    summing = hvd.DistributedGradientTape(tape, op=hvd.Sum, scale_local_gradients=False)
    summing.register_local_source(local.kernel.value)
    close(summing.gradient(loss, sources), [np.full((1, 1), RANK), TOTAL])
    with pytest.raises(NotImplementedError, match="Adasum"):
        hvd.DistributedGradientTape(tape, op=hvd.Adasum)


def train_in_session(ranks, wrap, passes=1, steps=4, minimize=True):
    """`passes` steps' data make one batch."""
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, (None, 3))
        weight = v1.get_variable("weight", initializer=rand(ranks[0], 3))
        table = v1.get_variable("table", initializer=rand(ranks[0], 4, 3))
        unused = v1.get_variable("unused", initializer=1.0)
        loss = tf.reduce_mean((x * weight - tf.gather(table, tf.argmax(x, 1))) ** 2)
        optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
        optimizer = wrap(optimizer) if wrap else optimizer
        step, variables = v1.train.get_or_create_global_step(), [weight, table, unused]
        if minimize:
            train = optimizer.minimize(loss, step)
        else:
            train = optimizer.apply_gradients(
                zip(tf.gradients(loss, variables), variables, strict=True), step
            )
        assert optimizer.get_slot(weight, "momentum") is not None
        hooks = [hvd.BroadcastGlobalVariablesHook(0)] if wrap else []
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            for n in range(0, steps, passes):
                seeds = [10 * each + rank for each in range(n, n + passes) for rank in ranks]
                session.run(train, {x: np.concatenate([rand(seed, 4, 3) for seed in seeds])})
            assert session.run(step) == steps // passes
            return session.run(variables)


def check_graph_mode_training_matches_one_process():
    whole = train_in_session(RANKS, None)
    close(train_in_session([RANK], hvd.DistributedOptimizer), whole)
    close(train_in_session([RANK], hvd.DistributedOptimizer, minimize=False), whole)


def check_graph_mode_accumulates_passes():
    def wrap(optimizer):
        return hvd.DistributedOptimizer(
            optimizer, backward_passes_per_step=2, average_aggregated_gradients=True
        )

    close(train_in_session([RANK], wrap), train_in_session(RANKS, None, passes=2))


def check_graph_mode_with_the_first_versions_variables_shapes_and_branches():
    """What `disable_v2_behavior` turns off, beside eager execution."""
    switches = "resource_variables", "v2_tensorshape", "control_flow_v2", "tensor_equality"
    for switch in switches:
        getattr(v1, f"disable_{switch}")()
    try:
        check_graph_mode_accumulates_passes()
        close(train_in_session([RANK], hvd.DistributedOptimizer), train_in_session(RANKS, None))
    finally:
        for switch in switches:
            getattr(v1, f"enable_{switch}")()
