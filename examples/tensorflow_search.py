"""Tunes a TensorFlow convnet on handwritten digits, with every rank training in every trial.

hpsearch run -np 2 python examples/tensorflow_search.py convnet sqlite:///convnet.db
hpsearch optimize studies/tensorflow.yaml -np 2
"""

import argparse
import functools

import keras
import optuna
import tensorflow as tf
from digit_images import load
from mpi4py import MPI

import hpsearch
import hpsearch.dist.tensorflow as hvd


def build(trial):
    convolutions = [
        keras.layers.Conv2D(
            trial.suggest_int(f"filters_{n}", 8, 64),
            trial.suggest_categorical(f"kernel_{n}", [3, 5, 7]),
            strides=2,
            activation="relu",
        )
        for n in (1, 2)
    ]
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            *convolutions,
            keras.layers.Flatten(),
            keras.layers.Dense(10),
        ]
    )


def shard(images, labels):
    return images[hvd.rank() :: hvd.size(), ..., None], labels[hvd.rank() :: hvd.size()].astype("int64")


def objective(trial, data=None, steps=200, batch_size=128):
    (images, labels), test = load(data)
    held_out = len(labels) // 6
    train = tf.data.Dataset.from_tensor_slices(shard(images[held_out:], labels[held_out:]))
    batches = train.shuffle(10_000, seed=trial.seed).repeat().batch(batch_size)

    keras.utils.set_random_seed(trial.seed)
    model = build(trial)
    optimizer = keras.optimizers.RMSprop(trial.suggest_float("lr", 1e-8, 1e-2, log=True) * hvd.size())
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    hvd.broadcast_variables(model.weights, root_rank=0)

    for x, y in batches.take(steps // hvd.size()):
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True))
        tape = hvd.DistributedGradientTape(tape)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    if hvd.rank() == 0:
        tf.train.Checkpoint(model=model, optimizer=optimizer).write(trial.dir / f"model-{trial.trial_id}")

    # For the record only. Trials are chosen on the held-out part of the training data.
    x, y = shard(*test)
    right = hvd.allreduce((model(x).numpy().argmax(1) == y).sum(), op=hvd.Sum)
    trial.set_user_attr("test_accuracy", int(right) / len(test[1]))

    x, y = shard(images[:held_out], labels[:held_out])
    loss = cross_entropy(y, model(x))
    keras.backend.clear_session()
    return loss  # a tensor, which is averaged over the ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="of the study")
    parser.add_argument("storage", help="a URL, such as sqlite:///convnet.db")
    parser.add_argument("--data", help="a folder of MNIST's IDX files; by default scikit-learn's digits")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--steps", type=int, default=200, help="of all ranks together")
    args = parser.parse_args()

    comm, study = MPI.COMM_WORLD, None
    if comm.rank == 0:
        storage = hpsearch.Storage(args.storage)
        study = optuna.create_study(study_name=args.name, storage=storage, load_if_exists=True)
    study = hpsearch.MPIStudy(study, comm)
    study.optimize(functools.partial(objective, data=args.data, steps=args.steps), n_trials=args.trials)
    if comm.rank == 0:
        print(study.best_trial)


if __name__ == "__main__":
    main()
