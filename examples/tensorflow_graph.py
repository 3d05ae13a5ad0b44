"""Graph mode through tf.compat.v1: a linear regression, then a classifier in a MonitoredTrainingSession.

hpsearch run -np 2 python examples/tensorflow_graph.py
"""

import argparse

import numpy as np
import tensorflow.compat.v1 as tf
from digit_images import load

import hpsearch.dist.tensorflow as hvd


def regression():
    """Each rank has its own stretch of a line. Gives the slope, the intercept and the residual."""
    x = np.array_split(np.linspace(-1, 1, 120), hvd.size())[hvd.rank()]
    y = 3 * x - 2
    slope, intercept = (tf.Variable(tf.random.normal((), dtype=tf.float64)) for _ in range(2))
    loss = tf.reduce_mean((slope * x + intercept - y) ** 2)
    train = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.5)).minimize(loss)
    residual = hvd.allreduce(loss)
    broadcast = hvd.broadcast_global_variables(root_rank=0)

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(broadcast)
        for _ in range(100):
            session.run(train)
        return session.run([slope, intercept, residual])


def dense(inputs, width, name):
    weights = tf.get_variable(f"{name}/weights", (inputs.shape[1], width))
    return inputs @ weights + tf.get_variable(f"{name}/bias", initializer=tf.zeros(width))


def classifier(data, steps, checkpoints):
    """Gives the test accuracy."""
    (images, labels), (test_images, test_labels) = load(data)
    x, y = tf.placeholder(tf.float32, (None, 28, 28)), tf.placeholder(tf.int64, (None,))
    logits = dense(tf.nn.relu(dense(tf.reshape(x, (-1, 784)) / 255, 256, "hidden")), 10, "logits")
    loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32))
    step = tf.train.get_or_create_global_step()
    train = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.001 * hvd.size())).minimize(loss, step)

    # Only rank 0 saves and restores. The hook gives the others its variables, the step among them.
    hooks = [hvd.BroadcastGlobalVariablesHook(root_rank=0)]
    folder = checkpoints if hvd.rank() == 0 else None
    random = np.random.default_rng(hvd.rank())
    with tf.train.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks) as session:
        for _ in range(session.run(step), steps // hvd.size()):
            batch = random.integers(len(labels), size=100)
            session.run(train, {x: images[batch], y: labels[batch]})
        return session.run(accuracy, {x: test_images, y: test_labels})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a folder of MNIST's IDX files; by default scikit-learn's digits")
    parser.add_argument("--steps", type=int, default=4000, help="of all ranks together")
    parser.add_argument("--checkpoints", help="a folder to save in, and to go on from")
    args = parser.parse_args()

    tf.disable_v2_behavior()
    hvd.init()
    slope, intercept, residual = regression()
    tf.reset_default_graph()
    tf.set_random_seed(0)
    accuracy = classifier(args.data, args.steps, args.checkpoints)
    if hvd.rank() == 0:
        print(f"slope {slope:.6f}, intercept {intercept:.6f}, residual {residual:.6f}")
        print(f"test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
