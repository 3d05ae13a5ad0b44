"""Gradients through the collectives and through `SyncBatchNorm`, on each rank."""

import copy

import torch
from torch import nn

import hpsearch.dist.torch as hvd
from tests.dist.torch_training import (
    RANK,
    RANKS,
    SIZE,
    close,
    mlp,
    rand,
    sgd,
)


def check_gradients_through_collectives():
    def gradient(collective, rows=2):
        tensor = rand(RANK, rows, 3).requires_grad_()
        result = collective(tensor)
        (result * (RANK + 1)).sum().backward()
        return tensor.grad

    def full(value, rows=2):
        return torch.full((rows, 3), value, dtype=torch.float64, device=hvd.device())

    mean = (SIZE + 1) / 2
    close(gradient(hvd.allreduce), full(mean))
    close(gradient(lambda t: hvd.allreduce(t, op=hvd.Sum, prescale_factor=2)), full(2 * mean * SIZE))
    close(gradient(lambda t: sum(hvd.grouped_allreduce([t, 2 * t]))), full(3 * mean))
    close(gradient(hvd.allgather, RANK + 1), full(mean, RANK + 1))
    close(gradient(lambda t: hvd.allgather(t.sum())), full(mean))
    close(gradient(lambda t: hvd.broadcast(t, 1)), full(mean * (RANK == 1)))
    by_receiver = torch.cat([full(rank + 1, 1) for rank in RANKS])
    close(gradient(hvd.alltoall, SIZE), by_receiver)
    close(gradient(lambda t: hvd.alltoall(t, [0] * (SIZE - 1) + [2])[0]), full(SIZE))
    close(gradient(hvd.reducescatter, SIZE), by_receiver)


def check_sync_batch_norm_equals_batch_norm_on_the_whole_batch():
    for shape, rows, options in [
        ((3, 4, 4), [2] * SIZE, {}),
        ((3,), [1, 4, 2][:SIZE], {"momentum": None}),
        ((3, 5), [0, 3, 1][:SIZE], {"affine": False}),
        ((3, 5), [2, 1, 3][:SIZE], {"track_running_stats": False}),
    ]:
        plain = (nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(3, **options)
        ours = hvd.SyncBatchNorm(3, **options).to(hvd.device(), torch.float64)
        plain.to(hvd.device(), torch.float64)
        for seed, parameter in enumerate(plain.parameters()):
            parameter.data = rand(seed, 3)
        ours.load_state_dict(plain.state_dict())
        mine = slice(sum(rows[:RANK]), sum(rows[: RANK + 1]))
        for step in range(3):
            whole = (rand(step, sum(rows), *shape) + 100).requires_grad_()
            part, weights = whole.detach()[mine].requires_grad_(), rand(step + 9, *whole.shape)
            expected, actual = plain(whole), ours(part)
            expected.backward(weights)
            actual.backward(weights[mine])
            close((actual, part.grad), (expected[mine], whole.grad[mine]), 1e-7)
        close(ours.state_dict(), plain.state_dict(), 1e-7)
        for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
            close(hvd.allreduce(a.grad, op=hvd.Sum), b.grad, 1e-7)
        close(ours.eval()(whole), plain.eval()(whole), 1e-7)


def check_sync_batch_norm_in_training_and_under_autocast():
    model = mlp()
    model.insert(1, hvd.SyncBatchNorm(8).to(model[0].weight))
    plain = copy.deepcopy(model)
    plain[1] = nn.BatchNorm1d(8).to(model[0].weight)
    optimizers = hvd.DistributedOptimizer(sgd(model)), sgd(plain)
    for step in range(5):
        whole = rand(step, 2 * SIZE, 5)
        for net, optimizer, batch in zip((model, plain), optimizers, (whole[RANK::SIZE], whole), strict=True):
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
    close(model.state_dict(), plain.state_dict())
    del optimizers, optimizer
    with torch.autocast(hvd.device().type, torch.bfloat16):
        actual, expected = model.float()(whole[RANK::SIZE].float()), plain.float()(whole.float())
    close(actual, expected[RANK::SIZE], 0.03)
    [gradient] = torch.autograd.grad(actual.float().square().mean(), model[0].weight)
    close(
        hvd.allreduce(gradient), *torch.autograd.grad(expected.float().square().mean(), plain[0].weight), 0.03
    )
