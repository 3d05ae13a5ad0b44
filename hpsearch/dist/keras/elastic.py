"""Elastic training in `model.fit`: `hvd.elastic`. List `CommitStateCallback` after the other two."""

from typing import Any

from hpsearch.dist.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hpsearch.dist.tensorflow.elastic import TensorFlowKerasState

# isort: split
import keras

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

KerasState = TensorFlowKerasState


class _StateCallback(keras.callbacks.Callback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_StateCallback):
    """Commits after every `batches_per_commit` batches, and after each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit is {batches_per_commit}. It must be at least 1.")
        self.batches_per_commit = batches_per_commit

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0  # so that a replacement commits when the others do

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Counts the epoch's finished batches in `state.batch`. Keras begins an interrupted epoch again."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Counts the finished epochs in `state.epoch`, over all calls of `fit`."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
