"""A rank's memory beside the same training with no exchange, and over 200 trials of different models.

Memory is the proportional set size, so that pages which two ranks share count half for each.
Usage: python -m benchmarks.memory
"""

import ctypes
import gc
import statistics

import psutil

from benchmarks.timing import on_ranks, table


def megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_full_info().pss / 1e6


def main():
    import optuna
    import torch

    import hpsearch
    import hpsearch.dist.torch as hvd
    from benchmarks.models import distributed_by, stepper
    from benchmarks.peers import connect

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    device, _ = connect(gpu=False)

    def model_of(width):
        return lambda: (torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(6))), (8, width))

    def held(width=2048, **wrappers):
        """At the worst moment that a hook can see: late in the backward pass, or after the step."""
        before, levels = megabytes(), []

        def watched():
            model, shape = model_of(width)()
            model[0].weight.register_post_accumulate_grad_hook(lambda _: levels.append(megabytes()))
            return model, shape

        step = stepper(watched, device, **wrappers)
        for _ in range(4):
            step()
            levels.append(megabytes())
        return max(levels) - before

    held(64, wrap_optimizer=distributed_by(hvd))  # loads the code that a first step loads
    alone, gradients = held(), 6 * 2048 * 2049 * 4 / 1e6
    extra = {
        "hpsearch": held(wrap_optimizer=distributed_by(hvd)) - alone,
        "DDP": held(wrap_model=torch.nn.parallel.DistributedDataParallel) - alone,
    }

    def objective(trial):
        level = megabytes()
        step = stepper(
            model_of(trial.suggest_int("width", 64, 1024)), device, wrap_optimizer=distributed_by(hvd)
        )
        step()
        step()
        return level

    study = hpsearch.MPIStudy(optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), reduce="max")
    study.optimize(objective, n_trials=200)
    if hvd.rank() == 0:
        rows = [[name, f"{size:.0f}", f"{size / gradients:.2f}"] for name, size in extra.items()]
        table(["", "extra MB", f"copies of the gradients ({gradients:.0f} MB)"], rows)
        early, late = (
            statistics.median(t.value for t in part) for part in (study.trials[10:30], study.trials[-20:])
        )
        print(f"\nBetween trials: {early:.0f} MB in trials 10 to 29, {late:.0f} MB in trials 180 to 199.")


if __name__ == "__main__":
    on_ranks(__spec__.name)
    main()
