"""How much of their time groups spend inside the objective, and what they cost the coordinator.

Trials take 2 s and report 10 times, with 10 floats, TPE and SQLite, through `hpsearch optimize`.
The ideal is 100%. Usage: python -m benchmarks.groups
"""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.timing import table

WAVES = 8


def coordinator_seconds():
    thread = next((each for each in threading.enumerate() if each.name == "hpsearch-coordinator"), None)
    return thread and time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def objective(trial, busy=False):
    start, working = time.time(), 0
    for step in range(10):
        begun = time.time()
        while busy and coordinator_seconds() and time.time() < begun + 0.2:
            for _ in range(100_000):
                pass
        time.sleep(max(0, begun + 0.2 - time.time()))
        working += time.time() - begun
        trial.report(trial.params["x0"], step)
        trial.should_prune()
    resident = psutil.Process().memory_info().rss
    trial.set_user_attr("times", [start, time.time(), working, coordinator_seconds(), resident])
    return trial.params["x0"]


def chatter(trial):
    start = coordinator_seconds()
    for step in range(2000):
        trial.report(0, step)
        trial.should_prune()
    return (coordinator_seconds() - start) / 4000


def optimize(ranks, function, n_trials, more=""):
    import optuna

    with tempfile.TemporaryDirectory() as folder:
        space = "".join(f"  x{n}: {{low: 0.0, high: 1.0}}\n" for n in range(10))
        Path(folder, "s.yaml").write_text(
            f"objective: benchmarks.groups:{function}\nranks_per_trial: 1\nn_trials: {n_trials}\n"
            f"{more}space:\n{space}"
        )
        command = [sys.executable, "-m", "hpsearch", "optimize", f"{folder}/s.yaml", "-np", str(ranks)]
        environ = {**psutil.Process().environ(), "PYTHONPATH": str(Path(__file__).parent.parent)}
        subprocess.run(command, check=True, capture_output=True, timeout=600, env=environ)
        return optuna.load_study(study_name="s", storage=f"sqlite:///{folder}/s.db").trials


def measure(groups, busy):
    by_group = defaultdict(list)
    for trial in optimize(
        groups, "objective", groups * WAVES, f"pruner: median\nargs: {{busy: {str(busy).lower()}}}\n"
    ):
        by_group[trial.user_attrs["hpsearch:placement"]["group"]].append(trial.user_attrs["times"])
    inside, working = [], []
    for group, times in by_group.items():
        if group or not busy:
            # From the end of a group's first trial to the end of its last but one.
            span, counted = times[-2][1] - times[0][1], times[1:-1]
            inside.append(sum(end - start for start, end, *_ in counted) / span)
            working.append(sum(each[2] for each in counted) / span)
    first, *_, last, _ = by_group[0]
    load = (last[3] - first[3]) / (last[1] - first[1])
    memory = [by_group[group][0][4] / 1e6 for group in (0, 1)]
    shares = statistics.mean(inside), min(inside), statistics.mean(working), load
    return [f"{groups}{', rank 0 in a busy loop' * busy}", *(f"{share:.1%}" for share in shares)], memory


if __name__ == "__main__":
    (many, memory), (few, _) = measure(32, busy=False), measure(4, busy=True)
    table(
        ["groups", "in the objective", "the worst group", "less waits in its calls", "coordinator's core"],
        [many, few],
    )
    print(f"\nResident memory with no framework: rank 0 {memory[0]:.0f} MB, another rank {memory[1]:.0f} MB.")
    print(
        f"A message costs the coordinator {optimize(1, 'chatter', 1)[0].value * 1e6:.0f} µs, with no pruner."
    )
