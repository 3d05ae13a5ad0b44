import socket
import time
from pathlib import Path

import numpy as np

import hpsearch.dist as hvd


def objective(trial, comm, hold=None, flags=None):
    """Its value is x times the trial's ranks. Trial `hold` goes on until the file "go" is in `flags`."""
    x = trial.suggest_float("x", 1, 2)
    trial.set_user_attr("hosts", comm.allgather(socket.gethostname()))
    if trial.number == hold:
        Path(flags, "holding").touch()
        while not comm.bcast(Path(flags, "go").exists()):
            time.sleep(0.05)
    return hvd.allreduce(np.full(50_000, x), op=hvd.Sum)[-1]
