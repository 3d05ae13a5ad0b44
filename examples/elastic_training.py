"""Training that goes on when ranks die.

hpsearch run -np 4 --min-np 2 python examples/elastic_training.py

Kill a rank while it runs, even the first: each prints its process id.
"""

import argparse
import os

import torch
from convnet import accuracy, build, normalized, tensors
from digit_images import load
from torch.utils.data import DataLoader, TensorDataset

import hpsearch.dist.torch as hvd

parser = argparse.ArgumentParser(description="Train a convnet on digits, on ranks that may die.")
parser.add_argument("--data", help="a folder with MNIST's IDX files (default: scikit-learn's digits)")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--lr", type=float, default=0.01, help="for one rank")
args = parser.parse_args()

hvd.init()
print(f"rank {hvd.rank()} is process {os.getpid()}")
train, test = (tensors(*part) for part in load(args.data))
torch.manual_seed(hvd.rank())
model = build(dropout=0.1).to(hvd.device())
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), args.lr * hvd.size(), momentum=0.9))
dataset = TensorDataset(*train)
sampler = hvd.elastic.ElasticSampler(dataset)
loader = DataLoader(dataset, args.batch_size, sampler=sampler)


def scale_rate():
    for group in optimizer.param_groups:
        group["lr"] = args.lr * hvd.size()


# Every collective belongs in here: a replacement runs the rest of the script while the others wait.
@hvd.elastic.run
def fit(state):
    while sampler.epoch < args.epochs:
        model.train()
        for index, (images, labels) in enumerate(loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(normalized(images)), labels).backward()
            optimizer.step()
            sampler.record_batch(index, args.batch_size)
            if index % 10 == 9:  # a commit copies the model and the optimizer
                state.commit()
        state.accuracy = accuracy(model, *test)
        if hvd.rank() == 0:
            print(f"epoch {sampler.epoch} on {hvd.size()} ranks: accuracy {state.accuracy:.4f}")
        sampler.set_epoch(sampler.epoch + 1)
        state.commit()


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, accuracy=0.0)
state.register_reset_callbacks([scale_rate])
fit(state)
if hvd.rank() == 0:
    print(f"final accuracy {state.accuracy:.4f}")
