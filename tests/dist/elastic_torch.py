"""Two epochs of elastic training in which a rank dies between backward and step, and later another.

Rank 0 then repeats, in plain PyTorch, the batches that the state has recorded. Argument: cpu or cuda.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import hpsearch.dist.torch as hvd

SAMPLES, BATCH = 50, 4
folder = Path(sys.argv[2])
if sys.argv[1] == "cuda":  # NCCL takes ranks on one GPU if it believes them to be on different hosts
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo")
hvd.init()
assert hvd.device().type == sys.argv[1]
data = torch.randn(SAMPLES, 200, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(
    hvd.device()
)


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(200, 200).to(data)  # large enough to be reduced in shared memory
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss(model, indices):
    return (model(data[indices]) - data[indices]).square().mean()


@hvd.elastic.run
def train(state):
    while state.sampler.epoch < 2:
        for index, indices in enumerate(DataLoader(range(SAMPLES), BATCH, sampler=state.sampler)):
            loss(state.model, indices).backward()
            mark = folder / str(len(state.steps))
            if (len(state.steps), hvd.rank()) in ((3, 0), (7, 1)) and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            state.optimizer.step()
            state.model.zero_grad()
            state.scheduler.step()
            state.steps.append((state.sampler.epoch, hvd.allgather_object(indices.tolist())))
            state.sampler.record_batch(index, BATCH)
            if len(state.steps) % 2 == 0:
                state.commit()
        state.sampler.set_epoch(state.sampler.epoch + 1)
    return hvd.allgather(state.model.weight.detach()[None])


model, optimizer, scheduler = build(seed=hvd.rank())
sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
state = hvd.elastic.TorchState(
    model, hvd.DistributedOptimizer(optimizer), scheduler=scheduler, sampler=sampler, steps=[]
)
weights = train(state)

if hvd.rank() == 0:
    model, optimizer, scheduler = build(seed=0)
    for _, shards in state.steps:
        optimizer.zero_grad()
        loss(model, [index for shard in shards for index in shard]).backward()
        optimizer.step()
        scheduler.step()
    print(json.dumps({"error": (weights - model.weight).abs().max().item(), "steps": state.steps}))
