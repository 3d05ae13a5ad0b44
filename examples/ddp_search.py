"""Optuna with DistributedDataParallel: mpirun -np 4 python examples/ddp_search.py"""

import optuna
import torch
from mpi4py import MPI
from torch.nn.parallel import DistributedDataParallel

import hpsearch
import hpsearch.dist.torch as hvd


def objective(trial):
    lr = trial.suggest_float("lr", 1e-3, 0.3, log=True)
    with hvd.torch_process_group():
        torch.manual_seed(torch.distributed.get_rank())  # each rank has its own data
        inputs = torch.randn(64, 8).to(hvd.device())
        model = DistributedDataParallel(torch.nn.Linear(8, 1).to(hvd.device()))
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for step in range(20):
            optimizer.zero_grad()
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            trial.report(loss, step)  # averaged over the ranks
            if trial.should_prune():
                raise optuna.TrialPruned()
    return loss


first = MPI.COMM_WORLD.rank == 0
study = hpsearch.MPIStudy(optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)) if first else None)
study.optimize(objective, n_trials=10)
if first:
    print(f"best loss {study.best_value:.6f} with {study.best_params}")
