"""Trains a Keras convnet on handwritten digits until it stops improving, and keeps the best model.

hpsearch run -np 2 python examples/keras_training.py run1             # again, it goes on from the best epoch
hpsearch run -np 2 python examples/keras_training.py run1 --infer     # only classifies the test images
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np
from digit_images import load
from matplotlib.figure import Figure

import hpsearch.dist.keras as hvd


def build(rate):
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(16, 5, strides=2, activation="relu"),
            keras.layers.Conv2D(32, 5, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(rate))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def shard(images, labels):
    """Of equal length, so that every rank takes the same number of steps."""
    mine = slice(hvd.rank(), len(labels) - len(labels) % hvd.size(), hvd.size())
    return images[mine, ..., None], labels[mine]


class Progress(keras.callbacks.Callback):
    """Keeps the history and the best model, and stops after `patience` epochs without a better one.

    It reads averaged metrics, so every rank decides alike. Only rank 0 needs the folder.
    """

    def __init__(self, folder, history, patience):
        super().__init__()
        self.folder, self.epochs, self.patience = folder, history, patience

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(dict(logs))
        best = best_epoch(self.epochs)
        self.model.stop_training = epoch - best >= self.patience
        if hvd.rank() == 0:
            if best == epoch:
                self.model.save(self.folder / "partial.keras")
                (self.folder / "partial.keras").replace(self.folder / "best.keras")
            (self.folder / "partial.json").write_text(json.dumps(self.epochs, indent=1))
            (self.folder / "partial.json").replace(self.folder / "history.json")


def best_epoch(history):
    return int(np.argmin([logs["val_loss"] for logs in history]))


def plot(history, path):
    figure = Figure((9, 3.5), layout="constrained")
    epochs = range(1, len(history) + 1)
    for axes, metric in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        axes.plot(epochs, [logs[metric] for logs in history], ".-", label="training")
        axes.plot(epochs, [logs[f"val_{metric}"] for logs in history], ".-", label="validation")
        axes.axvline(best_epoch(history) + 1, color="gray", linestyle=":", label="best")
        axes.set(xlabel="epoch", ylabel=metric)
        axes.legend()
    figure.savefig(path)


def train(args, images, labels):
    rate = args.rate * hvd.size()
    model, history = build(rate), []
    if hvd.rank() == 0:
        args.folder.mkdir(parents=True, exist_ok=True)
        if (args.folder / "history.json").exists():
            model = hvd.load_model(args.folder / "best.keras")
            history = json.loads((args.folder / "history.json").read_text())
            history = history[: best_epoch(history) + 1]
            print(f"Going on after epoch {len(history)}.")
    history = hvd.broadcast_object(history)

    held_out = len(labels) // 6
    model.fit(
        *shard(images[held_out:], labels[held_out:]),
        validation_data=shard(images[:held_out], labels[:held_out]),
        batch_size=64,
        initial_epoch=len(history),
        epochs=args.epochs,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=1),
            hvd.callbacks.MetricAverageCallback(),  # before those that read the metrics
            Progress(args.folder, history, args.patience),
        ],
        verbose=2 if hvd.rank() == 0 else 0,
    )
    if hvd.rank() == 0:
        plot(history, args.folder / "history.png")
        print(f"Epoch {best_epoch(history) + 1} of {len(history)} was the best.")


def infer(args, images, labels):
    model = build(args.rate)
    if hvd.rank() == 0:
        model = keras.saving.load_model(args.folder / "best.keras", compile=False)
    hvd.broadcast_variables(model.weights, root_rank=0)
    mine = np.array_split(images, hvd.size())[hvd.rank()]
    predictions = hvd.allgather(model.predict(mine[..., None], 1000, verbose=0).argmax(1)).numpy()
    if hvd.rank() == 0:
        np.savetxt(args.folder / "predictions.txt", predictions, "%d")
        print(f"test accuracy {np.mean(predictions == labels):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the best model, the history and the predictions")
    parser.add_argument("--data", help="a folder of MNIST's IDX files; by default scikit-learn's digits")
    parser.add_argument("--epochs", type=int, default=50, help="at most")
    parser.add_argument("--patience", type=int, default=3)
    parser.add_argument("--rate", type=float, default=0.002, help="for one rank")
    parser.add_argument("--infer", action="store_true", help="train nothing, and use the folder's best model")
    args = parser.parse_args()

    hvd.init()
    training, test = load(args.data)
    if not args.infer:
        train(args, *training)
    infer(args, *test)


if __name__ == "__main__":
    main()
