"""An elastic script on NumPy arrays, whose ranks die as told. Each prints the steps that it commits.

Arguments: a folder, the steps, and faults as STEP:RANKS:HOW. A fault happens once, unless it ends in `!`.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import hpsearch.dist as hvd

folder, steps, faults = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
hvd.init()
is_replacement = bool(MPI.Comm.Get_parent())


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def suffer(step):
    for fault in faults:
        when, ranks, how = fault.rstrip("!").split(":")
        mark = folder / f"{fault}-{hvd.rank()}"
        if when == str(step) and str(hvd.rank()) in ranks and (fault[-1] == "!" or not mark.exists()):
            mark.touch()
            if how == "raise":
                raise KeyError("a bug")
            if how == "exit":
                sys.exit(3)
            if how == "kill":
                kill()
            else:
                threading.Timer(float(how), kill).start()


def say(**facts):
    os.write(1, json.dumps({"rank": hvd.rank(), "size": hvd.size(), **facts}).encode() + b"\n")


@hvd.elastic.run
def train(state):
    while len(state.done) < steps:
        step = len(state.done)
        state.done.append(step)  # in place, and before the fault, so only a true copy restores it
        suffer(step)
        for length in 3, 300_000:
            total = hvd.allreduce(np.arange(length) * (hvd.rank() + step + 1.0), op=hvd.Sum)
            assert (total == np.arange(length) * sum(range(step + 1, step + 1 + hvd.size()))).all()
        time.sleep(0.002)
        say(step=step)
        state.commit()
    return state.done


state = hvd.elastic.ObjectState(done=[], resets=0)
state.register_reset_callbacks([lambda: setattr(state, "resets", state.resets + 1)])
if is_replacement:
    suffer("before")
done = train(state)
say(done=done, resets=state.resets, local_rank=hvd.local_rank())
suffer("after")
