"""On two ranks: more elements than MPI's 32-bit counts hold."""

import sys

import numpy as np

from tests.collectives.subjects import Subject

it = Subject(*sys.argv[1:])
hvd, count = it.hvd, 2**31 + 64
rank = hvd.rank()
data = np.empty_like(it.make(np.zeros(1, np.uint8)), shape=count)


def holds(array, value):
    return int(array.min()) == int(array.max()) == value


data[...] = rank + 1
assert holds(hvd.allreduce_(data, op=hvd.Sum), 3)
hvd.allreduce_(data.view(np.int32), op=hvd.Sum)
assert holds(data, 6)
data[...] = rank
assert holds(hvd.broadcast_(data, 1), 1)
assert holds(hvd.reducescatter(data, op=hvd.Sum), 2)
data[-1] = 9
gathered = hvd.allgather(data[: 1 if rank else count])
assert gathered.size == count + 1 and gathered[-3:].tolist() == [1, 9, 1]
del gathered
received, splits = hvd.alltoall(data, [0, count] if rank == 0 else [count - 1, 1])
assert splits.tolist() == ([0, count - 1] if rank == 0 else [count, 1])
assert received[-2:].tolist() == ([1, 1] if rank == 0 else [9, 9])
