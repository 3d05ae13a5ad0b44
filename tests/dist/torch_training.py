"""Trains a model on the ranks' shards, and a copy of it in plain PyTorch on the whole batch."""

import copy
import os

import torch
from mpi4py import MPI
from torch import nn

import hpsearch.dist.torch as hvd
from tests.collectives.subjects import let_nccl_share_one_gpu

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
RANKS = range(SIZE)


def setup(backend, where):
    os.environ["HPSEARCH_COLLECTIVES"] = backend
    if where == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if backend == "nccl":
        let_nccl_share_one_gpu()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    hvd.init()
    assert hvd.device().type == where


def rand(seed, *shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).to(hvd.device())


def mlp(width=8, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(5, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    return nn.Sequential(*layers).to(hvd.device(), dtype)


def loss(model, step, rank):
    dtype = next(model.parameters()).dtype
    seed = 100 * step + rank
    return (model(rand(seed, 4, 5, dtype=dtype)) - rand(seed + 50, 4, 2, dtype=dtype)).square().mean()


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=0.01)


class Side:
    """One of the two trainings: distributed, or alone on the shards of all `ranks`."""

    def __init__(self, model, distributed, ranks):
        self.model, self.distributed, self._ranks = model, distributed, ranks

    def wrap(self, optimizer, **options):
        if not self.distributed:
            return optimizer
        return hvd.DistributedOptimizer(optimizer, self.model.named_parameters(), **options)

    def objective(self, step, of=loss):
        ranks = [RANK] if self.distributed else self._ranks
        return sum(of(self.model, step, rank) for rank in ranks) / len(ranks)

    def train(self, optimizer, steps=range(5), of=loss):
        for step in steps:
            optimizer.zero_grad()
            self.objective(step, of).backward()
            optimizer.step()


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def same_on_all_ranks(tensors, comm=MPI.COMM_WORLD):
    bits = b"".join(
        t.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() for t in tensors
    )
    assert comm.bcast(bits) == bits


def compare(train, model=None, tolerance=1e-9, ranks=RANKS):
    """`train(side)` must change the weights, and alike on both sides."""
    model = model or mlp()
    ours, theirs = (Side(copy.deepcopy(model), distributed, ranks) for distributed in (True, False))
    train(ours)
    train(theirs)
    if ranks is RANKS:
        same_on_all_ranks(ours.model.parameters())
    close(ours.model.state_dict(), theirs.model.state_dict(), tolerance)
    changes = [(a - b).abs().max() for a, b in zip(model.parameters(), ours.model.parameters(), strict=True)]
    assert max(changes) > 5 * tolerance
    return ours.model
