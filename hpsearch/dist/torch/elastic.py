"""Elastic training in PyTorch: `hvd.elastic`."""

import copy
from collections.abc import Iterator, Mapping, Sized
from itertools import cycle, islice
from typing import Any

import torch
from torch.utils.data import Sampler

from hpsearch.dist._basics import rank, size
from hpsearch.dist.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from hpsearch.dist.torch._state import broadcast_optimizer_state, broadcast_parameters, broadcast_tree

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "TorchState", "run"]


class ElasticSampler(Sampler[int]):
    """Divides what is left of an epoch among the present ranks. Put it in the `TorchState`.

    Like `DistributedSampler`, it repeats a few samples at the end, so that the ranks get equally many.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch afresh. Call it at the end of the one before, or a recovery would do so too."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has trained on its next batch."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch: int = state_dict["epoch"]
        self.processed_num: int = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        self.rank, self.num_replicas = rank(), size()
        self.num_samples = -(-max(len(self.dataset) - self.processed_num, 0) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        self.reset()
        count, generator = len(self.dataset), torch.Generator().manual_seed(self.seed + self.epoch)
        order = (
            torch.randperm(count, generator=generator, device="cpu").tolist()
            if self.shuffle
            else range(count)
        )
        rest = cycle(order[self.processed_num :])
        return islice(rest, self.rank, self.num_samples * self.num_replicas, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples


class TorchState(ObjectState):
    """Whatever has a `state_dict` (a model, an optimizer, a scheduler, a sampler) is restored in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        super().__init__(broadcast_tree, model=model, optimizer=optimizer, **values)

    def _stateful(self) -> dict[str, Any]:
        return {name: value for name, value in super()._values().items() if hasattr(value, "load_state_dict")}

    def _values(self) -> dict[str, Any]:
        stateful = self._stateful()
        return {name: value for name, value in super()._values().items() if name not in stateful}

    def save(self) -> None:
        super().save()
        self._dicts = {name: copy.deepcopy(value.state_dict()) for name, value in self._stateful().items()}

    def restore(self) -> None:
        super().restore()
        for name, saved in self._dicts.items():
            value = getattr(self, name)
            # An optimizer would take the saved tensors as its own, and change them.
            value.load_state_dict(saved if isinstance(value, torch.nn.Module) else copy.deepcopy(saved))
            if hasattr(value, "zero_grad"):
                value.zero_grad()

    def sync(self) -> None:
        super().sync()
        for _, value in sorted(self._stateful().items()):
            if isinstance(value, torch.nn.Module):
                broadcast_parameters(value.state_dict(), 0)
            elif isinstance(value, torch.optim.Optimizer):
                broadcast_optimizer_state(value, 0)
            else:
                value.load_state_dict(broadcast_tree(value.state_dict()))
