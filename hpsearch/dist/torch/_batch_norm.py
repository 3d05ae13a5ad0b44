"""Batch normalization over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import batch_norm
from torch.nn.modules.batchnorm import _BatchNorm

from hpsearch.dist._basics import Sum, size
from hpsearch.dist.torch._tensors import COLLECTIVES


def _other_dims(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.ndim)]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@torch.no_grad()
def _statistics(batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, variance and number of values over all ranks, in float64."""
    sums = batch.new_zeros((3, batch.shape[1]), dtype=torch.float64)
    if count := batch.numel() // batch.shape[1]:
        variance, mean = map(Tensor.double, torch.var_mean(_widened(batch), _other_dims(batch), correction=0))
        sums = torch.stack([mean, variance + mean * mean, torch.ones_like(mean)]) * count
    total, squares, counts = COLLECTIVES.allreduce_(sums, name="SyncBatchNorm's statistics", op=Sum)
    counts = counts.clamp(min=1)
    mean = total / counts
    return mean, (squares / counts - mean * mean).clamp(min=0), counts


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, batch: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *statistics: Tensor
    ) -> Tensor:
        dtype = torch.promote_types(batch.dtype, torch.float32)
        mean, variance, counts = (each.to(dtype) for each in statistics)
        weight, bias = (None if each is None else each.to(dtype) for each in (weight, bias))
        ctx.save_for_backward(batch, weight, mean, (variance + eps).rsqrt(), counts)
        return batch_norm(batch, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight, mean, inverse_deviation, counts = ctx.saved_tensors
        dims, shape = _other_dims(batch), (-1, *[1] * (batch.ndim - 2))
        gradient = _widened(gradient)
        normal = (batch - mean.view(shape)).mul_(inverse_deviation.view(shape))
        # The weight and the bias get this rank's share, which the optimizer reduces like any gradient.
        of_weight, of_bias, of_batch = (gradient * normal).sum(dims), gradient.sum(dims), None
        if ctx.needs_input_grad[0]:
            sums = torch.stack([of_weight, of_bias])
            slope, offset = COLLECTIVES.allreduce_(sums, name="SyncBatchNorm's gradients", op=Sum) / counts
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            of_batch = normal.mul_(-slope.view(shape)).add_(gradient).sub_(offset.view(shape))
            of_batch.mul_(scale.view(shape))
        wanted = zip((of_batch, of_weight, of_bias), ctx.needs_input_grad, strict=False)
        return *(each if needed else None for each, needed in wanted), None, None, None, None


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, `2d` or `3d` on the CPU or a GPU. The ranks' batches may differ in size, or be empty."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm needs at least 2 dimensions, not {input.ndim}.")

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        mean, variance, counts = _statistics(input)
        if self.track_running_stats:
            self._track(mean, variance * counts / (counts - 1).clamp(min=1))
        result: Tensor = _Normalize.apply(input, self.weight, self.bias, self.eps, mean, variance, counts)
        return result

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(new.to(running.dtype), share)
