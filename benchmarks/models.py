"""The models whose training steps are timed. Horovod's older Python and torch run this too."""

import torch
from torch import nn


def convnet():
    layers = [
        nn.Conv2d(1, 10, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(10, 20, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)), (
        64,
        1,
        28,
        28,
    )


def mlp():
    layers = [nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)]
    return nn.Sequential(*layers), (64, 784)


def transformer():
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers), (8, 32, 256)


MODELS = {"convnet": convnet, "MLP": mlp, "transformer": transformer}


def stepper(build, device, wrap_model=lambda model: model, wrap_optimizer=lambda optimizer, model: optimizer):
    torch.manual_seed(0)
    model, shape = build()
    model = wrap_model(model.to(device))
    optimizer = wrap_optimizer(torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), model)
    batch = torch.randn(shape, device=device)

    def step():
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()

    return step


def distributed_by(hvd):
    return lambda optimizer, model: hvd.DistributedOptimizer(optimizer, model.named_parameters())
