"""Elastic training in TensorFlow: `hvd.elastic`."""

from collections.abc import Iterable
from typing import Any

from hpsearch.dist.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hpsearch.dist.tensorflow._collectives import broadcast_variables

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowState(ObjectState):
    """A list of variables, and any objects. Needs eager execution outside `tf.function`."""

    def __init__(self, variables: Iterable[Any], session: Any = None, **values: Any) -> None:
        if session is not None:
            raise NotImplementedError("Elastic training does not work with a tf.compat.v1 session.")
        self.variables = list(variables)
        super().__init__(**values)

    def _variables(self) -> list[Any]:
        return self.variables

    def save(self) -> None:
        super().save()
        self._arrays = [variable.numpy() for variable in self._variables()]

    def restore(self) -> None:
        super().restore()
        for variable, array in zip(self._variables(), self._arrays, strict=True):
            variable.assign(array)

    def sync(self) -> None:
        super().sync()
        broadcast_variables(self._variables(), 0)


class TensorFlowKerasState(TensorFlowState):
    """A built model, its optimizer (by default the one it was compiled with), and any objects."""

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **values: Any) -> None:
        if not model.built:
            raise ValueError("The model has no weights yet. Give it a keras.Input, or call its build method.")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        # Now, because a replacement needs the same variables as the ranks that have trained.
        if self.optimizer is not None and not self.optimizer.built:
            self.optimizer.build(model.trainable_variables)
        super().__init__((), **values)

    def _variables(self) -> list[Any]:
        return [*self.model.weights, *(() if self.optimizer is None else self.optimizer.variables)]
